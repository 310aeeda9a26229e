//! Runs one handler at a time in a long-lived task, since spawning a task per timer would dominate the worker's cost.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use tokio::time::{Instant, timeout};
use tracing::{Instrument, Span};

use super::active_leases::{ActiveLeases, Lease, LeaseHandle};
use super::claimed::{ClaimOrigin, FinishedTimer};
use super::context::WorkerContext;
use super::expired::Expired;
use super::handler::Handler;
use super::handler_error::{HandlerError, HandlerOutcome, HandlerResult};
use crate::error::get_panic_message;
use crate::{Claim, Deadline, Outcome};

/// The shortest delay of a timer whose handler returned a deadline in the past, whatever the `backoff` setting is.
const MIN_PAST_DEADLINE_DELAY: Duration = Duration::from_millis(100);

pub(super) struct HandlerSlot<H> {
    context: Arc<WorkerContext>,
    handler: Arc<H>,
    active_leases: Arc<ActiveLeases>,
    // These are empty between runs, and are fields so that their allocations are reused.
    claims: Vec<Claim>,
    timers: Vec<Expired>,
    results: Vec<HandlerResult>,
    ended_leases: Vec<Lease>,
    finished: Vec<FinishedTimer>,
}

impl<H: Handler> HandlerSlot<H> {
    pub fn new(context: Arc<WorkerContext>, handler: Arc<H>, active_leases: Arc<ActiveLeases>) -> Self {
        let (claims, timers, results, ended_leases, finished) = Default::default();
        Self { context, handler, active_leases, claims, timers, results, ended_leases, finished }
    }

    pub async fn run_handlers(mut self) {
        loop {
            self.context.buffer.has_waiting.notified().await;
            let (mut previous, mut now) = (None, Instant::now());
            while let Some(batch) = self.context.buffer.exchange_batch(previous, &mut self.finished, &mut self.claims) {
                self.prepare_handler_input(&batch.origin, now);
                if !self.timers.is_empty() {
                    tokio::task::coop::consume_budget().await;
                    let span = self.create_span(batch.origin.queue_index);
                    self.call_handler(&span).await;
                    span.in_scope(|| self.collect_outcomes(&batch.origin, now, &span));
                }
                let started_at = std::mem::replace(&mut now, Instant::now());
                previous = Some((batch, now - started_at));
            }
        }
    }

    /// Converts claims into the handler's input, and adds their leases to `active_leases`.
    fn prepare_handler_input(&mut self, origin: &ClaimOrigin, now: Instant) {
        let WorkerContext { settings, reporters, buffer, .. } = &*self.context;
        let (queue_index, reporter) = (origin.queue_index, &reporters[origin.queue_index]);
        let (age, mut discarded) = (now - origin.requested_at, Vec::new());
        if age >= settings.lease {
            tracing::warn!(queue = reporter.queue(), ?age, "a lease ended before its handler could start");
            let release = |claim| FinishedTimer::from_claim(origin, claim, Outcome::RELEASE);
            return buffer.push_finished(self.claims.drain(..).map(release).collect());
        }
        let mut leases = self.active_leases.leases.lock();
        for claim in self.claims.drain(..) {
            let lateness = origin.compute_lateness(&claim, now);
            if settings.is_too_late(lateness) {
                discarded.push(FinishedTimer {
                    is_discarded: true,
                    ..FinishedTimer::from_claim(origin, claim, Outcome::Done)
                });
                continue;
            }
            let Claim { key, payload, deadline, attempt, token, .. } = claim;
            reporter.record_start(attempt, lateness);
            let lease_handle =
                Some(LeaseHandle { slot: self.active_leases.clone(), lease_index: leases.len(), queue_index, token });
            leases.push(Lease {
                queue_index,
                key: key.clone(),
                token,
                deadline,
                attempt,
                renewed_at: origin.requested_at,
                confirmed_at: origin.requested_at,
                is_completed: false,
                is_watched: false,
                interruption: None,
            });
            self.timers.push(Expired { key, payload, deadline: deadline.into(), attempt, lateness, lease_handle });
        }
        drop(leases);
        // Discarded timers have no entry in `ActiveLeases`, so they must not wait for the handler.
        if !discarded.is_empty() {
            buffer.push_finished(discarded);
        }
    }

    fn create_span(&self, queue_index: usize) -> Span {
        let queue = self.context.reporters[queue_index].queue();
        match &self.timers[..] {
            [timer] => tracing::info_span!("expiry.run", queue, key = ?timer.key, attempt = timer.attempt),
            timers => tracing::info_span!("expiry.run", queue, timers = timers.len()),
        }
    }

    /// Leaves one result for each timer in `results`.
    async fn call_handler(&mut self, span: &Span) {
        let timer_count = self.timers.len();
        let call = self.handler.handle_timers(&mut self.timers, &mut self.results).instrument(span.clone());
        if let Err(error) = catch_panic_and_timeout(call, self.context.settings.handler_timeout).await {
            self.timers.clear();
            self.results.clear();
            self.results.resize(timer_count, Err(error));
        }
    }

    /// Converts the leases and `results` into `finished` timers.
    fn collect_outcomes(&mut self, origin: &ClaimOrigin, started_at: Instant, span: &Span) {
        // The lock is not held while logging, which can block.
        std::mem::swap(&mut *self.active_leases.leases.lock(), &mut self.ended_leases);
        if self.ended_leases.iter().any(|lease| lease.is_watched) {
            self.active_leases.notify_watchers();
        }
        let mut completed_count = 0;
        for (lease, result) in self.ended_leases.drain(..).zip(self.results.drain(..)) {
            let outcome = match result {
                _ if lease.is_completed => {
                    completed_count += 1;
                    continue;
                }
                Ok(()) => Outcome::Done,
                Err(error) => {
                    // A worker that is stopping cannot loop.
                    let start_time =
                        (!self.active_leases.is_shutting_down()).then(|| origin.estimate_store_time(started_at));
                    decide_outcome(&self.context, &lease, error, start_time)
                }
            };
            let run_span = matches!(outcome, Outcome::Dead { .. }).then(|| Box::new(span.clone()));
            self.finished.push(FinishedTimer {
                run_span,
                ..FinishedTimer::new(origin.queue_index, lease.into_settlement(outcome))
            });
        }
        if completed_count > 0 {
            self.context.reporters[origin.queue_index].count_completed(completed_count);
        }
    }
}

/// With a `start_time`, by the store's clock, a new deadline that would make the timer run in a busy loop is delayed.
#[cold]
fn decide_outcome(
    context: &WorkerContext,
    lease: &Lease,
    error: HandlerError,
    start_time: Option<SystemTime>,
) -> Outcome {
    let (settings, queue, key) = (&context.settings, context.reporters[lease.queue_index].queue(), &lease.key);
    let delay_if = |is_past: bool, deadline| {
        if !is_past {
            return deadline;
        }
        let delay = settings.backoff.compute_delay(1).max(MIN_PAST_DEADLINE_DELAY);
        tracing::warn!(queue, ?key, ?delay, "a handler returned a deadline that had passed; delaying the timer");
        Deadline::After(delay)
    };
    match error.0 {
        HandlerOutcome::Retry(error) if lease.attempt < settings.max_attempts => {
            let after = settings.backoff.compute_delay(lease.attempt);
            tracing::warn!(queue, ?key, ?error, retry_in = ?after, "a handler failed");
            Outcome::Retry { after, error }
        }
        HandlerOutcome::Retry(error) | HandlerOutcome::Fatal(error) => Outcome::Dead { error },
        HandlerOutcome::Snooze(deadline) => {
            let is_past = start_time.is_some_and(|start_time| match deadline {
                Deadline::At(time) => SystemTime::from(time) <= start_time,
                Deadline::After(delay) => delay.is_zero(),
            });
            Outcome::Snooze(delay_if(is_past, deadline))
        }
        // A series that is catching up returns past times too, but they advance.
        HandlerOutcome::Again(deadline) => {
            let is_past = start_time.is_some() && matches!(deadline, Deadline::At(time) if time <= lease.deadline);
            Outcome::Again(delay_if(is_past, deadline))
        }
    }
}

/// Converts a panic or a timeout into a failure.
async fn catch_panic_and_timeout(call: impl Future<Output = HandlerResult>, limit: Duration) -> HandlerResult {
    // `call` is dropped inside this block, since dropping it can panic too.
    let timed_call = async move {
        let mut call = pin!(call);
        // A handler that finishes without waiting never creates a timer.
        match poll_fn(|cx| Poll::Ready(call.as_mut().poll(cx))).await {
            Poll::Ready(result) => result,
            Poll::Pending => {
                timeout(limit, call).await.map_err(|_| format!("the handler timed out after {limit:?}"))?
            }
        }
    };
    let result = AssertUnwindSafe(timed_call).catch_unwind().await;
    result.unwrap_or_else(|panic| Err(format!("the handler panicked: {}", get_panic_message(&*panic)).into()))
}
