//! Self-signed certificates, and the process-wide rustls provider.

use std::process::Command;

use expiry_testkit::Server;
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use rustls::crypto::CryptoProvider;

use crate::connecting::assert_delivers_timer;
use crate::support::*;

/// Returns a server whose certificate is its own authority, and a URL that trusts it.
fn start_self_signed_server(is_ca: IsCa) -> (Server, String) {
    let (mut parameters, key) =
        (CertificateParams::new(["127.0.0.1".to_owned()]).unwrap(), KeyPair::generate().unwrap());
    parameters.is_ca = is_ca;
    let certificate = parameters.self_signed(&key).unwrap().pem();
    let server = configure_server().tls(&certificate, &certificate, &key.serialize_pem()).start().unwrap();
    let url = format!("{}?tls_ca={}/cert.pem", server.url(), server.directory().display());
    (server, url)
}

#[tokio::test]
async fn self_signed_certificate_connects_or_error_names_fix() {
    let (_server, url) = start_self_signed_server(IsCa::Ca(BasicConstraints::Unconstrained));
    assert!(assert_open_fails(url, "CA:FALSE").await.is_permanent());
    let (_server, url) = start_self_signed_server(IsCa::ExplicitNoCa);
    assert_delivers_timer(&open_queue(url).await).await;
}

#[tokio::test]
async fn rustls_provider_is_left_to_application_until_first_tls_connection() {
    // The provider is process-wide, so the test runs again in a process of its own.
    if std::env::var_os("EXPIRY_TEST_IS_CHILD").is_none() {
        let mut child = Command::new(std::env::current_exe().unwrap());
        let output = child.arg("rustls_provider_is_left").env("EXPIRY_TEST_IS_CHILD", "1").output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("1 passed"), "{report}");
        return;
    }
    let (plain_server, (_server, url)) =
        (configure_server().start().unwrap(), start_self_signed_server(IsCa::ExplicitNoCa));
    open_queue(plain_server.url()).await;
    assert_open_fails(format!("{url}&shards=0"), "`shards`").await;
    assert!(CryptoProvider::get_default().is_none());

    #[allow(deprecated, reason = "ring is the provider that the `tls` feature compiles")]
    rustls::crypto::ring::default_provider().install_default().unwrap();
    assert_delivers_timer(&open_queue(url).await).await;
}
