//! Decides when to claim, from which queues, and how many timers.

use std::time::Duration;

use futures_util::StreamExt;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::claim_buffer::BufferState;
use super::claimed::{ClaimOrigin, may_be_poison};
use super::context::WorkerContext;
use super::poison_isolation::PoisonIsolation;
use super::queue_rotation::QueueRotation;
use super::rate_limiter::RateLimiter;
use super::settings::Until;
use crate::clock::wait_for_next_millisecond;
use crate::{Claim, ClaimRequest, Error, Result, Timer};

const MAX_CLAIM_LIMIT: usize = 2000;
/// How often `run_until_idle` claims while its last handlers run, since timers may become due or be unblocked.
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How often it claims while a backend is loading its timers.
const CATCH_UP_POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(super) struct Claimer<'a> {
    context: &'a WorkerContext,
    rotation: QueueRotation,
    rate_limiter: Option<RateLimiter>,
    poison_isolation: PoisonIsolation<'a>,
    /// The mean payload size in the last claim. Until there is one, payloads are assumed to be large.
    payload_bytes: usize,
}

/// The result of one claim on several queues.
#[derive(Default)]
struct ClaimRound {
    timer_count: usize,
    is_catching_up: bool,
}

impl<'a> Claimer<'a> {
    pub fn new(context: &'a WorkerContext) -> Self {
        let create_limiter = |(timers, period)| RateLimiter::new(timers, period, Instant::now());
        Self {
            context,
            rotation: QueueRotation::new(context.queues.len()),
            rate_limiter: context.settings.rate_limit.map(create_limiter),
            poison_isolation: PoisonIsolation::new(context),
            payload_bytes: Timer::MAX_PAYLOAD_BYTES / 4,
        }
    }

    /// Returns when the worker stops, when it is idle under [`Until::Idle`], or after an error that is not retried.
    pub async fn run_claims(mut self) -> Result<()> {
        let WorkerContext { buffer, until, queues, .. } = self.context;
        // How many queues in a row had nothing due while the worker held no timer.
        let mut empty_queue_count = 0;
        while let Some((indexes, limit)) = buffer.run_until_stopped(self.plan_claim()).await.transpose()? {
            let was_idle = *until == Until::Idle && buffer.check_condition(BufferState::is_empty);
            if was_idle {
                wait_for_next_millisecond().await;
            }
            // A shutdown does not interrupt a claim, because its timers would stay leased.
            let round = self.claim_from_queues(&indexes, limit).await?;
            let is_empty = round.timer_count == 0;
            empty_queue_count =
                if was_idle && is_empty && !round.is_catching_up { empty_queue_count + indexes.len() } else { 0 };
            match until {
                Until::Idle if empty_queue_count >= queues.len() => break,
                Until::Idle if is_empty && round.is_catching_up => {
                    buffer.run_until_stopped(sleep(CATCH_UP_POLL_INTERVAL)).await;
                }
                Until::Idle if is_empty => {
                    buffer
                        .run_until_stopped(timeout(IDLE_POLL_INTERVAL, buffer.wait_until(BufferState::is_empty)))
                        .await;
                }
                Until::Idle | Until::Shutdown => {}
            }
        }
        Ok(())
    }

    /// Waits until the handlers need timers and a queue may have some. Returns the queues' indexes and the total limit.
    async fn plan_claim(&mut self) -> Result<(Vec<usize>, usize)> {
        let WorkerContext { buffer, settings, .. } = self.context;
        loop {
            buffer.wait_until(BufferState::needs_timers).await;
            if let Some(limiter) = self.rate_limiter.as_ref().filter(|limiter| limiter.next_start > Instant::now()) {
                sleep_until(limiter.next_start).await;
            }
            let mut indexes = self.wait_for_due_queues().await?;
            let max_limit =
                if self.poison_isolation.is_active() { 1 } else { MAX_CLAIM_LIMIT.max(settings.batch_size) };
            let permit_count =
                self.rate_limiter.as_mut().map_or(max_limit, |limiter| limiter.count_permits(Instant::now()));
            let limit = buffer.compute_claim_limit(self.payload_bytes).min(permit_count).min(max_limit);
            indexes.truncate(limit);
            if !indexes.is_empty() {
                return Ok((indexes, limit));
            }
        }
    }

    /// Returns the indexes of the queues that may have due timers, least recently served first. There may be none.
    async fn wait_for_due_queues(&mut self) -> Result<Vec<usize>> {
        let WorkerContext { queues, until, .. } = self.context;
        let (indexes, retry_at) = self.rotation.list_available_queues(Instant::now());
        if *until == Until::Idle {
            return Ok(indexes);
        }
        let wait = async {
            match indexes.is_empty() {
                true => std::future::pending().await,
                false => queues[0].wait_for_queues(indexes.iter().map(|&index| &queues[index])).await,
            }
        };
        let mut results = match retry_at {
            Some(retry_at) => timeout_at(retry_at, wait).await.unwrap_or(Ok(Vec::new()))?,
            None => wait.await?,
        };
        results.sort_by_key(|&(position, _)| position);
        let mut due_indexes = Vec::with_capacity(results.len());
        for (position, result) in results {
            match result {
                Ok(()) => due_indexes.push(indexes[position]),
                Err(error) => self.handle_failure(indexes[position], error)?,
            }
        }
        Ok(due_indexes)
    }

    /// Divides `limit` evenly between the queues, and moves their timers into the buffer.
    async fn claim_from_queues(&mut self, indexes: &[usize], limit: usize) -> Result<ClaimRound> {
        let WorkerContext { queues, reporters, buffer, settings, .. } = self.context;
        let create_request = |(position, &index): (usize, &usize)| {
            (&queues[index], ClaimRequest { limit: (limit - position).div_ceil(indexes.len()), lease: settings.lease })
        };
        let requests: Vec<_> = indexes.iter().enumerate().map(create_request).collect();
        let requested_at = Instant::now();
        let mut results = queues[0].claim_from_queues(&requests)?;

        let (mut round, mut poison_timers, mut payload_bytes, mut errors) =
            (ClaimRound::default(), Vec::new(), 0, Vec::new());
        while let Some((position, result)) = results.next().await {
            let (queue_index, received_at) = (indexes[position], Instant::now());
            let Ok(claims) = result.map_err(|error| errors.push((queue_index, error))) else { continue };
            self.rotation.record_claim(queue_index, reporters[queue_index].queue());
            let origin = ClaimOrigin { queue_index, requested_at, received_at, store_time: claims.store_time };
            let mut timers = claims.timers;
            round.timer_count += timers.len();
            round.is_catching_up |= claims.is_catching_up;
            payload_bytes += timers.iter().map(|claim| claim.payload.len()).sum::<usize>();
            poison_timers.extend(timers.extract_if(.., |claim| may_be_poison(claim)).map(|claim| (origin, claim)));
            if let Some(limiter) = &mut self.rate_limiter {
                let will_run = |claim: &&Claim| !settings.is_too_late(origin.compute_lateness(claim, received_at));
                limiter.consume_permits(timers.iter().filter(will_run).count());
            }
            buffer.push_claims(origin, timers);
        }
        drop(results);
        self.payload_bytes = payload_bytes.checked_div(round.timer_count).unwrap_or(self.payload_bytes);
        if let Some(limiter) = &mut self.rate_limiter {
            limiter.consume_permits(poison_timers.len().min(1));
        }
        self.poison_isolation.isolate_timers(poison_timers).await;
        errors.into_iter().try_for_each(|(queue_index, error)| self.handle_failure(queue_index, error)).map(|()| round)
    }

    /// Puts the queue into backoff, or returns `error` if it ends the worker.
    fn handle_failure(&mut self, queue_index: usize, error: Error) -> Result<()> {
        if self.context.until == Until::Idle || (error.is_permanent() && !error.is_access_denied()) {
            return Err(error);
        }
        let reporter = &self.context.reporters[queue_index];
        reporter.count_failed_claim();
        self.rotation.record_failure(queue_index, reporter.queue(), &error, Instant::now());
        Ok(())
    }
}
