//! Many timers on one deadline.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use tokio_util::sync::CancellationToken;

use super::stream::{self, DeliveryLog};
use super::worker_processes::WorkerProcesses;
use super::{Rate, Run, wait_for_progress};
use crate::job::{Metrics, SkipReason, leak_value};
use crate::orders::compute_deadline;
use crate::systems::TimerSystem;

pub async fn measure_drain(run: &'static Run<impl TimerSystem>) -> Result<Metrics> {
    let deadline = load_at_one_deadline(run, Duration::ZERO).await?;
    Ok(measure_delivery(run, deadline).await?.1)
}

pub async fn measure_burst(run: &'static Run<impl TimerSystem>) -> Result<Metrics> {
    let other = leak_value(Run { system: leak_value(run.system.open_second_queue().await?), preloaded: 0, ..*run });
    // The other queue must deliver at its full rate by the deadline.
    let deadline = load_at_one_deadline(run, stream::RAMP_UP_DELAY).await?;
    let (delivery_log, drained) = (leak_value(DeliveryLog::default()), CancellationToken::new());
    let ((finished, mut metrics), ()) = tokio::try_join!(
        async { measure_delivery(run, deadline).await.inspect(|_| drained.cancel()) },
        stream::run_order_stream(other, delivery_log, stream::UNPAID, |_| !drained.is_cancelled()),
    )?;
    for (name, value) in delivery_log.summarize_lateness(|due| (deadline..=finished).contains(&due)) {
        let is_taken = metrics.contains_key(&name);
        metrics.insert(if is_taken { format!("other_queue_{name}") } else { name }, value);
    }
    Ok(metrics)
}

/// Schedules the timers on a deadline that leaves the worker time to start, and returns that deadline.
async fn load_at_one_deadline(run: &'static Run<impl TimerSystem>, extra_margin: Duration) -> Result<SystemTime> {
    let (per_timer_ns, mut margin) = match (run.capabilities.shared, run.capabilities.verdicts) {
        (false, _) => (600, Duration::from_millis(100)),
        (true, true) => (12_000, Duration::from_millis(500)),
        // On Kafka and RocketMQ, the worker first joins a consumer group and reads the backlog.
        (true, false) => (20_000, Duration::from_secs(6) + Duration::from_micros(10 * (run.n + run.preloaded))),
    };
    margin += extra_margin + Duration::from_secs(run.job.options.workers.map_or(0, |_| 1));
    let lead = run.job.options.lead.unwrap_or(Duration::from_nanos(per_timer_ns * run.n) + 2 * margin);
    let deadline = compute_deadline(lead);
    let loading = run.load_timers(0..run.n, move |index| run.orders.build_due_at(index, deadline)).await?.elapsed;
    if loading + margin > lead {
        return Err(SkipReason::NeedsLead(loading.mul_f64(1.4) + 2 * margin).into());
    }
    Ok(deadline)
}

/// Returns when the store had recorded every timer as done, and the metrics.
async fn measure_delivery(run: &'static Run<impl TimerSystem>, deadline: SystemTime) -> Result<(SystemTime, Metrics)> {
    let (recorded, handled) = match run.job.options.workers {
        Some(count) => {
            let workers = WorkerProcesses::spawn_all(run.job, count)?;
            let recorded = wait_until_recorded(run, deadline, || workers.handled()).await?;
            (recorded, workers.stop_all().await?)
        }
        None => {
            let delivery_counts = leak_value(DeliveryCounts::new(run.n));
            let all_recorded = wait_until_recorded(run, deadline, delivery_counts.build_progress_counter());
            (
                run.run_with_worker(|index| delivery_counts.record_delivery(index), all_recorded).await?,
                delivery_counts.total(),
            )
        }
    };
    // A log-based backend counts slowly or not at all, but a worker that has shut down has settled every claim.
    let finished = recorded.unwrap_or_else(SystemTime::now);
    run.check_unfinished_count(0).await?;
    let mut metrics = Metrics::from(Rate { n: run.n, elapsed: finished.duration_since(deadline)? });
    metrics.insert("duplicates".to_owned(), (handled - run.n) as f64);
    Ok((finished, metrics))
}

/// Waits for every handler, and then, where the store can be polled, until it has recorded them all.
async fn wait_until_recorded(
    run: &Run<impl TimerSystem>,
    deadline: SystemTime,
    mut handled: impl FnMut() -> u64,
) -> Result<Option<SystemTime>> {
    const EARLY_CHECK_MARGIN: Duration = Duration::from_millis(20);
    tokio::time::sleep((deadline - EARLY_CHECK_MARGIN).duration_since(SystemTime::now()).unwrap_or_default()).await;
    ensure!(handled() == 0 || SystemTime::now() >= deadline, "handlers ran before the deadline");
    wait_for_progress(run.n, deadline, async || Ok(handled())).await?;
    if !run.capabilities.verdicts {
        return Ok(None);
    }
    // Counting millions of preloaded timers takes long, so the start of the last poll is reported.
    let mut poll_started_at = SystemTime::now();
    let done = async || {
        poll_started_at = SystemTime::now();
        Ok((run.n + run.preloaded).saturating_sub(run.system.count_unfinished().await?))
    };
    wait_for_progress(run.n, deadline, done).await?;
    Ok(Some(if run.preloaded > 0 { poll_started_at } else { SystemTime::now() }))
}

/// How often each timer was handled. Each has its own counter, because a shared one would slow empty handlers.
pub struct DeliveryCounts(Vec<AtomicU8>);

impl DeliveryCounts {
    pub fn new(n: u64) -> Self {
        Self((0..n).map(|_| AtomicU8::new(0)).collect())
    }

    #[inline]
    pub fn record_delivery(&self, index: u64) {
        let count = &self.0[index as usize];
        count.store(count.load(Relaxed).saturating_add(1), Relaxed);
    }

    /// Returns a function that counts the handled timers: exact at the end, and a lower bound until then.
    pub fn build_progress_counter(&self) -> impl FnMut() -> u64 {
        let is_handled = |count: &&AtomicU8| count.load(Relaxed) > 0;
        let (mut prefix, mut total, mut counted) = (0, 0, Instant::now());
        move || {
            prefix += self.0[prefix..].iter().take_while(is_handled).count();
            // Timers may be handled in any order, so the prefix alone might not grow until the end.
            if counted.elapsed() > Duration::from_secs(5) {
                (total, counted) = (self.0.iter().filter(is_handled).count(), Instant::now());
            }
            prefix.max(total) as u64
        }
    }

    fn total(&self) -> u64 {
        self.0.iter().map(|count| u64::from(count.load(Relaxed))).sum()
    }
}
