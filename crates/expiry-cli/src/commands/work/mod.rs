//! `work`.

mod confirmation;
mod descriptor_limit;
mod pipe_drain;
mod printer;
mod program;
mod stdout_health;

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use expiry::{Expired, HandlerError, Summary, Worker};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use self::program::Program;
use crate::args::{GlobalOptions, WorkArgs};
use crate::signals::{Signals, StopSignal};
use crate::store::{Access, Queue, open_queue, parse_common_options};
use crate::{CommandStatus, output, stderr};

const DEFAULT_PROGRAM_CONCURRENCY: usize = 64;
const CONNECT_RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// How long `--until-idle` waits for a reader that is not reading: a parent may read only after this process exits.
const ONE_SHOT_READER_TIMEOUT: Duration = Duration::from_secs(5);
/// Signals this close to the first are the same request: `timeout` signals both its child and its process group.
const DUPLICATE_SIGNAL_INTERVAL: Duration = Duration::from_secs(1);
/// How long the store gets to release the timers of the programs that a second signal killed.
const FORCED_STOP_TIMEOUT: Duration = Duration::from_secs(3);

/// In seconds. Without buckets the exporter serves quantiles, which cannot be added up across workers.
const LATENESS_BUCKETS: [f64; 13] = [0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0];

/// Stops the worker after a signal, or after a failure that would affect every timer.
#[derive(Clone, Default)]
struct StopHandle {
    requested: CancellationToken,
    /// Kills running programs without waiting for the grace period.
    forced: CancellationToken,
    failure_cause: Arc<OnceLock<String>>,
}

impl StopHandle {
    fn stop_with_error(&self, cause: String) {
        let _ = self.failure_cause.set(cause);
        self.requested.cancel();
    }
}

/// Releases `timer` with its deadline unchanged and no attempt consumed, for a failure that it did not cause.
async fn release_timer(timer: &Expired, stop: &StopHandle) -> HandlerError {
    // Until the worker has begun to stop, it delays a timer that is snoozed to a past deadline.
    if stop.requested.is_cancelled() {
        timer.wait_for_interruption().await;
    }
    HandlerError::snooze(timer.deadline)
}

pub async fn run_work(global: &GlobalOptions, args: WorkArgs) -> Result<CommandStatus> {
    let program = Program::from_args(&args)?;
    if program.is_none() && !args.yes {
        confirmation::confirm_printing(global)?;
    }
    stderr::start_buffering().context("cannot start the thread that writes standard error")?;
    let (stop, signals) = (StopHandle::default(), Signals::install_handlers()?);
    // If SIGCHLD was inherited as ignored, the kernel would discard the exit statuses of programs.
    #[cfg(unix)]
    let _ = crate::signals::install_handler(rustix::process::Signal::CHILD)?;
    // Before connecting, which registers the queue's counters.
    args.metrics.map(serve_metrics).transpose()?;

    let summary = tokio::select! {
        summary = serve_queue(global, &args, program, &stop) => summary?,
        () = handle_signals(signals, &stop) => bail!("stopped at once; running timers are redelivered when their leases expire"),
    };
    match stop.failure_cause.get() {
        Some(cause) => bail!("{cause}"),
        None => Ok(report_summary(summary, args.until_idle)),
    }
}

async fn serve_queue(
    global: &GlobalOptions,
    args: &WorkArgs,
    program: Option<Program>,
    stop: &StopHandle,
) -> Result<Summary> {
    let connect = connect_with_retries(global, args.until_idle);
    let Some(queue) = stop.requested.run_until_cancelled(connect).await.transpose()? else {
        tracing::info!("worker stopped before it connected");
        return Ok(Summary::default());
    };
    let result = run_worker(&queue, args, program, stop.clone()).await;
    // Also after a failure: closing releases the timers of a claim whose response was lost.
    let close_result = queue.close().await;
    Ok(result.and_then(|summary| close_result.map(|()| summary))?)
}

/// Retries transient errors: without limit, or for the URL's `timeout` if `is_one_shot`.
async fn connect_with_retries(global: &GlobalOptions, is_one_shot: bool) -> expiry::Result<Queue> {
    let deadline = Instant::now() + parse_common_options(global)?.timeout;
    let mut failure_count = 0_u64;
    loop {
        let error = match open_queue(global, Access::Create).await {
            Err(error) if !error.is_permanent() && (!is_one_shot || Instant::now() < deadline) => error,
            result => return result,
        };
        failure_count += 1;
        if failure_count.is_power_of_two() {
            tracing::warn!(%error, failure_count, "cannot open the queue; retrying");
        }
        sleep(CONNECT_RETRY_INTERVAL).await;
    }
}

fn serve_metrics(address: SocketAddr) -> Result<()> {
    let exporter = PrometheusBuilder::new().with_http_listener(address).set_buckets(&LATENESS_BUCKETS)?;
    exporter.install().with_context(|| format!("cannot serve metrics at {address}"))
}

/// Stops the worker at the first signal and kills its programs at a second. Returns if that does not end it in time.
async fn handle_signals(mut signals: Signals, stop: &StopHandle) {
    match signals.next().await {
        StopSignal::CpuLimit => {
            stop.stop_with_error("the process reached its limit on CPU time (RLIMIT_CPU)".to_owned())
        }
        _ => stop.requested.cancel(),
    }
    let discard_signals = async {
        loop {
            signals.next().await;
        }
    };
    let _ = tokio::time::timeout(DUPLICATE_SIGNAL_INTERVAL, discard_signals).await;
    output::print_diagnostic("waiting for running timers to finish; signal again to stop at once");
    // The host sends these two by itself, and repeats them.
    while matches!(signals.next().await, StopSignal::Hangup | StopSignal::CpuLimit) {}
    stop.stop_with_error("stopped at once by a second signal".to_owned());
    stop.forced.cancel();
    sleep(FORCED_STOP_TIMEOUT).await;
}

async fn run_worker(
    queue: &Queue,
    args: &WorkArgs,
    program: Option<Program>,
    stop: StopHandle,
) -> expiry::Result<Summary> {
    let worker = Worker::new(queue.clone()).shutdown_on(stop.requested.clone().cancelled_owned());
    let worker = apply_option(worker, args.lease, Worker::lease);
    let worker = apply_option(worker, args.max_attempts, Worker::max_attempts);
    let worker = apply_option(worker, args.grace, Worker::grace);
    let worker = apply_option(worker, args.discard_if_later_than, Worker::discard_if_later_than);
    let worker =
        apply_option(worker, args.rate_limit, |worker, timers| worker.rate_limit(timers, Duration::from_secs(1)));
    let concurrency = args.concurrency.map(usize::from);

    if let Some(program) = program {
        let concurrency = descriptor_limit::reserve_descriptors(concurrency.unwrap_or(DEFAULT_PROGRAM_CONCURRENCY));
        // `Program` applies `--timeout` itself, so that time spent waiting for the host does not count.
        let worker = worker.concurrency(concurrency).handler_timeout(Duration::MAX);
        let (program, name) = (Arc::new(program), Arc::<str>::from(queue.queue_name()));
        let handler = move |timer| {
            let (program, name, stop) = (program.clone(), name.clone(), stop.clone());
            async move { program.run_for_timer(timer, &name, &stop).await }
        };
        if args.until_idle { worker.run_until_idle(handler).await } else { worker.run(handler).await }
    } else {
        // One writer keeps the lines in order, and a slow reader is no reason to fail a timer.
        let worker =
            apply_option(worker, concurrency, Worker::batch_size).concurrency(1).handler_timeout(Duration::MAX);
        let stall_timeout = if args.until_idle { ONE_SHOT_READER_TIMEOUT } else { Duration::MAX };
        let handler = move |timers| printer::print_timers(timers, stall_timeout, stop.clone());
        if args.until_idle { worker.run_batch_until_idle(handler).await } else { worker.run_batch(handler).await }
    }
}

/// Calls `setter` if `option` is `Some`; otherwise the library's default applies.
fn apply_option<T>(worker: Worker, option: Option<T>, setter: impl FnOnce(Worker, T) -> Worker) -> Worker {
    match option {
        Some(value) => setter(worker, value),
        None => worker,
    }
}

/// Prints `summary` unless every timer succeeded. A failed timer fails the command only if `is_one_shot`.
fn report_summary(summary: Summary, is_one_shot: bool) -> CommandStatus {
    let Summary { done, retried, dead, discarded, lost_leases, .. } = summary;
    if retried + dead + discarded + lost_leases > 0 {
        output::print_diagnostic(format_args!(
            "{done} done, {retried} to be retried, {dead} dead, {discarded} discarded, {lost_leases} lost leases"
        ));
    }
    CommandStatus::from_success(!is_one_shot || retried + dead + lost_leases == 0)
}
