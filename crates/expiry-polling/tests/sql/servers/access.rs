use expiry_core::{Cancelled, ErrorKind, Timer};
use expiry_testkit::Ports;

use super::{TestDatabase, connect_pool, execute_sql};
use crate::support::{Deliveries, HOUR, assert_mentions, build_overdue_timer, connect, with_login};

#[tokio::test]
async fn connect_without_ddl_privileges_names_fix_and_succeeds_after_grant() {
    let database = TestDatabase::new().await;
    let admin = connect_pool(&database.url).await;
    let (create, grant) = database.build_role_sql();
    execute_sql(&admin, create).await;
    let url = with_login(&database.url, &format!("{}:pass%2Fword", database.name));
    let error = connect(&url).await.unwrap_err();
    assert!(error.is_permanent());
    assert_mentions(&error, "expiry schema");

    connect(&database.url).await.unwrap();
    execute_sql(&admin, grant).await;
    let timers = connect(&url).await.unwrap();
    timers.schedule_many(vec![build_overdue_timer("due"), Timer::after("paid", HOUR)]).await.unwrap();
    assert_eq!(timers.cancel("paid").await.unwrap(), Cancelled::Prevented);
    assert_eq!(Deliveries::start_worker(timers.clone()).next().await.key, "due");
    timers.diagnose().await.unwrap();
}

#[tokio::test]
async fn connect_error_names_cause_and_omits_password() {
    let database = TestDatabase::new().await;
    let refused = connect(&with_login(&database.url, "nobody:hunter2")).await.unwrap_err();
    assert!(refused.is_permanent(), "{refused:?}");

    let (ports, scheme) = (Ports::reserve().unwrap(), super::super::SCHEME);
    let absent = connect(&format!("{scheme}://app:hunter2@127.0.0.1:{}/shop", ports.main)).await.unwrap_err();
    assert_eq!((absent.kind(), absent.is_permanent()), (ErrorKind::Unavailable, false));
    assert_mentions(&absent, "refused");

    let misparsed = connect(&format!("{scheme}://127.0.0.1:{}/hunter2@127.0.0.1/shop", ports.main)).await.unwrap_err();
    assert_mentions(&misparsed, "percent-encode");
    assert!(!format!("{refused:?} {absent:?} {misparsed:?}").contains("hunter2"));
}
