//! Reports what a worker did on one queue: its summary, logs, metrics and the dead-timer hook.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::claimed::FinishedTimer;
use crate::backend::QueueHandle;
use crate::metrics::{Counter, Histogram, is_recorded, register_counter, register_gauge, register_histogram};
use crate::{ErrorKind, Key, Outcome, Settlement};

pub(super) type DeadHook = Arc<dyn Fn(&Key, &str) + Send + Sync>;

/// What a worker recorded while it ran. A failure or snooze that a cancel or a replacement overrode is not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// Runs that succeeded, including those that returned `again`.
    pub done: u64,
    /// Runs that failed and will be retried.
    pub retried: u64,
    /// Runs that returned `snooze`.
    pub snoozed: u64,
    /// Timers that went dead.
    pub dead: u64,
    /// Timers finished without a run, for being too late.
    pub discarded: u64,
    /// Outcomes that could not be recorded; those timers run again.
    pub lost_leases: u64,
}

/// A field of [`Summary`], and the name of its metric.
type SummaryField = (&'static str, fn(&mut Summary) -> &mut u64);

const SUMMARY_FIELDS: [SummaryField; 6] = [
    ("expiry_done_total", |summary| &mut summary.done),
    ("expiry_retried_total", |summary| &mut summary.retried),
    ("expiry_snoozed_total", |summary| &mut summary.snoozed),
    ("expiry_dead_total", |summary| &mut summary.dead),
    ("expiry_discarded_total", |summary| &mut summary.discarded),
    ("expiry_lost_leases_total", |summary| &mut summary.lost_leases),
];

pub(super) struct Reporter {
    queue: String,
    on_dead: Option<DeadHook>,
    /// Shared by all of the worker's queues.
    total: Arc<Mutex<Summary>>,
    counters: [Counter; SUMMARY_FIELDS.len()],
    failed_claims: Counter,
    lateness: Histogram,
}

impl Reporter {
    pub fn new(queue: &str, on_dead: Option<DeadHook>, total: Arc<Mutex<Summary>>) -> Self {
        let counters = SUMMARY_FIELDS.map(|(name, _)| register_counter(name, queue));
        let lateness = register_histogram("expiry_lateness_seconds", queue);
        let failed_claims = register_counter("expiry_failed_claims_total", queue);
        Self { queue: queue.to_owned(), on_dead, total, counters, failed_claims, lateness }
    }

    pub fn queue(&self) -> &str {
        &self.queue
    }

    /// A retry's lateness is mostly its own backoff, so only first attempts are measured.
    #[inline]
    pub fn record_start(&self, attempt: u32, lateness: Duration) {
        if attempt == 1 {
            self.lateness.record(lateness);
        }
    }

    pub fn count_failed_claim(&self) {
        self.failed_claims.increment(1);
    }

    /// Counts timers that their handler's own transaction finished.
    pub fn count_completed(&self, timers: u64) {
        self.add_counts(Summary { done: timers, ..Summary::default() });
    }

    #[inline]
    pub fn record_applied(&self, finished: &FinishedTimer, summary: &mut Summary) {
        let (queue, Settlement { key, outcome, .. }) = (self.queue(), &finished.settlement);
        match outcome {
            Outcome::Done if finished.is_discarded => summary.discarded += 1,
            Outcome::Done | Outcome::Again(_) => summary.done += 1,
            Outcome::Snooze(_) => summary.snoozed += 1,
            Outcome::Retry { .. } => summary.retried += 1,
            Outcome::Dead { error } => {
                summary.dead += 1;
                let _entered = finished.run_span.as_deref().map(tracing::Span::enter);
                tracing::error!(queue, ?key, ?error, "a timer is dead");
                if let Some(hook) = &self.on_dead
                    && catch_unwind(AssertUnwindSafe(|| hook(key, error))).is_err()
                {
                    tracing::error!(queue, ?key, "the on_dead hook panicked");
                }
            }
            Outcome::Release { .. } | Outcome::Extend(_) => {}
        }
    }

    pub fn record_lost(&self, finished: &FinishedTimer, cause: &dyn Display, summary: &mut Summary) {
        summary.lost_leases += 1;
        tracing::warn!(queue = self.queue(), key = ?finished.settlement.key, %cause, "a timer's outcome was not recorded");
    }

    pub fn add_counts(&self, mut summary: Summary) {
        let mut total = self.total.lock();
        for ((_, field), counter) in SUMMARY_FIELDS.iter().zip(&self.counters) {
            let count = *field(&mut summary);
            *field(&mut total) += count;
            counter.increment(count);
        }
    }
}

/// Keeps the gauges of a queue's backlog up to date.
pub(super) async fn publish_backlog(handle: QueueHandle) {
    let queue = &*handle.options().queue;
    const PUBLISH_INTERVAL: Duration = Duration::from_secs(15);
    let names = ["expiry_oldest_due_seconds", "expiry_pending_timers", "expiry_dead_timers"];
    let gauges = names.map(|name| register_gauge(name, queue));
    if !gauges.iter().any(is_recorded) {
        return;
    }
    loop {
        let started_at = tokio::time::Instant::now();
        match handle.count_backlog().await {
            Ok(stats) => {
                let values =
                    [stats.oldest_due.unwrap_or_default().as_secs_f64(), stats.pending as f64, stats.dead as f64];
                gauges.iter().zip(values).for_each(|(gauge, value)| gauge.set(value));
            }
            Err(error) if error.kind() == ErrorKind::Unsupported => return,
            Err(error) => tracing::debug!(queue, %error, "cannot read the backlog"),
        }
        // Counting a large queue is slow, so it takes at most 2% of the time.
        tokio::time::sleep(PUBLISH_INTERVAL.max(started_at.elapsed() * 50)).await;
    }
}
