//! The timers that a worker holds, from their claim until their outcome is acknowledged.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::claimed::{ClaimOrigin, FinishedTimer, may_be_poison};
use super::settings::Settings;
use crate::{Claim, Outcome, Timer};

/// How far ahead of its handlers a worker claims: long enough to hide a round trip, too short to starve other workers.
const PREFETCH_WINDOW: Duration = Duration::from_millis(50);
const MAX_PREFETCH_COUNT: usize = 4000;
/// Claiming pauses while this many outcomes are unacknowledged.
const MAX_UNSETTLED_COUNT: usize = 8000;
const MAX_PAYLOAD_BYTES: usize = 64 << 20;

/// Describes the timers that a slot has taken from the buffer.
#[derive(Clone, Copy)]
pub(super) struct HandlerBatch {
    pub origin: ClaimOrigin,
    payload_bytes: usize,
    has_poison_timer: bool,
}

pub(super) struct ClaimBuffer {
    state: Mutex<BufferState>,
    /// Wakes a handler slot.
    pub has_waiting: Notify,
    /// Wakes the settler.
    pub has_finished: Notify,
    /// Wakes the lease renewal.
    pub has_leases: Notify,
    condition_met: Notify,
    stopped: CancellationToken,
}

#[derive(Default)]
pub(super) struct BufferState {
    settings: Settings,
    waiting: VecDeque<(ClaimOrigin, std::vec::IntoIter<Claim>)>,
    waiting_count: usize,
    busy_slot_count: usize,
    /// A slot has been woken and has not yet run, so waking another would gain nothing.
    is_slot_waking: bool,
    finished: Vec<FinishedTimer>,
    /// Counts `finished`, and the timers that the settler has taken from it.
    unsettled_count: usize,
    /// The payload size of the waiting and running timers.
    payload_bytes: usize,
    /// Whether a waiting or running timer may be a poison timer.
    has_poison_timer: bool,
    /// How many timers to hold beyond those that can start at once.
    prefetch_count: usize,
    /// The handler runs since `prefetch_count` was last computed, and their total duration.
    recent_runs: (u32, Duration),
    is_stopped: bool,
    awaited_condition: Option<fn(&BufferState) -> bool>,
}

impl BufferState {
    /// How many more timers the handlers would reach soon.
    fn capacity(&self) -> usize {
        let startable_count = (self.settings.concurrency - self.busy_slot_count) * self.settings.batch_size;
        (startable_count + self.prefetch_count).saturating_sub(self.waiting_count)
    }

    fn capacity_bytes(&self) -> usize {
        MAX_PAYLOAD_BYTES.max(self.settings.concurrency * Timer::MAX_PAYLOAD_BYTES).saturating_sub(self.payload_bytes)
    }

    pub fn needs_timers(&self) -> bool {
        self.waiting_count <= self.prefetch_count / 2
            && self.capacity() > 0
            && self.unsettled_count < MAX_UNSETTLED_COUNT
            && self.capacity_bytes() > 0
    }

    pub fn holds_no_lease(&self) -> bool {
        self.waiting_count + self.busy_slot_count == 0
    }

    pub fn is_settled(&self) -> bool {
        self.unsettled_count == 0
    }

    pub fn is_empty(&self) -> bool {
        self.holds_no_lease() && self.is_settled()
    }

    pub fn has_no_poison_timer(&self) -> bool {
        !self.has_poison_timer
    }

    /// Moves `claims` from the waiting timers to the finished ones.
    fn release_claims(&mut self, origin: ClaimOrigin, claims: impl Iterator<Item = Claim>) {
        for claim in claims {
            self.waiting_count -= 1;
            self.payload_bytes -= claim.payload.len();
            self.has_poison_timer &= !may_be_poison(&claim);
            self.unsettled_count += 1;
            self.finished.push(FinishedTimer::from_claim(&origin, claim, Outcome::RELEASE));
        }
    }
}

impl ClaimBuffer {
    pub fn new(settings: Settings) -> Self {
        let (has_waiting, has_finished, has_leases, condition_met, stopped) = Default::default();
        let state = Mutex::new(BufferState { settings, ..BufferState::default() });
        Self { state, has_waiting, has_finished, has_leases, condition_met, stopped }
    }

    /// Changes the state, then wakes the tasks that the change concerns.
    #[inline]
    fn update_state<T>(&self, update: impl FnOnce(&mut BufferState) -> T) -> T {
        let mut state = self.state.lock();
        let had_finished = !state.finished.is_empty();
        let result = update(&mut state);
        let wakes_settler = !had_finished && !state.finished.is_empty();
        let wakes_slot =
            state.waiting_count > 0 && state.busy_slot_count < state.settings.concurrency && !state.is_slot_waking;
        state.is_slot_waking |= wakes_slot;
        let is_condition_met = state.awaited_condition.is_some_and(|condition| condition(&state))
            && state.awaited_condition.take().is_some();
        drop(state);
        for (should_notify, notify) in [
            (wakes_settler, &self.has_finished),
            (is_condition_met, &self.condition_met),
            (wakes_slot, &self.has_waiting),
        ] {
            if should_notify {
                notify.notify_one();
            }
        }
        result
    }

    pub fn check_condition(&self, condition: fn(&BufferState) -> bool) -> bool {
        condition(&self.state.lock())
    }

    /// Only one task at a time may wait.
    pub async fn wait_until(&self, condition: fn(&BufferState) -> bool) {
        loop {
            {
                let mut state = self.state.lock();
                if condition(&state) {
                    return;
                }
                state.awaited_condition = Some(condition);
            }
            self.condition_met.notified().await;
        }
    }

    /// Returns how many timers to claim now, if each payload has about `payload_bytes`.
    pub fn compute_claim_limit(&self, payload_bytes: usize) -> usize {
        let mut state = self.state.lock();
        let (run_count, run_time) = std::mem::take(&mut state.recent_runs);
        // Prefetched timers could start together, which would exceed a rate limit.
        if run_count > 0 && state.settings.rate_limit.is_none() {
            let Settings { concurrency, batch_size, .. } = state.settings;
            let reachable_count =
                (concurrency * batch_size) as f64 * PREFETCH_WINDOW.div_duration_f64(run_time / run_count);
            let growth_limit = state.prefetch_count + 2 * run_count as usize * batch_size;
            state.prefetch_count = (reachable_count as usize).min(growth_limit).min(MAX_PREFETCH_COUNT);
        }
        state.capacity().min(state.capacity_bytes().div_ceil(payload_bytes.max(1)))
    }

    /// Adds timers for the slots to take; or releases them, once the worker has stopped.
    pub fn push_claims(&self, origin: ClaimOrigin, claims: Vec<Claim>) {
        if claims.is_empty() {
            return;
        }
        let payload_bytes: usize = claims.iter().map(|claim| claim.payload.len()).sum();
        let has_poison_timer = claims.iter().any(may_be_poison);
        self.update_state(|state| {
            state.waiting_count += claims.len();
            state.payload_bytes += payload_bytes;
            state.has_poison_timer |= has_poison_timer;
            if state.is_stopped {
                state.release_claims(origin, claims.into_iter());
            } else {
                state.waiting.push_back((origin, claims.into_iter()));
            }
        });
        self.has_leases.notify_one();
    }

    /// Accepts a slot's `previous` batch, with its duration and its `finished` timers, and moves the slot's next timers
    /// into `claims`. Doing both takes the lock once for each handler run.
    #[inline]
    pub fn exchange_batch(
        &self,
        previous: Option<(HandlerBatch, Duration)>,
        finished: &mut Vec<FinishedTimer>,
        claims: &mut Vec<Claim>,
    ) -> Option<HandlerBatch> {
        self.update_state(|state| {
            match previous {
                Some((batch, duration)) => {
                    state.busy_slot_count -= 1;
                    state.payload_bytes -= batch.payload_bytes;
                    state.has_poison_timer &= !batch.has_poison_timer;
                    state.recent_runs = (state.recent_runs.0.saturating_add(1), state.recent_runs.1 + duration);
                    state.unsettled_count += finished.len();
                    state.finished.append(finished);
                }
                None => state.is_slot_waking = false,
            }
            let (origin, group) = state.waiting.front_mut()?;
            claims.extend(group.take(state.settings.batch_size));
            let payload_bytes = claims.iter().map(|claim| claim.payload.len()).sum();
            let batch =
                HandlerBatch { origin: *origin, payload_bytes, has_poison_timer: claims.iter().any(may_be_poison) };
            if group.len() == 0 {
                state.waiting.pop_front();
            }
            state.waiting_count -= claims.len();
            state.busy_slot_count += 1;
            Some(batch)
        })
    }

    /// Adds the outcomes of timers that no slot holds.
    pub fn push_finished(&self, mut finished: Vec<FinishedTimer>) {
        self.update_state(|state| {
            state.unsettled_count += finished.len();
            state.finished.append(&mut finished);
        });
    }

    /// Releases the timers that have waited since `limit` or earlier, so that other workers can claim them.
    pub fn release_older_than(&self, limit: Instant) {
        self.update_state(|state| {
            while let Some((origin, claims)) = state.waiting.pop_front_if(|(origin, _)| origin.received_at <= limit) {
                state.release_claims(origin, claims);
                (state.prefetch_count, state.recent_runs) = (0, (0, Duration::ZERO));
            }
        });
    }

    /// Takes the outcomes that wait to be sent. Each is later reported to [`record_settled`](Self::record_settled).
    pub fn take_finished(&self) -> Vec<FinishedTimer> {
        std::mem::take(&mut self.state.lock().finished)
    }

    pub fn record_settled(&self, timer_count: usize) {
        self.update_state(|state| state.unsettled_count -= timer_count);
    }

    /// Releases the waiting timers, and any that are pushed later.
    pub fn stop_handlers(&self) {
        self.state.lock().is_stopped = true;
        self.release_older_than(Instant::now());
        self.stopped.cancel();
    }

    /// Runs `future`, or returns `None` once the worker has stopped.
    pub async fn run_until_stopped<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.stopped.cancelled() => None,
            output = future => Some(output),
        }
    }
}
