//! MySQL's URL forms and options.

use expiry_core::Timer;
use expiry_testkit::{Certificates, Kind, Proxy, Server};

use super::{connect_pool, execute_sql};
use crate::support::{HOUR, connect};

const OPENED: &str = "queue opened";

/// Returns a line for each URL whose result does not contain the expected text.
async fn find_mismatches(cases: &[(String, &str)]) -> Vec<String> {
    let mut mismatches = Vec::new();
    for (url, expected) in cases {
        let actual = connect(url).await.map_or_else(|error| error.to_string(), |_| OPENED.to_owned());
        if !actual.contains(expected) {
            mismatches.push(format!("{url}: expected {expected:?}, got {actual:?}"));
        }
    }
    mismatches
}

/// One test, because a private MySQL server takes seconds to start.
#[tokio::test]
async fn url_options_open_queue_and_verify_named_ca() {
    let server = Server::start(Kind::MySql).unwrap();
    let (url, address, admin) = (server.url(), server.address(), connect_pool(&server.url()).await);
    // The certificate that MySQL generates for itself names no host.
    let [ca, socket] = ["ca.pem", "mysql.sock"].map(|name| format!("{}/data/{name}", server.directory().display()));
    let untrusted = Certificates::generate().unwrap();
    let untrusted_ca = untrusted.ca_path().display().to_string();
    let frozen = Proxy::start(&url).unwrap();
    frozen.stall();
    let host_list_url = format!("mysql://root@127.0.0.1:{},{address}/expiry", frozen.port());
    let mut mismatches = find_mismatches(&[
        (format!("{url}?ssl-ca={ca}"), OPENED),
        (format!("{url}?SSL-MODE=VERIFY_CA&ssl-ca=({ca})"), OPENED),
        (format!("{url}?ssl-ca={untrusted_ca}"), "invalid peer certificate"),
        (format!("{url}?ssl-mode=required&ssl-ca={untrusted_ca}"), "invalid peer certificate"),
        (format!("{url}?ssl-mode=verify_identity&ssl-ca={ca}"), "not valid for name"),
        (format!("{url}?ssl-mode=disabled&ssl-ca={untrusted_ca}"), OPENED),
        (format!("{url}?charset=utf8mb4&collation=utf8mb4_bin&timezone=%2B08:00"), OPENED),
        (format!("mysql://root@/expiry?socket={socket}"), OPENED),
        (format!("mysql://root@({socket})/expiry"), OPENED),
        (format!("{}?connect-timeout=200", frozen.url()), "connect timeout of 200ms"),
        (host_list_url.clone(), OPENED),
    ])
    .await;

    let disable_tls = "SET GLOBAL ssl_cert = 'missing.pem'; ALTER INSTANCE RELOAD TLS NO ROLLBACK ON ERROR";
    execute_sql(&admin, disable_tls.to_owned()).await;
    let cases = [(url.clone(), OPENED), (format!("{url}?ssl-ca={untrusted_ca}"), "does not support TLS")];
    mismatches.extend(find_mismatches(&cases).await);
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));

    let latin1 = connect(&format!("{url}?charset=latin1")).await.unwrap();
    latin1.schedule(Timer::after("注文:é🦀", HOUR)).await.unwrap();
    assert!(connect(&url).await.unwrap().get("注文:é🦀").await.unwrap().is_some());

    frozen.refuse();
    execute_sql(&admin, "SET GLOBAL read_only = ON".to_owned()).await;
    assert_eq!(find_mismatches(&[(host_list_url, "is read-only")]).await, [""; 0]);
}
