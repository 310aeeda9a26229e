//! Brokers and workers that are killed under load.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use expiry_core::{Claim, ErrorKind, Expired, Outcome, Settlement, Timer, Worker};
use expiry_testkit::{Kind, Server, ServerBuilder};
use tokio::task::{JoinHandle, block_in_place};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::support::*;

fn configure_durable_broker() -> ServerBuilder {
    Server::builder(Kind::RocketMq).set("flushDiskType", "SYNC_FLUSH")
}

/// Schedules a few hundred timers a second, each up to 6 s ahead.
struct Load {
    stop: CancellationToken,
    task: JoinHandle<HashSet<String>>,
}

impl Load {
    fn start_load(scheduler: &Scheduler) -> Self {
        let (scheduler, stop) = (scheduler.clone(), CancellationToken::new());
        let stopped = stop.clone();
        let task = tokio::spawn(async move {
            let mut acknowledged = HashSet::new();
            for round in (0..10_000).take_while(|_| !stopped.is_cancelled()) {
                let key = |n| format!("order:{round}:{n}");
                let timers = (0..7).map(|n| Timer::after(key(n), from_secs(n))).collect();
                let results = match scheduler.schedule_many(timers).await {
                    Ok(statuses) => statuses.into_iter().map(Ok).collect(),
                    Err(error) => error.into_results(),
                };
                acknowledged.extend((0..).zip(results).filter(|(_, result)| result.is_ok()).map(|(n, _)| key(n)));
                sleep(Duration::from_millis(15)).await;
            }
            acknowledged
        });
        Self { stop, task }
    }

    /// The keys that were acknowledged.
    async fn stop_load(self) -> HashSet<String> {
        self.stop.cancel();
        self.task.await.unwrap()
    }
}

/// Runs a worker that finishes nothing, then drops its runtime, with timers claimed and prefetched.
fn run_and_kill_worker(url: &str) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let worker = Worker::new(runtime.block_on(open(url, "orders", LONG_TIMEOUT_OPTION)).unwrap()).lease(from_secs(2));
    runtime.spawn(worker.run(|_: Expired| std::future::pending()));
    runtime.block_on(async { sleep(from_secs(2)).await });
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn acknowledged_timers_survive_killed_worker_and_broker() {
    let mut broker = start_broker(configure_durable_broker());
    let scheduler = open(&broker.url(), "orders", LONG_TIMEOUT_OPTION).await.unwrap();
    let load = Load::start_load(&scheduler);
    block_in_place(|| run_and_kill_worker(&broker.url()));
    let mut worker = RunningWorker::start_worker(&scheduler);
    sleep(from_secs(2)).await;

    broker.kill();
    sleep(from_secs(1)).await;
    let outage = scheduler.schedule(Timer::after("refused", from_secs(1))).await.unwrap_err();
    assert!(outage.kind() == ErrorKind::Unavailable && !outage.is_permanent(), "{outage:?}");
    block_in_place(|| broker.restart()).unwrap();
    let returned = Instant::now();
    scheduler.schedule(Timer::after("first", Duration::ZERO)).await.expect("the very next call works");
    println!("the first call ended {:?} after the broker's return", returned.elapsed());

    sleep(from_secs(1)).await;
    let keys = load.stop_load().await;
    println!("{} timers were acknowledged", keys.len());
    assert!(keys.len() > 100);
    worker.expect_all(keys).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn queue_continues_when_one_of_two_brokers_is_killed() {
    let mut first = start_broker(configure_durable_broker());
    let mut second =
        start_broker(configure_durable_broker().set("namesrvAddr", first.name_server().unwrap().address()));
    let scheduler = open(&first.url(), "orders", LONG_TIMEOUT_OPTION).await.unwrap();
    let (load, mut worker) = (Load::start_load(&scheduler), RunningWorker::start_worker(&scheduler));
    sleep(from_secs(5)).await;
    let names_both = |route: &str| route.contains(&first.address()) && route.contains(&second.address());
    run_mqadmin(&first, &["topicRoute", "-t", "expiry-orders"], names_both).await;

    // Sends are round-robin, so each broker has one of these.
    let (snoozes, mut settlements) = (scheduler.queue("snoozes").await.unwrap(), Vec::new());
    for key in ["a", "b"] {
        snoozes.schedule(Timer::after(key, Duration::ZERO)).await.unwrap();
        let Claim { key, token, .. } = claim_next_timer(&snoozes, from_secs(60)).await;
        settlements.push(Settlement { key, token, outcome: Outcome::Snooze(from_secs(3600).into()) });
    }

    second.kill();
    sleep(from_secs(1)).await;
    // Both next messages reach the first broker, so neither result may report that nothing was written.
    let failures = snoozes.backend().settle_claims(settlements).await.unwrap().into_iter().filter_map(Result::err);
    assert_eq!(Vec::from_iter(failures.map(|error| error.kind())), [ErrorKind::OutcomeUnknown]);

    let other = scheduler.queue("orders").await.unwrap();
    let keys: HashSet<_> = (0..100).map(|n| format!("meanwhile:{n}")).collect();
    for key in &keys {
        other.schedule(Timer::after(key, from_secs(4))).await.expect("the first broker takes every send");
    }
    let mut seen = worker.expect_all(keys).await;

    let mut keys = load.stop_load().await;
    println!("{} timers were acknowledged", keys.len());
    sleep(from_secs(8)).await;
    seen.extend(worker.drain_reported_keys());
    keys.retain(|key| !seen.contains(key));
    println!("{} waited for the second broker", keys.len());
    assert!(!keys.is_empty());
    block_in_place(|| second.restart()).unwrap();
    worker.expect_all(keys).await;
}

#[tokio::test]
async fn connect_rejects_broker_with_timer_wheel_disabled() {
    let broker = start_broker(Server::builder(Kind::RocketMq).set("timerWheelEnable", false));
    let error = open(&broker.url(), "orders", &format!("{LONG_TIMEOUT_OPTION}&delay=levels")).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("timerWheelEnable=true"), "{error}");
}
