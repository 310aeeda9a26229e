//! Failovers on three brokers. The tests share one cluster, and run on it one at a time.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use expiry_core::{Expired, Key, Severity, Timer, Token, Worker};
use expiry_testkit::topology::Topology;
use expiry_testkit::topology::kafka::KafkaCluster;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::task::{JoinHandle, block_in_place};
use tokio::time::sleep;

use crate::support::*;

/// Every due timer is claimed within this time of a fault that leaves a majority of the brokers serving.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(20);
/// Enough keys for each of a queue's 8 partitions to have one.
const KEY_COUNT: u32 = 8;

/// Never dropped: the servers end with the test process.
static CLUSTER: LazyLock<Mutex<KafkaCluster>> = LazyLock::new(|| Mutex::new(KafkaCluster::start().unwrap()));

fn run_on_cluster(test: impl AsyncFnOnce(&mut KafkaCluster) -> Result<()>) -> Result<()> {
    let mut cluster = CLUSTER.lock();
    // The previous test leaves its fault in force.
    cluster.clear_faults()?;
    tokio::runtime::Runtime::new()?.block_on(test(&mut cluster))
}

async fn open_new_queue(url: &str) -> Result<Queue> {
    Ok(connect(&format!("{url}?queue=test-{:x}&timeout=60s", Token::random().0)).await?)
}

/// Opens the same queue as `queue`, with the default options.
async fn open_second_handle(url: &str, queue: &Queue) -> Result<Queue> {
    Ok(connect(&format!("{url}?queue={}", queue.queue_name())).await?)
}

/// A worker on a new queue, which records when each key first ran.
struct RecordingWorker {
    /// A second handle for the test's setup. The first write to a new topic waits until its followers have created it.
    producer: Queue,
    run_times: Arc<Mutex<HashMap<Key, SystemTime>>>,
    task: JoinHandle<()>,
}

impl RecordingWorker {
    /// Returns when the worker serves every partition.
    async fn start_worker(url: &str) -> Result<Self> {
        let producer = open_new_queue(url).await?;
        let queue = open_second_handle(url, &producer).await?;
        let run_times = Arc::new(Mutex::new(HashMap::new()));
        let recorded_times = run_times.clone();
        let run = Worker::new(queue).run(move |expired: Expired| {
            recorded_times.lock().entry(expired.key).or_insert_with(SystemTime::now);
            async { Ok(()) }
        });
        let task = tokio::spawn(async { _ = run.await.expect("the worker should survive the fault") });
        let worker = Self { producer, run_times, task };
        let timers = create_timers("warm-up", KEY_COUNT, SystemTime::now(), Duration::ZERO);
        schedule_timers(&worker.producer, timers.values().cloned()).await?;
        worker.wait_for_runs(timers.keys(), SystemTime::now() + TEST_TIMEOUT).await?;
        Ok(worker)
    }

    /// Fails unless each of `keys` runs by `limit`.
    async fn wait_for_runs(&self, keys: impl Iterator<Item = &Key>, limit: SystemTime) -> Result<()> {
        let mut missing = Vec::from_iter(keys);
        let expected_count = missing.len();
        loop {
            let is_over = SystemTime::now() > limit;
            missing.retain(|key| self.run_times.lock().get(*key).is_none_or(|run_time| *run_time > limit));
            if missing.is_empty() {
                return Ok(());
            }
            ensure!(!is_over, "{} of {expected_count} timers did not run in time", missing.len());
            sleep(Duration::from_millis(50)).await;
        }
    }
}

impl Drop for RecordingWorker {
    fn drop(&mut self) {
        self.task.abort();
    }
}

fn create_timers(prefix: &str, count: u32, first_deadline: SystemTime, interval: Duration) -> HashMap<Key, Timer> {
    let timers = (0..count).map(|index| Timer::at(format!("{prefix}:{index}"), first_deadline + interval * index));
    timers.map(|timer| (timer.key.clone(), timer)).collect()
}

/// Checks a queue whose timers come due during the fault, and an idle one whose producer next writes after it.
async fn check_recovery(cluster: &mut KafkaCluster, fault: &str, seed: u64) -> Result<()> {
    let url = cluster.url();
    let (busy, idle) = tokio::try_join!(RecordingWorker::start_worker(&url), RecordingWorker::start_worker(&url))?;
    let idle_producer = open_second_handle(&url, &idle.producer).await?;
    idle_producer.schedule(Timer::after("far-ahead", HOUR)).await?;
    let busy_timers = create_timers("busy", 280, SystemTime::now(), Duration::from_millis(50));
    schedule_timers(&busy.producer, busy_timers.values().cloned()).await?;

    let fault_time = SystemTime::now();
    block_in_place(|| cluster.inject_fault(fault, seed))?;
    let failover_duration = fault_time.elapsed()?;
    let idle_timers = create_timers("idle", KEY_COUNT, SystemTime::now(), Duration::ZERO);
    // One at a time, so that no write to a healthy broker refreshes the metadata for a write to the faulty one.
    for timer in idle_timers.values() {
        idle_producer.schedule(timer.clone()).await.context("a write failed after the failover")?;
    }
    // A rolling restart ends later than a failover, which takes at most half of `RECOVERY_TIMEOUT` on an idle host.
    let limit = fault_time + RECOVERY_TIMEOUT.max(failover_duration + RECOVERY_TIMEOUT / 2);
    busy.wait_for_runs(busy_timers.keys(), limit).await?;
    idle.wait_for_runs(idle_timers.keys(), limit).await?;
    println!("{fault}: failover after {failover_duration:?}, every timer run after {:?}", fault_time.elapsed()?);
    Ok(())
}

#[test]
fn timers_run_within_recovery_timeout_after_broker_is_killed() -> Result<()> {
    run_on_cluster(async |cluster| check_recovery(cluster, KafkaCluster::KILL_BROKER, 0).await)
}

#[test]
fn timers_run_within_recovery_timeout_after_broker_is_frozen() -> Result<()> {
    run_on_cluster(async |cluster| check_recovery(cluster, KafkaCluster::FREEZE_BROKER, 1).await)
}

#[test]
fn timers_run_within_recovery_timeout_after_broker_is_partitioned_from_controller() -> Result<()> {
    run_on_cluster(async |cluster| check_recovery(cluster, KafkaCluster::PARTITION_FROM_CONTROLLER, 2).await)
}

#[test]
fn timers_run_within_recovery_timeout_after_rolling_restart() -> Result<()> {
    run_on_cluster(async |cluster| check_recovery(cluster, KafkaCluster::ROLLING_RESTART, 0).await)
}

/// Deadlines follow the cancels at once, so that some are due before the workers have refreshed their leaders.
#[test]
fn cancel_acknowledged_before_deadline_wins_with_stale_leader() -> Result<()> {
    const TIMER_COUNT: u32 = 1500;
    const INTERVAL: Duration = Duration::from_millis(10);
    run_on_cluster(async |cluster| {
        // A stale leader of the state partition stores no claim. That hides the fault in a third of all queues.
        let url = cluster.url();
        let workers = join_all((0..3).map(|_| RecordingWorker::start_worker(&url))).await;
        let workers = workers.into_iter().collect::<Result<Vec<_>>>()?;
        // The controller fences a broker at least 7 s after its partition, so no earlier claim refreshes a client.
        let first_deadline = SystemTime::now() + Duration::from_secs(7);
        let timers = create_timers("paid", TIMER_COUNT, first_deadline, INTERVAL);
        let last_timers = create_timers("unpaid", KEY_COUNT, first_deadline + INTERVAL * TIMER_COUNT, Duration::ZERO);
        for worker in &workers {
            schedule_timers(&worker.producer, timers.values().chain(last_timers.values()).cloned()).await?;
        }
        block_in_place(|| cluster.inject_fault(KafkaCluster::PARTITION_FROM_CONTROLLER, 0))?;

        let healthy_url = cluster.healthy_url();
        let check_queue = async |worker: &RecordingWorker| {
            let producer = open_second_handle(&healthy_url, &worker.producer).await?;
            producer
                .cancel_many(timers.keys().cloned().collect())
                .await
                .context("a cancel failed after the failover")?;
            let due_count = first_deadline.elapsed().unwrap_or_default().div_duration_f64(INTERVAL) as u32 + 1;
            ensure!(due_count < TIMER_COUNT, "the cancels were acknowledged after the last deadline");
            let recovery = worker.wait_for_runs(last_timers.keys(), SystemTime::now() + 2 * RECOVERY_TIMEOUT).await;
            let has_run = |index: &u32| worker.run_times.lock().contains_key(&*format!("paid:{index}"));
            let run_count = (due_count..TIMER_COUNT).filter(has_run).count();
            ensure!(run_count == 0, "{run_count} of {} cancelled timers ran", TIMER_COUNT - due_count);
            recovery
        };
        join_all(workers.iter().map(check_queue)).await.into_iter().collect()
    })
}

#[test]
fn queue_created_while_broker_is_down_has_three_replicas() -> Result<()> {
    run_on_cluster(async |cluster| {
        block_in_place(|| cluster.inject_fault(KafkaCluster::FREEZE_BROKER, 2))?;
        let queue = open_new_queue(&cluster.healthy_url()).await?;
        let findings = Vec::from_iter(queue.diagnose().await?.into_iter().filter(|found| found.check == "replication"));
        assert_eq!(findings.len(), 2);
        for finding in findings {
            assert!(finding.message.contains("replication factor 3 and min.insync.replicas=2"), "{finding:?}");
            assert_eq!(finding.severity, Severity::Ok);
        }
        assert!(queue.capabilities().durable);
        Ok(())
    })
}

#[test]
fn acknowledged_writes_are_stored_while_leaders_move() -> Result<()> {
    run_on_cluster(async |cluster| {
        let queue = open_new_queue(&cluster.url()).await?;
        // Keeps several requests in flight on each partition.
        let url = format!("{}?queue={}&timeout=60s&rdkafka.batch.num.messages=1", cluster.url(), queue.queue_name());
        let (producer, (stop_sender, stop_receiver)) = (connect(&url).await?, tokio::sync::watch::channel(()));
        let writers = Vec::from_iter((0..32).map(|writer_index| {
            let (producer, stop_receiver) = (producer.clone(), stop_receiver.clone());
            tokio::spawn(async move {
                let mut acknowledged_keys = Vec::new();
                for index in (0..2000).take_while(|_| stop_receiver.has_changed().is_ok()) {
                    let key = format!("{writer_index}:{index}");
                    match producer.schedule(Timer::after(&*key, HOUR)).await {
                        Ok(_) => acknowledged_keys.push(key),
                        Err(error) => assert!(!error.is_permanent(), "{error}"),
                    }
                }
                acknowledged_keys
            })
        }));
        block_in_place(|| (0..3).try_for_each(|_| cluster.inject_fault(KafkaCluster::MOVE_LEADERS, 0).map(drop)))?;
        drop(stop_sender);

        let mut query = expiry_core::ListQuery::default();
        let acknowledged_keys = join_all(writers).await.into_iter().collect::<Result<Vec<_>, _>>()?.concat();
        let mut missing_keys = std::collections::HashSet::<String>::from_iter(acknowledged_keys);
        assert!(!missing_keys.is_empty());
        loop {
            let page = queue.list(query.clone()).await?;
            page.timers.iter().for_each(|timer| _ = missing_keys.remove(&*timer.key));
            let Some(cursor) = page.next else { break };
            query.cursor = Some(cursor);
        }
        assert_eq!(missing_keys, [].into());
        Ok(())
    })
}
