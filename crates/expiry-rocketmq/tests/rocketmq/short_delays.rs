//! One private broker with a maximum delay of 4 s, RocketMQ's default pop state and disk cleanup, and no automatic
//! creation of topics or groups.

use std::sync::LazyLock;
use std::time::Duration;

use expiry_core::{ErrorKind, Outcome, Severity, Timer};
use expiry_testkit::{Kind, Server};
use tokio::sync::RwLock;

use crate::support::*;

static BROKER: LazyLock<Server> = LazyLock::new(|| {
    let broker = Server::builder(Kind::RocketMq).set("timerMaxDelaySec", 4);
    let broker = broker.set("popConsumerKVServiceEnable", false).set("cleanFileForciblyEnable", true);
    start_broker(broker.set("autoCreateTopicEnable", false).set("autoCreateSubscriptionGroup", false))
});
/// Tests that check lateness take a read lock, and the test that starts more JVMs takes the write lock.
static CPU_LOCK: RwLock<()> = RwLock::const_new(());

#[tokio::test]
async fn timer_beyond_max_delay_fires_once_on_time() {
    let _shared_cpu = CPU_LOCK.read().await;
    let scheduler = open(&BROKER.url(), "long", LONG_TIMEOUT_OPTION).await.unwrap();
    let mut worker = RunningWorker::start_worker(&scheduler);
    scheduler.schedule(Timer::after("order:1", from_secs(15)).payload("eu-store")).await.unwrap();
    let (run, lateness) = worker.wait_for_run().await;
    println!("{lateness:?} late");
    assert_eq!((run.attempt, &run.payload[..]), (1, &b"eu-store"[..]));
    assert!(lateness < from_secs(2), "{lateness:?}");
    worker.expect_none_for(from_secs(10)).await;
}

#[tokio::test]
async fn lease_beyond_max_delay_is_renewed() {
    let _shared_cpu = CPU_LOCK.read().await;
    let scheduler = open(&BROKER.url(), "lease", LONG_TIMEOUT_OPTION).await.unwrap();
    scheduler.schedule(Timer::after("order:1", Duration::ZERO)).await.unwrap();
    claim_next_timer(&scheduler, from_secs(60)).await;
    RunningWorker::start_worker(&open(&BROKER.url(), "lease", LONG_TIMEOUT_OPTION).await.unwrap())
        .expect_none_for(REDELIVERY_WINDOW)
        .await;
}

#[tokio::test]
async fn mqadmin_prints_timers_and_foreign_message_is_quarantined() {
    let _exclusive_cpu = CPU_LOCK.write().await;
    let scheduler = open(&BROKER.url(), "admin", LONG_TIMEOUT_OPTION).await.unwrap();
    let send = ["sendMessage", "-t", "expiry-admin", "-p", "a note from Java"];
    run_mqadmin(&BROKER, &send, |printed| printed.contains("SEND_OK")).await;
    scheduler.schedule(Timer::after("order:1", from_secs(3)).payload("eu-store")).await.unwrap();
    let claim = claim_next_timer(&scheduler, from_secs(3)).await;
    assert_eq!(claim.key, "order:1");
    settle_claim(&scheduler, &claim, Outcome::Dead { error: "card declined".into() }).await;
    scheduler.close().await.unwrap();

    for (topic, expected) in [
        ("expiry-admin", &[r#"expiry/1 {"key":"order:1","deadline":"#, "eu-store"][..]),
        (
            "expiry_dead-admin",
            &[r#""attempts":1"#, "card declined", "a note from Java", "EXPIRY_SET_ASIDE=not a timer"],
        ),
    ] {
        run_mqadmin(&BROKER, &["printMsg", "-t", topic], |printed| expected.iter().all(|text| printed.contains(text)))
            .await;
    }
}

#[tokio::test]
async fn connect_rejects_broker_address_as_name_server() {
    let error =
        connect(&format!("rocketmq://{}?queue=default{LONG_TIMEOUT_OPTION}", BROKER.address())).await.unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains("not a broker's"), "{error}");
}

#[tokio::test]
async fn diagnose_reports_default_pop_state_and_disk_cleanup() {
    let findings = open(&BROKER.url(), "doctor", LONG_TIMEOUT_OPTION).await.unwrap().diagnose().await.unwrap();
    let get_severity = |check| findings.iter().find(|finding| finding.check == check).map(|finding| finding.severity);
    assert_eq!(get_severity("pop state"), Some(Severity::Problem), "{findings:?}");
    assert_eq!(get_severity("disk cleanup"), Some(Severity::Warning), "{findings:?}");
}
