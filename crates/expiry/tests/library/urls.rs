use std::time::Duration;

use expiry::ErrorKind;
use expiry_core::backend::{StoreUrl, parse_address, parse_duration};
use proptest::prelude::*;

use crate::fixture::build_proptest_config;

#[tokio::test]
async fn connect_reports_cause_of_invalid_url() {
    for (url, kind, cause) in [
        ("orders.db", ErrorKind::InvalidInput, "must begin with a scheme"),
        ("whel://", ErrorKind::InvalidInput, "unknown URL scheme \"whel\"; expected one of wheel"),
        ("wheel://orders", ErrorKind::InvalidInput, "?queue="),
        (
            "wheel://?qeue=a",
            ErrorKind::InvalidInput,
            "\"qeue\" in the wheel URL is unknown; expected one of queue, timeout, require",
        ),
        ("wheel://?queue=a&queue=b", ErrorKind::InvalidInput, "given twice"),
        ("wheel://?queue=a%20b", ErrorKind::InvalidInput, "invalid queue name \"a b\""),
        ("wheel://?timeout=5", ErrorKind::InvalidInput, "such as 250ms"),
        ("wheel://?require=fast", ErrorKind::InvalidInput, "durable, shared, keyed"),
        ("wheel://?require=keyed,durable,shared", ErrorKind::Unsupported, "requires durable and shared"),
    ] {
        let error = expiry::connect(url).await.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(cause), "{url}: {error:?}");
    }
}

#[tokio::test]
async fn connect_passes_url_options_to_backend() {
    let queue = expiry::connect(" Wheel://?require=keyed&queue=unpaid%2Dorders\n").await.unwrap();
    assert_eq!(queue.queue_name(), "unpaid-orders");
}

#[test]
fn parse_duration_accepts_common_formats_and_rejects_invalid_text() {
    for text in ["90m", "1h 30m", "1h30m", "1.5h", "90 minutes", "PT1H30M", " 5400s "] {
        assert_eq!(parse_duration(text).unwrap(), Duration::from_mins(90), "{text}");
    }
    assert_eq!(parse_duration("7d").unwrap(), Duration::from_hours(7 * 24));
    for text in ["", "30", "-5m", "1 month", "soon"] {
        assert!(parse_duration(text).is_err(), "{text}");
    }
}

#[test]
fn parse_address_applies_default_port_and_rejects_invalid_address() {
    assert_eq!(parse_address("mq-1.example", 9876), Some(("mq-1.example", 9876)));
    assert_eq!(parse_address("[::1]", 9876), Some(("[::1]", 9876)));
    assert_eq!(parse_address("[::1]:80", 9876), Some(("[::1]", 80)));
    for invalid_address in ["", ":80", "mq:", "mq:0", "mq:99999", "mq/orders", "::1", "mq 1"] {
        assert_eq!(parse_address(invalid_address, 9876), None, "{invalid_address}");
    }
}

proptest! {
    #![proptest_config(build_proptest_config(512))]

    #[test]
    fn url_output_never_contains_password(before in "[?&=/@:#]{0,3}", between in "[?&=/@:#]{0,3}", after in "[?&=/@:#]{0,3}") {
        let output = match StoreUrl::parse(&format!("redis://app:{before}hunter{between}hunter{after}@db:6379?queue=a")) {
            Ok(mut url) => format!("{url} {url:?} {:?} {:?}", url.take_common(), url.reject_unknown_options()),
            Err(error) => error.to_string(),
        };
        prop_assert!(!output.contains("hunter"), "{output}");
    }

    #[test]
    fn option_value_round_trips_through_percent_encoding(value in any::<String>()) {
        let encoded: String = value.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let mut url = StoreUrl::parse(&format!("redis://db?name={encoded}")).unwrap();
        prop_assert_eq!(url.take::<String>("name").unwrap(), Some(value));
    }

    #[test]
    fn parse_of_arbitrary_text_succeeds_or_returns_invalid_input(text in "(\\PC{0,4}|://|[?&=%@]|queue|timeout|9{1,30}d){0,10}") {
        let result = StoreUrl::parse(&format!("wheel://{text}")).and_then(|mut url| url.take_common());
        prop_assert!(result.err().is_none_or(|error| error.kind() == ErrorKind::InvalidInput));
    }
}
