//! Workers that join and leave the consumer group.

use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use expiry_core::{Expired, Outcome, Settled, Settlement, State, Stats, Summary, Timer, Worker};
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;

use crate::support::*;

/// The keys that handlers were started for.
type StartedKeys = Arc<Mutex<Vec<String>>>;

struct RunningWorker {
    queue: Queue,
    stop: oneshot::Sender<()>,
    task: JoinHandle<expiry_core::Result<Summary>>,
}

impl RunningWorker {
    /// A worker whose handlers return only while `gate` is open.
    fn start_worker(queue: Queue, started_keys: &StartedKeys, gate: &watch::Sender<bool>) -> Self {
        let ((stop, stopped), started_keys, gate) = (oneshot::channel(), started_keys.clone(), gate.subscribe());
        let handler = move |expired: Expired| {
            started_keys.lock().push(expired.key.into());
            let mut gate = gate.clone();
            async move { Ok(gate.wait_for(|is_open| *is_open).await.map(drop)?) }
        };
        let task = tokio::spawn(Worker::new(queue.clone()).shutdown_on(async { drop(stopped.await) }).run(handler));
        Self { queue, stop, task }
    }

    async fn stop_worker(self) -> Result<Summary> {
        drop(self.stop);
        let summary = self.task.await??;
        self.queue.close().await?;
        Ok(summary)
    }
}

fn create_orders(numbers: std::ops::Range<u32>, delay: impl Fn(u32) -> Duration) -> impl Iterator<Item = Timer> {
    numbers.map(move |index| Timer::after(format!("order:{index:05}"), delay(index)))
}

#[track_caller]
fn assert_each_started_once(started_keys: &StartedKeys, count: u32) {
    let mut keys = started_keys.lock().clone();
    keys.sort();
    assert_eq!(keys, create_orders(0..count, |_| NOW).map(|timer| String::from(timer.key)).collect::<Vec<_>>());
}

async fn wait_until_drained(queue: &Queue) {
    wait_until("the queue is empty", async || queue.stats().await.unwrap() == Stats::default()).await;
}

#[tokio::test]
async fn commands_persist_without_worker_and_only_worker_joins_group() -> Result<()> {
    let fixture = Fixture::new();
    let queue = fixture.open("").await?;
    schedule_timers(&queue, create_orders(0..2100, |_| NOW)).await?;
    queue.cancel_many(create_orders(2000..2100, |_| NOW).map(|timer| timer.key).collect()).await?;
    assert_eq!((queue.stats().await?.pending, fixture.count_members()), (2000, 0));
    queue.close().await?;

    let started_keys = StartedKeys::default();
    let gate = watch::Sender::new(true);
    let worker = RunningWorker::start_worker(fixture.open("").await?, &started_keys, &gate);
    wait_until_drained(&worker.queue).await;
    assert_eq!(fixture.count_members(), 1);
    worker.stop_worker().await?;
    assert_eq!(fixture.count_members(), 0);
    assert_each_started_once(&started_keys, 2000);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn graceful_rebalances_under_load_run_each_timer_once() -> Result<()> {
    let (fixture, started_keys, gate) = (Fixture::new(), StartedKeys::default(), watch::Sender::new(true));
    let queue = fixture.open("partitions=6").await?;
    schedule_timers(&queue, create_orders(0..10_000, |index| Duration::from_millis(index.into()))).await?;

    let (mut workers, mut summaries) = (Vec::new(), Vec::new());
    for round in 0..5 {
        workers.push(RunningWorker::start_worker(fixture.open("").await?, &started_keys, &gate));
        // Handlers block during each rebalance, so that their partitions move while they run.
        gate.send_replace(false);
        tokio::time::sleep(Duration::from_millis(1500)).await;
        gate.send_replace(true);
        tokio::time::sleep(Duration::from_millis(500)).await;
        if round >= 2 {
            summaries.push(workers.remove(0).stop_worker().await?);
        }
    }
    wait_until_drained(&queue).await;
    for worker in workers {
        summaries.push(worker.stop_worker().await?);
    }
    assert_each_started_once(&started_keys, 10_000);
    assert_eq!(summaries.iter().map(|summary| summary.done).sum::<u64>(), 10_000, "{summaries:?}");
    Ok(())
}

#[tokio::test]
async fn claim_can_be_settled_after_its_partition_moves() -> Result<()> {
    let fixture = Fixture::new();
    let (first, second) = (fixture.open("partitions=2").await?, fixture.open("").await?);
    schedule_timers(&first, create_orders(0..20, |_| NOW)).await?;
    let claims = claim_all(&first).await?;
    assert_eq!(claims.len(), 20);
    schedule_timers(&first, create_orders(20..40, |_| NOW)).await?;
    wait_until("a partition has moved", async || {
        first.backend().wait_until_due().await.unwrap();
        !claim_all(&second).await.unwrap().is_empty()
    })
    .await;
    claim_all(&first).await?;

    let (extend, done) = (Outcome::Extend(HOUR), Outcome::Done);
    let steps =
        [(&extend, Settled::Applied), (&done, Settled::Applied), (&done, Settled::Stale), (&extend, Settled::Stale)];
    for (outcome, expected) in steps {
        let settlements = claims.values().map(|claim| Settlement {
            key: claim.key.clone(),
            token: claim.token,
            outcome: outcome.clone(),
        });
        let results: Vec<_> =
            first.backend().settle_claims(settlements.collect()).await?.into_iter().collect::<Result<_, _>>()?;
        assert_eq!(results, [expected; 20], "{outcome:?}");
    }
    let mut expected_stats = Stats::default();
    expected_stats.running = 20;
    assert_eq!(second.stats().await?, expected_stats);

    schedule_timers(&first, create_orders(100..40_100, |_| HOUR)).await?;
    claim_all(&first).await?;
    claim_all(&second).await?;
    let pending_counts =
        [first.backend().count_backlog().await?.pending, second.backend().count_backlog().await?.pending];
    assert!(
        pending_counts[0] + pending_counts[1] == 40_000 && !pending_counts.contains(&0),
        "each should count its own partitions: {pending_counts:?}"
    );
    first.close().await?;
    Ok(second.close().await?)
}

#[tokio::test]
async fn handler_exceeding_max_poll_interval_causes_no_rebalance() -> Result<()> {
    let (fixture, started_keys, gate) = (Fixture::new(), StartedKeys::default(), watch::Sender::new(false));
    let queue = fixture.open("partitions=1&rdkafka.session.timeout.ms=6000&rdkafka.max.poll.interval.ms=6000").await?;
    schedule_timers(&queue, create_orders(0..1, |_| NOW)).await?;
    let worker = RunningWorker::start_worker(queue.clone(), &started_keys, &gate);
    wait_until("the handler runs", async || started_keys.lock().len() == 1).await;
    tokio::time::sleep(Duration::from_secs(9)).await;
    assert_eq!(queue.get("order:00000").await?.unwrap().state, State::Running);
    gate.send_replace(true);

    assert_eq!(worker.stop_worker().await?.done, 1);
    assert_each_started_once(&started_keys, 1);
    let is_takeover = |record: &&_| rdkafka::Message::payload(*record) == Some(TAKEOVER);
    assert_eq!(fixture.read_records("state").iter().filter(is_takeover).count(), 1, "the partition was rebalanced");
    Ok(())
}

#[tokio::test]
async fn inactive_handle_leaves_group_when_timers_are_due() -> Result<()> {
    let (fixture, started_keys, gate) = (Fixture::new(), StartedKeys::default(), watch::Sender::new(true));
    let idle = fixture.open("partitions=2").await?;
    claim_all(&idle).await?;
    schedule_timers(&idle, create_orders(0..20, |_| NOW)).await?;

    let worker = RunningWorker::start_worker(fixture.open("").await?, &started_keys, &gate);
    wait_until_drained(&idle).await;
    worker.stop_worker().await?;
    assert_each_started_once(&started_keys, 20);

    schedule_timers(&idle, create_orders(0..1, |_| NOW)).await?;
    assert_eq!(claim_keys(&idle).await?, ["order:00000"], "a claim should join the group again");
    Ok(idle.close().await?)
}

#[tokio::test]
async fn handle_leaves_group_after_worker_and_rejoins_for_next_worker() -> Result<()> {
    let fixture = Fixture::new();
    let queue = fixture.open("partitions=2").await?;
    for _ in 0..3 {
        schedule_timers(&queue, create_orders(0..20, |_| NOW)).await?;
        assert_eq!(Worker::new(queue.clone()).run_until_idle(async |_| Ok(())).await?.done, 20);
    }
    wait_until("it has left", async || fixture.count_members() == 0).await;
    Ok(queue.close().await?)
}

/// The test runs itself as the process that is killed.
#[tokio::test]
async fn partitions_of_killed_owner_are_reassigned() -> Result<()> {
    const WORKER_URL_VARIABLE: &str = "EXPIRY_TEST_KILLED_WORKER_URL";
    if let Ok(url) = std::env::var(WORKER_URL_VARIABLE) {
        Worker::new(connect(&url).await?).shutdown_on(tokio::time::sleep(TEST_TIMEOUT)).run(async |_| Ok(())).await?;
        return Ok(());
    }
    let (fixture, started_keys, gate) = (Fixture::new(), StartedKeys::default(), watch::Sender::new(true));
    let queue = fixture.open("partitions=4").await?;
    let mut killed_worker = Command::new(std::env::current_exe()?)
        .args(["--exact", "ownership::partitions_of_killed_owner_are_reassigned"])
        .env(WORKER_URL_VARIABLE, fixture.get_url(""))
        .stdout(Stdio::null())
        .spawn()?;
    schedule_timers(&queue, create_orders(100..140, |_| NOW)).await?;
    wait_until_drained(&queue).await;
    killed_worker.kill()?;
    let killed_at = Instant::now();
    killed_worker.wait()?;

    schedule_timers(&queue, create_orders(0..40, |_| NOW)).await?;
    let worker = RunningWorker::start_worker(queue.clone(), &started_keys, &gate);
    wait_until_drained(&queue).await;
    let outage = killed_at.elapsed();
    println!("served again after {outage:?}");
    // Well below Kafka's default `session.timeout.ms` of 45 s.
    assert!(outage < Duration::from_secs(30), "served again only after {outage:?}");
    worker.stop_worker().await?;
    assert_each_started_once(&started_keys, 40);
    Ok(())
}
