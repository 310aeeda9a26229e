use expiry_core::{ErrorKind, Severity, Timer};
use futures_util::future::join_all;

use super::{SCHEME, TestDatabase, connect_pool, execute_sql};
use crate::support::{HOUR, assert_mentions, connect, with_option};

#[tokio::test]
async fn concurrent_connects_create_schema_once() {
    let database = TestDatabase::new().await;
    let start = async |number: usize| {
        let timers = connect(&database.url).await?;
        timers.schedule(Timer::after(number.to_string(), HOUR)).await.map(|_| timers)
    };
    let clients: Vec<_> = join_all((0..12).map(start)).await.into_iter().map(Result::unwrap).collect();
    assert_eq!(clients[0].stats().await.unwrap().pending, 12);
}

#[tokio::test]
async fn connect_without_migrate_succeeds_only_after_printed_schema_is_applied() {
    let database = TestDatabase::new().await;
    let url = with_option(&database.url, "migrate=false");
    let error = connect(&url).await.unwrap_err();
    assert_mentions(&error, "expiry schema");
    assert!(error.is_permanent());

    let pool = connect_pool(&database.url).await;
    for _ in 0..2 {
        execute_sql(&pool, expiry_polling::schema(SCHEME).unwrap()).await;
    }
    let timers = connect(&url).await.unwrap();
    timers.schedule(Timer::after("a", HOUR)).await.unwrap();
    let findings = timers.diagnose().await.unwrap();
    assert!(findings.len() >= 3 && findings.iter().all(|finding| finding.severity < Severity::Problem), "{findings:?}");
}

#[tokio::test]
async fn connect_rejects_newer_schema_version() {
    let database = TestDatabase::new().await;
    let running = connect(&database.url).await.unwrap();
    execute_sql(&connect_pool(&database.url).await, "INSERT INTO expiry_schema VALUES (2)").await;

    let error = connect(&database.url).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_mentions(&error, "version 2");
    assert_eq!(running.diagnose().await.unwrap()[0].severity, Severity::Problem);
}

#[tokio::test]
async fn connect_error_names_invalid_option() {
    let database = TestDatabase::new().await;
    for option in ["qeue=a", "poll=0s", "migrate=maybe", "connections=0"] {
        let error = connect(&with_option(&database.url, option)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert_mentions(&error, option.split('=').next().unwrap());
    }
}
