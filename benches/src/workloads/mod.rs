//! The workloads, written once for every [`TimerSystem`].

mod calls;
mod drain;
mod stall;
mod stream;
mod worker_processes;

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail, ensure};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::job::{Job, Metrics, Task, build_metrics, leak_value, not_applicable};
use crate::systems::{Handler, SystemCapabilities, TimerSystem};
use crate::{Order, OrderFactory, Workload};

const BATCH_SIZE: u64 = 1_000;
/// The index of the first timer that `--pending` loads, above those of any workload.
const FIRST_PRELOADED: u64 = 500_000_000_000;

/// One run on one queue.
struct Run<S: 'static> {
    job: &'static Job,
    system: &'static S,
    capabilities: SystemCapabilities,
    orders: OrderFactory,
    n: u64,
    preloaded: u64,
}

pub async fn run<S: TimerSystem>(job: &'static Job, system: &'static S) -> Result<Metrics> {
    let capabilities = system.capabilities();
    let n = job.options.n.unwrap_or(match job.task {
        Task::Measure(Workload::Stall) => 10_000_000,
        _ if capabilities.shared => 100_000,
        _ => 1_000_000,
    });
    let (orders, preloaded) = (job.options.orders(), job.options.pending.unwrap_or(0));
    let run = leak_value(Run { job, system, capabilities, orders, n, preloaded });
    let Task::Measure(workload) = job.task else { return worker_processes::run_worker_process(run).await };

    if job.options.workers.is_some() && !(capabilities.shared && matches!(workload, Workload::Drain | Workload::Burst))
    {
        return not_applicable("--workers applies to drain and burst on a shared backend");
    }
    if !capabilities.keyed && matches!(workload, Workload::Cancel | Workload::CancelRandom | Workload::Postpone) {
        return not_applicable("the backend does not support keys");
    }
    run.load_timers(FIRST_PRELOADED..FIRST_PRELOADED + preloaded, move |index| orders.build_far_ahead(index)).await?;
    let mut metrics = match workload {
        Workload::Schedule => calls::measure_schedule(run, run.callers()).await,
        Workload::ScheduleSerial => calls::measure_schedule(run, 1).await,
        Workload::ScheduleBatch => calls::measure_schedule_batch(run).await,
        Workload::Cancel => calls::measure_cancel(run, calls::Sequence::AsScheduled).await,
        Workload::CancelRandom => calls::measure_cancel(run, calls::Sequence::Shuffled).await,
        Workload::Postpone => calls::measure_postpone(run).await,
        Workload::Size => calls::measure_size(run).await,
        Workload::Drain => drain::measure_drain(run).await,
        Workload::Burst => drain::measure_burst(run).await,
        Workload::Lateness => stream::measure_lateness(run).await,
        Workload::Churn => stream::measure_churn(run).await,
        Workload::Stall => stall::measure_stall(run).await,
    }?;
    metrics.extend(system.extra_metrics());
    Ok(metrics)
}

/// How many timers some calls covered, and in what time.
struct Rate {
    n: u64,
    elapsed: Duration,
}

impl From<Rate> for Metrics {
    fn from(Rate { n, elapsed }: Rate) -> Self {
        build_metrics([("n", n as f64), ("per_s", n as f64 / elapsed.as_secs_f64())])
    }
}

/// How [`Run::call_concurrently`] makes its calls.
struct CallPlan {
    callers: usize,
    /// Timers per call.
    step: u64,
    /// No call starts after this time, even if timers remain.
    limit: Duration,
}

impl<S: TimerSystem> Run<S> {
    fn callers(&self) -> usize {
        if self.capabilities.shared { 64 } else { 2 }
    }

    /// Covers a prefix of `indexes` with concurrent calls, each awaited before its caller makes the next.
    async fn call_concurrently<F>(
        &self,
        indexes: Range<u64>,
        CallPlan { callers, step, limit }: CallPlan,
        call: impl Fn(Range<u64>) -> F + Copy + Send + 'static,
    ) -> Result<Rate>
    where
        F: Future<Output = Result<()>> + Send,
    {
        // In process, sharing a counter and reading the clock for every call would cost as much as the call.
        let in_process = !self.capabilities.shared;
        let chunk_size = if in_process { step.max(256) } else { step };
        let (next, end) = (leak_value(AtomicU64::new(indexes.start)), indexes.end);
        let start = Instant::now();
        let mut tasks = JoinSet::new();
        for _ in 0..callers {
            tasks.spawn(async move {
                while start.elapsed() < limit {
                    let first = next.fetch_add(chunk_size, Relaxed);
                    if first >= end {
                        break;
                    }
                    for from in (first..end.min(first + chunk_size)).step_by(step as usize) {
                        call(from..end.min(from + step)).await?;
                    }
                    if in_process {
                        // Such calls never wait, so without a yield the work of other tasks would not be timed.
                        tokio::task::yield_now().await;
                    }
                }
                anyhow::Ok(())
            });
        }
        while let Some(finished) = tasks.join_next().await {
            finished??;
        }
        Ok(Rate { n: next.load(Relaxed).min(end) - indexes.start, elapsed: start.elapsed() })
    }

    /// Schedules through the batch call, from one caller.
    async fn load_within(
        &self,
        limit: Duration,
        indexes: Range<u64>,
        order: impl Fn(u64) -> Order + Copy + Send + 'static,
    ) -> Result<Rate> {
        let system = self.system;
        let calls = CallPlan { callers: 1, step: BATCH_SIZE, limit };
        self.call_concurrently(indexes, calls, move |batch| system.schedule_many(batch.map(order))).await
    }

    async fn load_timers(
        &self,
        indexes: Range<u64>,
        order: impl Fn(u64) -> Order + Copy + Send + 'static,
    ) -> Result<Rate> {
        self.load_within(Duration::MAX, indexes, order).await
    }

    /// Checks that the store holds `expected` timers besides the preloaded ones, if it can count them.
    async fn check_unfinished_count(&self, expected: u64) -> Result<()> {
        if self.capabilities.keyed {
            let (found, expected) = (self.system.count_unfinished().await?, expected + self.preloaded);
            ensure!(found == expected, "the store holds {found} timers, but should hold {expected}");
        }
        Ok(())
    }

    /// Runs `body` beside a worker, then shuts the worker down and waits for it.
    async fn run_with_worker<T>(
        &self,
        on_start: impl Fn(u64) + Sync + 'static,
        body: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let stop = CancellationToken::new();
        // A long run reaches the deadlines of preloaded timers, which are excluded from every metric.
        let on_start = leak_value(move |index| {
            if index < FIRST_PRELOADED {
                on_start(index);
            }
        });
        let handler = Handler { on_start, wait: self.job.options.handler };
        let mut worker = tokio::spawn(self.system.run_worker(handler, stop.clone()));
        let result = tokio::select! {
            result = body => result?,
            ended = &mut worker => bail!("the worker exited unexpectedly: {:?}", ended?),
        };
        stop.cancel();
        worker.await??;
        Ok(result)
    }
}

/// Polls `progress` until it reaches `target`, and fails if it does not increase for a minute after `from`.
async fn wait_for_progress(
    target: u64,
    from: SystemTime,
    mut progress: impl AsyncFnMut() -> Result<u64>,
) -> Result<()> {
    const PROGRESS_TIMEOUT: Duration = Duration::from_mins(1);
    tokio::time::sleep(from.duration_since(SystemTime::now()).unwrap_or_default()).await;
    let (mut reached, mut since) = (0, Instant::now());
    loop {
        match progress().await? {
            now if now >= target => return Ok(()),
            now if now > reached => (reached, since) = (now, Instant::now()),
            _ => ensure!(
                since.elapsed() < PROGRESS_TIMEOUT,
                "no progress at {reached} of {target} timers for {PROGRESS_TIMEOUT:?}"
            ),
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

fn to_millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}
