//! URLs, logins and unreachable brokers.

use std::time::{Duration, Instant};

use expiry_core::backend::StoreUrl;
use expiry_core::{Capability, Error, ErrorKind, ErrorReason};
use expiry_kafka::{KafkaScheduler, check_url};
use expiry_testkit::Ports;

use crate::support::*;

async fn get_connect_error(url: &str) -> Error {
    let error = connect(url).await.unwrap_err();
    let text = format!("{error} {error:?}");
    assert!(!text.contains("hunter2") && !text.contains('\n'), "{text}");
    error
}

#[tokio::test]
async fn connect_names_error_in_invalid_url() {
    let ports = Ports::reserve().unwrap();
    let host = format!("127.0.0.1:{}", ports.main);
    let cases = [
        ("kafka://", "expected brokers"),
        ("kafka://HOST/orders", "no path"),
        ("kafka://app:hunter2", "expected brokers"),
        ("kafka://app:x?hunter2@HOST", "%3F"),
        ("kafka://hunter2@HOST", "user:password"),
        ("kafka://app:hunter2@HOST?qeue=orders", "\"qeue\""),
        ("kafka://app:hunter2@HOST?sasl=kerberos", "scram-sha-512"),
        ("kafka://HOST?sasl=plain", "needs a login"),
        ("kafka://HOST?tls_ca=ca.pem&tls=false", "tls=true"),
        ("kafka://HOST?tls_ca=ca.pem&rdkafka.enable.ssl.certificate.verification=false", "`tls_ca` is always verified"),
        ("kafka://HOST?rdkafka.metadata.broker.list=HOST", "already set"),
        ("kafka://HOST?partitions=0", "partition count"),
        ("kafka://HOST?prefix=a/b", "prefix"),
        ("kafka://HOST?rdkafka.acks=1", "cannot be set"),
        ("kafka://HOST?rdkafka.sasl.pasword=hunter2", "sasl.pasword"),
        ("kafka://HOST?rdkafka.security.protocol=hunter2", "security.protocol"),
        ("kafka://HOST?rdkafka.session.timeout.ms=400000", "max.poll.interval.ms"),
    ];
    for (url, expected_text) in cases {
        let error = get_connect_error(&url.replace("HOST", &host)).await;
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{url}: {error}");
        assert_message_contains(&error, expected_text);
        let check_error = StoreUrl::parse(&url.replace("HOST", &host)).and_then(check_url).unwrap_err();
        assert_eq!(check_error.to_string(), error.to_string());
    }
}

#[test]
fn check_url_returns_capabilities_without_broker() -> anyhow::Result<()> {
    let ports = Ports::reserve()?;
    let capabilities = check_url(StoreUrl::parse(&format!("kafka://127.0.0.1:{}", ports.main))?)?;
    assert!(capabilities.shared && capabilities.keyed && !capabilities.durable && !capabilities.verdicts);
    Ok(())
}

#[tokio::test]
async fn require_option_applies_to_url_and_builder() -> anyhow::Result<()> {
    let fixture = Fixture::new();
    fixture.open("partitions=1&require=durable,keyed").await?.close().await?;
    assert_eq!(fixture.open("require=verdicts").await.unwrap_err().kind(), ErrorKind::Unsupported);
    let builder = KafkaScheduler::builder(create_client_config()).queue(&fixture.name);
    assert_eq!(builder.require([Capability::WriteResults]).connect().await.unwrap_err().kind(), ErrorKind::Unsupported);
    Ok(())
}

#[tokio::test]
async fn connect_names_unreachable_broker_within_ten_seconds() {
    let (ports, start) = (Ports::reserve().unwrap(), Instant::now());
    let error = get_connect_error(&format!("kafka://app:hunter2@127.0.0.1:{}?sasl=plain", ports.main)).await;
    assert!(start.elapsed() < Duration::from_secs(10), "took {:?}", start.elapsed());
    assert!(error.kind() == ErrorKind::Unavailable && !error.is_permanent());
    assert_message_contains(&error, &format!("cannot reach Kafka at 127.0.0.1:{}", ports.main));
    assert_message_contains(&error, "Connection refused");
    assert_eq!(error.reason(), Some(ErrorReason::TimedOut));
    assert!(std::error::Error::source(&error).is_some());
}

#[cfg(feature = "tls")]
#[tokio::test]
async fn tls_and_sasl_require_valid_login_and_trusted_authority() -> anyhow::Result<()> {
    use expiry_core::Timer;
    use expiry_testkit::{Certificates, Kind, Server};

    let (certificates, other_certificates) = (Certificates::generate()?, Certificates::generate()?);
    let plain = r#"org.apache.kafka.common.security.plain.PlainLoginModule required user_app="p@ss/hunter2";"#;
    let scram = "org.apache.kafka.common.security.scram.ScramLoginModule required;";
    let mut server = certificates
        .configure_server_tls(Server::builder(Kind::Kafka))
        .set("listener.security.protocol.map", "CLIENT:SASL_SSL,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT")
        .set("sasl.enabled.mechanisms", "PLAIN,SCRAM-SHA-512")
        .set("listener.name.client.plain.sasl.jaas.config", plain)
        .set("listener.name.client.scram-sha-512.sasl.jaas.config", scram)
        .start()?;
    // The broker's own jars can add a SCRAM user only while they format its storage.
    server.kill();
    std::fs::remove_dir_all(server.directory().join("data"))?;
    let added = server
        .build_tool_command("kafka.tools.StorageTool")
        .args(["format", "-t", "ZXhwaXJ5LXNjcmFtLXRlcw", "-c", "server.properties", "--standalone"])
        .args(["--add-scram", "SCRAM-SHA-512=[name=app,password=p@ss/hunter2]"])
        .output()?;
    assert!(added.status.success(), "{}", String::from_utf8_lossy(&added.stderr));
    server.restart()?;
    let url = |password: &str, trusted: &Certificates, options: &str| {
        let (address, ca) = (server.address(), trusted.ca_path());
        format!("kafka://app:{password}@{address}?partitions=1&timeout=30s&tls_ca={}&{options}", ca.display())
    };

    for options in ["queue=plain&sasl=plain", "queue=scram"] {
        let queue = connect(&url("p%40ss%2Fhunter2", &certificates, options)).await?;
        queue.schedule(Timer::after("order", NOW)).await?;
        assert_eq!(claim_keys(&queue).await?, ["order"]);
        queue.close().await?;
    }
    for (url, expected_text) in [
        (url("hunter2", &certificates, ""), "Authentication failed"),
        (url("p%40ss%2Fhunter2", &other_certificates, ""), "certificate verify failed"),
    ] {
        let error = get_connect_error(&url).await;
        assert!(error.is_permanent(), "{error}");
        assert_message_contains(&error, expected_text);
    }
    Ok(())
}

#[tokio::test]
async fn broker_list_accepts_spaces_and_trailing_comma() -> anyhow::Result<()> {
    let (fixture, closed) = (Fixture::new(), Ports::reserve()?);
    let url =
        fixture.get_url("partitions=1").replace("://", &format!("://127.0.0.1:{}, ", closed.main)).replace('?', ",?");
    Ok(connect(&url).await?.close().await?)
}
