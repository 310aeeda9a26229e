//! Sends outcomes to the backend until each is acknowledged.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tracing::Instrument;

use super::claimed::FinishedTimer;
use super::context::WorkerContext;
use super::reporter::Summary;
use super::retry_log::RetryLog;
use super::settings::{OUTAGE_BACKOFF, Until};
use crate::{Error, ErrorKind, Settled};

/// How long outcomes accumulate behind a call before the next call is sent anyway; the first may wait for a locked row.
const MAX_SETTLE_BATCH_DELAY: Duration = Duration::from_millis(50);

pub(super) async fn run_settler(context: Arc<WorkerContext>) {
    let mut slow_calls = JoinSet::new();
    loop {
        tokio::select! {
            () = context.buffer.has_finished.notified() => {}
            Some(result) = slow_calls.join_next() => {
                if let Err(Ok(panic)) = Result::map_err(result, tokio::task::JoinError::try_into_panic) {
                    resume_unwind(panic);
                }
                continue;
            }
        }
        let mut call = Box::pin(settle_by_queue(context.clone(), context.buffer.take_finished()));
        if timeout(MAX_SETTLE_BATCH_DELAY, &mut call).await.is_err() {
            slow_calls.spawn(call.in_current_span());
        }
    }
}

async fn settle_by_queue(context: Arc<WorkerContext>, mut timers: Vec<FinishedTimer>) {
    if context.queues.len() > 1 {
        timers.sort_by_key(|timer| timer.queue_index);
    }
    let mut calls = Vec::new();
    while let Some(queue_index) = timers.last().map(|timer| timer.queue_index) {
        let group = match timers.partition_point(|timer| timer.queue_index < queue_index) {
            0 => std::mem::take(&mut timers),
            start => timers.split_off(start),
        };
        calls.push(settle_with_retries(&context, queue_index, group));
    }
    join_all(calls).await;
}

/// Retries past the lease's end, since a token is valid until the timer is claimed again.
async fn settle_with_retries(context: &WorkerContext, queue_index: usize, mut unsettled: Vec<FinishedTimer>) {
    let WorkerContext { buffer, settings, until, .. } = context;
    let (queue, reporter) = (&context.queues[queue_index], &context.reporters[queue_index]);
    let (mut may_have_applied, mut retry_log, started_at) = (false, RetryLog::default(), Instant::now());
    loop {
        // A one-shot job must end even if only its settlements are denied, and before it can claim these timers again.
        let retries_denied_access = *until == Until::Shutdown || started_at.elapsed() < settings.renewal_interval();
        let sent_count = unsettled.len();
        let results = queue.settle_claims(unsettled.iter().map(|timer| timer.settlement.clone()).collect()).await;
        let mut results = results.unwrap_or_else(|error| vec![Err(error); sent_count]).into_iter();

        let (mut summary, mut last_error, mut is_outcome_unknown) = (Summary::default(), None, false);
        unsettled.retain(|timer| {
            match results
                .next()
                .expect("`settle_claims` returns one result for each settlement")
                .inspect_err(Error::resume_backend_panic)
            {
                // The earlier attempt, whose outcome is unknown, most likely made the token stale.
                Ok(Settled::Stale) if may_have_applied => reporter.record_applied(timer, &mut summary),
                Ok(Settled::Applied) => reporter.record_applied(timer, &mut summary),
                Ok(Settled::Superseded | Settled::ExtendedAfterCancel | Settled::ExtendedAfterReplace) => {}
                Ok(Settled::Stale) => reporter.record_lost(timer, &"its token is stale", &mut summary),
                Err(error) if error.is_permanent() && !(error.is_access_denied() && retries_denied_access) => {
                    reporter.record_lost(timer, &error, &mut summary);
                }
                Err(error) => {
                    is_outcome_unknown |= error.kind() == ErrorKind::OutcomeUnknown;
                    last_error = Some(error);
                    return true;
                }
            }
            false
        });
        reporter.add_counts(summary);
        buffer.record_settled(sent_count - unsettled.len());

        let Some(error) = last_error else { return };
        may_have_applied |= is_outcome_unknown;
        retry_log.record_failure(reporter.queue(), "record outcomes", &error);
        sleep(OUTAGE_BACKOFF.compute_delay(retry_log.failure_count())).await;
    }
}
