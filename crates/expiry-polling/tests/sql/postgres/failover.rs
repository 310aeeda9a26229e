use expiry_core::{ClaimRequest, ErrorKind, Severity, Timer};
use expiry_testkit::Proxy;
use expiry_testkit::topology::Topology;
use expiry_testkit::topology::postgres::PostgresPair;

use super::TestDatabase;
use super::all_databases::{connect_pool, execute_sql};
use crate::support::{
    Deliveries, HOUR, assert_mentions, build_overdue_timer, connect, describe_findings, from_millis, wait_until,
    with_option,
};

#[tokio::test]
async fn idle_handles_follow_promotion_while_old_primary_is_frozen() {
    let mut pair = PostgresPair::start().unwrap();
    let (producer, worker) = (connect(&pair.url()).await.unwrap(), connect(&pair.url()).await.unwrap());
    assert!(describe_findings(&*producer, Severity::Ok).await.contains("commits wait for a synchronous standby"));
    producer.schedule(Timer::after("before", HOUR)).await.unwrap();
    let mut deliveries = Deliveries::start_worker(worker);

    pair.inject_fault("promotions after a freeze", 0).unwrap();
    wait_until("a write succeeds", async || producer.schedule(build_overdue_timer("after")).await.is_ok()).await;
    assert_eq!(deliveries.next().await.key, "after");
    assert!(producer.get("before").await.unwrap().is_some());

    pair.clear_faults().unwrap();
    let (login, hosts) = pair.url().split_once('@').map(|(login, hosts)| (login.to_owned(), hosts.to_owned())).unwrap();
    let new_primary = connect_pool(&format!("{login}@{}", hosts.split_once(',').unwrap().1)).await;
    execute_sql(&new_primary, "ALTER SYSTEM SET synchronous_standby_names = ''").await;
    execute_sql(&new_primary, "SELECT pg_reload_conf()").await;
    let warns = async || describe_findings(&*producer, Severity::Warning).await.contains("synchronous_standby_names");
    wait_until("doctor warns of the asynchronous standby", warns).await;
}

#[tokio::test]
async fn claim_with_short_lease_stops_waiting_for_frozen_server_early() {
    let database = TestDatabase::new().await;
    let proxy = Proxy::start(&database.url).unwrap();
    let scheduler = connect(&with_option(&proxy.url(), "timeout=6s")).await.unwrap();
    proxy.stall();
    let error =
        scheduler.backend().claim_timers(ClaimRequest { limit: 1, lease: from_millis(1000) }).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);
    assert_eq!(error.reason(), Some(expiry_core::ErrorReason::TimedOut));
    assert_mentions(&error, "within 3s");
}
