//! The backend, with its defaults.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use expiry_core::{ClaimRequest, ExpiryScheduler, Timer, Worker};
use expiry_kafka::KafkaScheduler;
use tokio::sync::Notify;

use crate::{CALLER_COUNT, PARTITIONS, PAYLOAD, Run, format_key};

type Queue = Arc<dyn ExpiryScheduler>;

pub async fn measure_workload(workload: &str, run: &Run) -> Result<Duration> {
    let queue = open(run).await?;
    for index in run.timer_count..run.timer_count + 64 {
        queue.cancel(&format_key(index)).await?;
    }
    let schedule = {
        let queue = queue.clone();
        move |index| {
            let queue = queue.clone();
            async move { Ok(queue.schedule(create_timer(index)).await.map(drop)?) }
        }
    };
    let elapsed = match workload {
        "schedule" => run.time_calls(CALLER_COUNT, schedule).await,
        "schedule-serial" => run.time_calls(1, schedule).await,
        "schedule-batch" => load_batches(run, &queue, create_timer).await,
        "cancel" => {
            load_batches(run, &queue, create_timer).await?;
            let queue = queue.clone();
            let cancel = move |index| {
                let queue = queue.clone();
                async move { Ok(queue.cancel(&format_key(index)).await.map(drop)?) }
            };
            run.time_calls(CALLER_COUNT, cancel).await
        }
        _ => time_drain(run, &queue).await,
    };
    queue.close().await?;
    elapsed
}

/// How long a new worker takes to serve every partition: from commands alone, and then three times from the state.
pub async fn measure_replay(run: &Run) -> Result<()> {
    load_batches(run, &open(run).await?, create_timer).await?;
    for source in ["commands", "state", "state", "state"] {
        let queue = open(run).await?;
        let (start, memory) = (Instant::now(), read_resident_bytes()?);
        while queue
            .backend()
            .claim_timers(ClaimRequest { limit: 1, lease: Duration::from_secs(1) })
            .await?
            .is_catching_up
        {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        println!("replay           n={}  from {source:8} {:.2} s", run.timer_count, start.elapsed().as_secs_f64());
        // Later rounds reuse the first one's memory.
        if source == "commands" {
            println!(
                "memory           {} resident bytes a timer",
                read_resident_bytes()?.saturating_sub(memory) / run.timer_count
            );
            tokio::time::sleep(Duration::from_secs(3)).await;
        }
        queue.close().await?;
    }
    let pending = open(run).await?.stats().await?.pending;
    ensure!(pending == run.timer_count, "{pending} timers are pending");
    Ok(())
}

async fn open(run: &Run) -> Result<Queue> {
    Ok(Arc::new(KafkaScheduler::builder(run.config.clone()).queue(&run.queue).partitions(PARTITIONS).connect().await?))
}

fn create_timer(index: u64) -> Timer {
    Timer::after(format_key(index), Duration::from_millis(1_800_000 + index * 7919 % 1_800_000)).payload(PAYLOAD)
}

async fn load_batches(run: &Run, queue: &Queue, timer: impl Fn(u64) -> Timer) -> Result<Duration> {
    let start = Instant::now();
    for batch in run.batches() {
        queue.schedule_many(batch.map(&timer).collect()).await?;
    }
    Ok(start.elapsed())
}

/// From the common deadline until the worker has had every timer recorded as done.
async fn time_drain(run: &Run, queue: &Queue) -> Result<Duration> {
    let deadline = SystemTime::now() + Duration::from_secs(2) + Duration::from_micros(4 * run.timer_count);
    load_batches(run, queue, |index| Timer::at(format_key(index), deadline).payload(PAYLOAD)).await?;
    let (remaining_count, all_handled) = (AtomicU64::new(run.timer_count), Arc::new(Notify::new()));
    let stop = all_handled.clone().notified_owned();
    let handler = move |_| {
        if remaining_count.fetch_sub(1, Ordering::Relaxed) == 1 {
            all_handled.notify_one();
        }
        async { Ok(()) }
    };
    let summary = Worker::new(queue.clone()).shutdown_on(stop).run(handler).await?;
    let elapsed = deadline.elapsed()?;
    ensure!(
        summary.done == run.timer_count && queue.stats().await? == Default::default(),
        "timers are left: {summary:?}"
    );
    Ok(elapsed)
}

fn read_resident_bytes() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status").context("measuring memory needs Linux")?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next());
    Ok(1024 * kibibytes.context("no VmRSS")?.parse::<u64>()?)
}
