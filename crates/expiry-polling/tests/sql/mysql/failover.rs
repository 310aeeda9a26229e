use expiry_core::{ErrorKind, Severity, Timer};
use expiry_testkit::topology::Topology;
use expiry_testkit::topology::mysql::MySqlPair;

use super::all_databases::{connect_pool, execute_sql};
use crate::support::{
    Deliveries, HOUR, assert_mentions, build_overdue_timer, connect, describe_findings, from_millis, wait_until,
};

#[tokio::test]
async fn idle_handles_reconnect_after_source_becomes_read_only() {
    let mut pair = tokio::task::spawn_blocking(MySqlPair::start).await.unwrap().unwrap();
    let url = pair.url();
    let (reader, worker) = (connect(&url).await.unwrap(), connect(&url).await.unwrap());
    assert!(describe_findings(&*reader, Severity::Ok).await.contains("commits wait for a semi-synchronous replica"));
    let mut deliveries = Deliveries::start_worker(worker);
    tokio::time::sleep(from_millis(200)).await;

    let promote = move || pair.inject_fault("promotions with the old source read-only", 0).map(|_| pair);
    let _pair = tokio::task::spawn_blocking(promote).await.unwrap().unwrap();
    let producer = connect(&url).await.unwrap();
    producer.schedule_many(vec![build_overdue_timer("due"), Timer::after("far", HOUR)]).await.unwrap();
    assert_eq!(deliveries.next().await.key, "due");
    wait_until("reads reach the new source", async || reader.get("far").await.unwrap().is_some()).await;
    assert!(describe_findings(&*reader, Severity::Ok).await.contains("no semi-synchronous replica"));

    // Without `super_read_only`, the server itself would accept this user's writes.
    execute_sql(&connect_pool(&url).await, "SET GLOBAL read_only = ON").await;
    for error in
        [producer.schedule(build_overdue_timer("lost")).await.unwrap_err(), producer.cancel("far").await.unwrap_err()]
    {
        assert_eq!((error.kind(), error.is_permanent()), (ErrorKind::Unavailable, false));
        assert_mentions(&error, "read-only");
    }
    assert_eq!(producer.stats().await.unwrap().pending, 1);
}
