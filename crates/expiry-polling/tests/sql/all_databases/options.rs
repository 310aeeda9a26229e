//! The `require` option and `check_url`.

use expiry_core::backend::StoreUrl;
use expiry_core::{Capabilities, Capability, ErrorKind, ExpiryScheduler, Result};
use expiry_polling::SqlScheduler;
use expiry_testkit::Ports;

use super::{Db, SCHEME, TestDatabase};
use crate::support::{connect, with_option};

fn check_url(url: &str) -> Result<Capabilities> {
    expiry_polling::check_url(StoreUrl::parse(url)?)
}

#[tokio::test]
async fn typed_connect_accepts_required_capability_that_is_met() {
    let database = TestDatabase::new().await;
    let url = with_option(&database.url, "require=durable");
    let capabilities = SqlScheduler::<Db>::connect(&url).await.unwrap().capabilities();
    assert!(capabilities.durable);
    assert_eq!(check_url(&url).unwrap(), capabilities.with_flag(Capability::Durable, false));
}

#[tokio::test]
async fn check_url_returns_same_error_as_connect() {
    let database = TestDatabase::new().await;
    for option in ["qeue=a", "queue=a.b", "poll=0s", "poll=10us", "timeout=10us", "require=speed", "connections=0"] {
        let url = with_option(&database.url, option);
        let error = check_url(&url).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert_eq!(error.to_string(), connect(&url).await.unwrap_err().to_string());
    }
}

#[test]
fn check_url_needs_no_server_and_creates_no_file() {
    let (directory, ports) = (tempfile::tempdir().unwrap(), Ports::reserve().unwrap());
    let url = match SCHEME {
        "sqlite" => format!("sqlite://{}/shop.db", directory.path().display()),
        _ => format!("{SCHEME}://app@127.0.0.1:{}/shop", ports.main),
    };
    for option in ["create=true", "create=false"] {
        assert!(!check_url(&with_option(&url, option)).unwrap().durable);
    }
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}
