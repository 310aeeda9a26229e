//! Faults of one of several brokers or name servers, and lost responses.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use expiry_core::{ErrorKind, Outcome, Settlement, Timer};
use expiry_testkit::topology::Topology;
use expiry_testkit::topology::rocketmq::RocketMqCluster;
use expiry_testkit::{Ports, Proxy};
use tokio::task::block_in_place;
use tokio::time::sleep;

use crate::admin::get_broker_address;
use crate::mock::*;
use crate::support::*;

/// Schedules enough timers that round-robin selection reaches each broker, and waits until they run.
async fn assert_queue_serves(producer: &Scheduler, worker: &mut RunningWorker, prefix: &str) {
    let keys: HashSet<_> = (0..4).map(|index| format!("{prefix}:{index}")).collect();
    for key in &keys {
        producer.schedule(Timer::after(key, Duration::ZERO)).await.unwrap_or_else(|error| panic!("{key}: {error}"));
    }
    worker.expect_all(keys).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn idle_producer_and_worker_continue_while_one_server_is_down() {
    let mut cluster = block_in_place(|| with_start_lock(RocketMqCluster::start)).unwrap();
    let producer = open(&cluster.url(), "orders", LONG_TIMEOUT_OPTION).await.unwrap();
    let mut worker = RunningWorker::start_worker(&open(&cluster.url(), "orders", LONG_TIMEOUT_OPTION).await.unwrap());
    assert_queue_serves(&producer, &mut worker, "no fault").await;

    cluster.inject_fault("name server frozen", 0).unwrap();
    let new_queue = open(&cluster.url(), "invoices", LONG_TIMEOUT_OPTION).await.unwrap();
    assert_queue_serves(&new_queue, &mut RunningWorker::start_worker(&new_queue), "name server frozen").await;
    block_in_place(|| cluster.clear_faults()).unwrap();

    for seed in 0..2 {
        cluster.inject_fault("broker frozen", seed).unwrap();
        // The producer's connection stays open, and carries no request that could reveal the fault.
        sleep(from_secs(2)).await;
        assert_queue_serves(&producer, &mut worker, &format!("broker {seed} frozen")).await;
        block_in_place(|| cluster.clear_faults()).unwrap();
    }

    // A topic that was created during one broker's fault is extended to it during the other's.
    cluster.inject_fault("broker frozen", 1).unwrap();
    let scheduler = open(&cluster.url(), "refunds", LONG_TIMEOUT_OPTION).await.unwrap();
    block_in_place(|| cluster.clear_faults()).unwrap();
    cluster.inject_fault("broker killed", 0).unwrap();
    sleep(from_secs(1)).await;
    assert_queue_serves(&scheduler, &mut RunningWorker::start_worker(&scheduler), "broker killed").await;
}

#[tokio::test]
async fn worker_keeps_polling_broker_that_name_server_stops_listing() {
    let (queue, closed_port) = (generate_queue_name(), Ports::reserve().unwrap());
    let producer = open(&get_shared_url(), &queue, "").await.unwrap();
    let has_restarted = Arc::new(AtomicBool::new(false));
    let routes =
        [format_route("a", &get_broker_address().await), format_route("b", &format!("127.0.0.1:{}", closed_port.main))];
    let name_server = start_mock_server({
        let has_restarted = has_restarted.clone();
        move |request| request.encode_response(0, 0, &routes[usize::from(has_restarted.load(Relaxed))])
    });
    let mut worker =
        RunningWorker::start_worker(&open(&format!("rocketmq://{}", name_server.await), &queue, "").await.unwrap());

    has_restarted.store(true, Relaxed);
    // The only message reaches the worker after several route refreshes.
    producer.schedule(Timer::after("order", from_secs(10))).await.unwrap();
    assert_eq!(worker.wait_for_run().await.0.key, "order");
}

#[tokio::test]
async fn route_includes_broker_that_only_one_name_server_lists() {
    let (queue, closed_port) = (generate_queue_name(), Ports::reserve().unwrap());
    open(&get_shared_url(), &queue, "").await.unwrap();
    let first = start_mock_name_server("b", &format!("127.0.0.1:{}", closed_port.main)).await;
    let second = start_mock_name_server("a", &get_broker_address().await).await;
    let scheduler = open(&format!("rocketmq://{first},{second}"), &queue, "").await.unwrap();
    assert_queue_serves(&scheduler, &mut RunningWorker::start_worker(&scheduler), "order").await;
}

#[tokio::test]
async fn next_message_with_unknown_outcome_is_not_resent_and_original_is_not_acknowledged() {
    let queue = generate_queue_name();
    let observer = open(&get_shared_url(), &queue, "").await.unwrap();
    let proxy = Proxy::start(&get_broker_address().await).unwrap();
    let name_server = start_mock_name_server("a", &proxy.url()).await;
    let scheduler = open(&format!("rocketmq://{name_server}"), &queue, "&timeout=4s").await.unwrap();
    observer.schedule(Timer::after("order", Duration::ZERO)).await.unwrap();
    let claim = claim_next_timer(&scheduler, from_secs(15)).await;
    // Without demand the process stops popping, so the lost responses contain no message.
    sleep(from_secs(3)).await;

    let outcome = Outcome::Retry { after: Duration::ZERO, error: "declined".into() };
    let settlement = Settlement { key: claim.key, token: claim.token, outcome };
    proxy.lose_replies();
    for _ in 0..2 {
        let error = scheduler.backend().settle_claims(vec![settlement.clone()]).await.unwrap().remove(0).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutcomeUnknown, "{error}");
        proxy.clear_faults();
    }
    scheduler.close().await.unwrap();

    // The stored retry has no lease expiry, and the redelivered original has one.
    let mut copies = Vec::new();
    for _ in 0..2 {
        let claim = claim_next_timer(&observer, from_secs(60)).await;
        copies.push((claim.attempt, claim.expired_lease_count));
    }
    copies.sort_unstable();
    assert_eq!(copies, [(2, 0), (2, 1)]);
}
