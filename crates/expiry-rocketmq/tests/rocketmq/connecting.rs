//! Invalid URLs and unsupported servers.

use std::time::Instant;

use expiry_core::backend::StoreUrl;
use expiry_core::{Capability, ErrorKind, ErrorReason, Severity, Timer};
use expiry_rocketmq::{DelayMode, RocketMqScheduler};
use expiry_testkit::{Ports, Proxy};

use crate::mock::*;
use crate::support::*;

/// Connects with a secret in the URL, and returns the error, which must be one line without the secret.
async fn expect_connect_error(hosts_and_options: &str) -> (ErrorKind, String) {
    let started = Instant::now();
    let error = connect(&format!("rocketmq://app:hunter2@{hosts_and_options}")).await.unwrap_err();
    let text = format!("{error} / {error:?}");
    assert!(started.elapsed() < from_secs(10) && !text.contains("hunter2") && !text.contains('\n'), "{text}");
    (error.kind(), text)
}

#[tokio::test]
async fn connect_rejects_invalid_url_and_names_option() {
    let port = Ports::reserve().unwrap();
    for (rest, expected) in [
        (":x", "invalid name server address"),
        ("/orders", "invalid name server address"),
        ("?dely=levels", "group, cluster, delay"),
        ("?delay=level", "expected timer or levels"),
        ("?group=a%20b", "`group` must be"),
        ("?hold=0", "`hold` must be"),
        ("?lead=2h", "`lead` must be"),
        ("?tls=false&tls_ca=ca.pem", "tls=false"),
    ] {
        let (kind, text) = expect_connect_error(&format!("127.0.0.1:{}{rest}", port.main)).await;
        assert!(kind == ErrorKind::InvalidInput && text.contains(expected), "{text}");
        let url = StoreUrl::parse(&format!("rocketmq://app:hunter2@127.0.0.1:{}{rest}", port.main)).unwrap();
        assert!(text.starts_with(&expiry_rocketmq::check_url(url).unwrap_err().to_string()), "{text}");
    }
    let without_host = connect("rocketmq://app:hunter2").await.unwrap_err();
    assert!(!without_host.to_string().contains("hunter2"));
}

#[tokio::test]
async fn connect_fails_within_timeout_on_absent_unresponsive_or_foreign_server() {
    let (closed, unresponsive) = (Ports::reserve().unwrap(), start_mock_server(|_| Vec::new()).await);
    let (oversized, malformed) =
        (start_mock_server(|_| b"HTTP/1.1 400".into()).await, start_mock_server(|_| b"\0\0\0\x02no".into()).await);
    for (address, expected) in [
        (format!("127.0.0.1:{}", closed.main), "cannot connect to RocketMQ name server at 127.0.0.1"),
        (unresponsive, "did not respond within the timeout"),
        (oversized, "malformed frame"),
        (malformed, "malformed frame"),
    ] {
        let (kind, text) = expect_connect_error(&address).await;
        assert!(kind == ErrorKind::Unavailable && text.contains(expected), "{text}");
    }
}

#[tokio::test]
async fn connect_rejects_broker_before_5_3_0() {
    let start_broker_mock = |version| {
        start_mock_server(move |request| request.encode_response(0, version, &format_route("a", &request.address)))
    };
    // Releases 4.9.4, 5.1.4 and 5.2.0.
    for version in [401, 441, 453] {
        let (kind, text) = expect_connect_error(&start_broker_mock(version).await).await;
        assert!(kind == ErrorKind::Unsupported && text.contains("older than 5.3.0"), "{text}");
    }
    connect(&format!("rocketmq://{}", start_broker_mock(473).await)).await.unwrap();
}

#[tokio::test]
async fn connect_error_names_proxy() {
    const UNSUPPORTED_REQUEST: i32 = 3;
    const TOPIC_NOT_FOUND: i32 = 17;
    // A proxy serves route requests, with its own address as the broker's, and no administrative request.
    for has_topic in [true, false] {
        let proxy = start_mock_server(move |request| match request.code {
            GET_ROUTE if has_topic => request.encode_response(0, 0, &format_route("a", &request.address)),
            GET_ROUTE => request.encode_response(TOPIC_NOT_FOUND, 0, ""),
            _ => request.encode_response(UNSUPPORTED_REQUEST, 0, ""),
        });
        let (_, text) = expect_connect_error(&proxy.await).await;
        assert!(text.contains("proxy") && !text.contains("older"), "{text}");
    }
}

#[tokio::test]
async fn connect_needs_only_one_reachable_name_server() {
    let (closed, live) = (Ports::reserve().unwrap(), Proxy::start(&get_shared_url()).unwrap());
    let name_servers = [closed.main, live.port()].map(|port| format!("127.0.0.1:{port}"));
    let builder = RocketMqScheduler::builder(name_servers).queue(generate_queue_name()).delay(DelayMode::Levels);
    let scheduler: Scheduler = std::sync::Arc::new(builder.connect().await.unwrap());

    // With none left, the last route still serves.
    live.refuse();
    scheduler.schedule(Timer::after("order:1", from_secs(5))).await.unwrap();
    assert_eq!(RunningWorker::start_worker(&scheduler).wait_for_run().await.0.key, "order:1");
}

#[tokio::test]
async fn diagnose_reads_broker_settings() {
    let findings =
        open(&get_shared_url(), &generate_queue_name(), "&lead=500ms").await.unwrap().diagnose().await.unwrap();
    let severity = |check| findings.iter().find(|finding| finding.check == check).unwrap().severity;
    assert_eq!((severity("due timers"), severity("precision")), (Severity::Ok, Severity::Warning));
    assert_eq!((severity("pop state"), severity("disk cleanup")), (Severity::Ok, Severity::Ok));
}

#[tokio::test]
async fn cancel_error_suggests_keyed_backend() {
    let error = open(&get_shared_url(), &generate_queue_name(), "").await.unwrap().cancel("order:1").await.unwrap_err();
    assert!(error.to_string().contains("check the order in the handler, or use a keyed backend"), "{error}");
}

#[tokio::test]
async fn name_server_list_accepts_java_client_syntax() {
    let closed = Ports::reserve().unwrap();
    let list = format!("127.0.0.1:{}; {};", closed.main, get_shared_url().trim_start_matches("rocketmq://"));
    open(&format!("rocketmq://{list}"), &generate_queue_name(), "").await.unwrap();
    RocketMqScheduler::builder([list]).queue(generate_queue_name()).connect().await.unwrap();
}

#[tokio::test]
async fn create_false_is_transient_while_no_broker_is_registered() {
    const TOPIC_NOT_FOUND: i32 = 17;
    let name_server = start_mock_server(|request| request.encode_response(TOPIC_NOT_FOUND, 0, ""));
    let error = open(&format!("rocketmq://{}", name_server.await), "orders", "&create=false").await.unwrap_err();
    assert!(!error.is_permanent() && error.to_string().contains("knows no broker"), "{error:?}");
}

#[test]
fn check_url_returns_capabilities_without_server() {
    let port = Ports::reserve().unwrap();
    let url = StoreUrl::parse(&format!("rocketmq://127.0.0.1:{}?require=durable", port.main)).unwrap();
    let capabilities = expiry_rocketmq::check_url(url).unwrap();
    assert!(capabilities.shared && !capabilities.durable && !capabilities.keyed && !capabilities.verdicts);
    let url = StoreUrl::parse(&format!("rocketmq://127.0.0.1:{}?require=keyed", port.main)).unwrap();
    assert_eq!(expiry_rocketmq::check_url(url).unwrap_err().kind(), ErrorKind::Unsupported);
}

#[tokio::test]
async fn require_option_applies_from_url_and_builder() {
    let (url, queue) = (get_shared_url(), generate_queue_name());
    open(&url, &queue, "&require=durable,shared").await.unwrap();
    assert_eq!(open(&url, &queue, "&require=keyed").await.unwrap_err().kind(), ErrorKind::Unsupported);
    let builder = RocketMqScheduler::builder([url.trim_start_matches("rocketmq://")]).queue(queue);
    assert_eq!(builder.require([Capability::Keyed]).connect().await.unwrap_err().kind(), ErrorKind::Unsupported);
}

#[tokio::test]
async fn connect_error_has_io_source_or_timeout_reason() {
    let (closed, unresponsive) = (Ports::reserve().unwrap(), start_mock_server(|_| Vec::new()).await);
    let error = connect(&format!("rocketmq://127.0.0.1:{}", closed.main)).await.unwrap_err();
    assert!(std::error::Error::source(&error).is_some_and(|source| source.is::<std::io::Error>()), "{error:?}");
    let error = connect(&format!("rocketmq://{unresponsive}?timeout=200ms")).await.unwrap_err();
    assert_eq!((error.kind(), error.reason()), (ErrorKind::Unavailable, Some(ErrorReason::TimedOut)));
}
