//! Runs possible poison timers one at a time, so that the next crash counts against only one of them.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::claim_buffer::BufferState;
use super::claimed::{ClaimOrigin, FinishedTimer, is_confirmed_poison};
use super::context::WorkerContext;
use super::settings::Until;
use crate::{Claim, Outcome};

/// How long claims pause so that a possible poison timer can run alone.
const POISON_ISOLATION_TIMEOUT: Duration = Duration::from_millis(100);
/// How long a possible poison timer is deferred while another is running.
const DEFERRAL_DELAY: Duration = Duration::from_millis(250);
/// How long a sequence of possible poison timers may keep other timers from being claimed.
const SEQUENCE_TIMEOUT: Duration = Duration::from_millis(250);
/// The longest wait for the releases before a possible poison timer runs.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) struct PoisonIsolation<'a> {
    context: &'a WorkerContext,
    /// Since when timers have been claimed one by one. A crash expires many leases at once, so they come in sequences.
    sequence_started_at: Option<Instant>,
    /// After a long sequence they are deferred until this time, so that the timers behind them are reached.
    deferred_until: Instant,
}

impl<'a> PoisonIsolation<'a> {
    pub fn new(context: &'a WorkerContext) -> Self {
        Self { context, sequence_started_at: None, deferred_until: Instant::now() }
    }

    /// Whether the next claim should take a single timer.
    pub fn is_active(&self) -> bool {
        self.sequence_started_at.is_some()
    }

    /// Runs one of a claim's possible poison `timers`, and releases the others. Call it after every claim.
    pub async fn isolate_timers(&mut self, mut timers: Vec<(ClaimOrigin, Claim)>) {
        let WorkerContext { buffer, settings, until, .. } = self.context;
        let sequence_started_at = self.sequence_started_at.take();
        if timers.is_empty() {
            return;
        }
        let is_exhausted =
            |(_, claim): &mut (_, Claim)| is_confirmed_poison(claim) && claim.attempt > settings.max_attempts;
        let mark_dead = |(origin, claim): (_, Claim)| {
            let count = claim.expired_lease_count;
            let error = format!("its lease expired {count} times; its handler may be crashing or freezing the process");
            FinishedTimer::from_claim(&origin, claim, Outcome::Dead { error })
        };
        buffer.push_finished(timers.extract_if(.., is_exhausted).map(mark_dead).collect());

        let now = Instant::now();
        if *until == Until::Shutdown
            && sequence_started_at.is_some_and(|started_at| now - started_at > SEQUENCE_TIMEOUT)
        {
            self.deferred_until = now + POISON_ISOLATION_TIMEOUT;
        }
        let can_run_one = now >= self.deferred_until
            && buffer.check_condition(BufferState::has_no_poison_timer)
            && !timers.is_empty();
        self.sequence_started_at = can_run_one.then(|| sequence_started_at.unwrap_or(now));
        let after = if can_run_one { Duration::ZERO } else { DEFERRAL_DELAY };
        let release = |(origin, claim)| FinishedTimer::from_claim(&origin, claim, Outcome::Release { after });
        buffer.push_finished(timers.drain(usize::from(can_run_one)..).map(release).collect());
        let Some((origin, claim)) = timers.pop() else { return };

        let wait_until = |limit, condition| buffer.run_until_stopped(timeout(limit, buffer.wait_until(condition)));
        if sequence_started_at.is_none() {
            wait_until(POISON_ISOLATION_TIMEOUT, BufferState::is_empty).await;
        }
        // The releases should be stored before a crash, but one locked row must not stop the worker.
        wait_until(settings.renewal_interval().min(RELEASE_TIMEOUT), BufferState::is_settled).await;
        buffer.push_claims(origin, vec![claim]);
        // A one-shot job must not defer any, because it would then find the queue idle.
        let limit = if *until == Until::Idle { Duration::MAX } else { POISON_ISOLATION_TIMEOUT };
        wait_until(limit, BufferState::has_no_poison_timer).await;
    }
}
