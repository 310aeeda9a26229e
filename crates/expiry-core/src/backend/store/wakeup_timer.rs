//! When a worker should next try a claim.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::Deadline;
use crate::clock::sleep_at_most;

/// Wakes a queue's workers. It is only a hint: the next poll finds whatever it misses.
#[derive(Clone, Debug)]
pub struct WakeupTimer(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    poll_interval: Duration,
    state: Mutex<WakeupState>,
    changed: Notify,
}

#[derive(Debug)]
struct WakeupState {
    wake_at: Instant,
    /// The store's clock read at least this much at that instant, so a time converted through it is never early.
    store_clock: (Instant, SystemTime),
}

impl WakeupTimer {
    /// A timer that has already expired.
    pub(super) fn new(poll_interval: Duration) -> Self {
        let state = WakeupState { wake_at: Instant::now(), store_clock: (Instant::now(), crate::now()) };
        Self(Arc::new(Shared { poll_interval, state: Mutex::new(state), changed: Notify::new() }))
    }

    /// Requests a claim now.
    pub fn wake_now(&self) {
        self.schedule_wakeup(Deadline::After(Duration::ZERO));
    }

    /// Requests a claim no later than `due`, by the store's clock.
    pub fn schedule_wakeup(&self, due: Deadline) {
        let mut state = self.0.state.lock();
        let now = Instant::now();
        let delay = match due {
            Deadline::At(time) => time.duration_since(state.estimate_store_time(now)),
            Deadline::After(delay) => delay,
        };
        let wake_at = now + delay.min(self.0.poll_interval);
        if wake_at < state.wake_at {
            state.wake_at = wake_at;
            drop(state);
            self.0.changed.notify_waiters();
        }
    }

    /// Called before a claim, so that no wake-up during the claim is lost.
    pub(super) fn reset_to_next_poll(&self) {
        self.0.state.lock().wake_at = Instant::now() + self.0.poll_interval;
    }

    /// Records a reading of the store's clock that was taken between `sent_at` and now.
    pub(super) fn record_store_time(&self, sent_at: Instant, reading: SystemTime) {
        let mut state = self.0.state.lock();
        let now = Instant::now();
        // The fastest response so far gives the tightest bound; keep that until a reading contradicts it.
        let is_consistent = (reading..=reading + (now - sent_at)).contains(&state.estimate_store_time(now));
        if !is_consistent {
            state.store_clock = (now, reading);
        }
    }

    pub(super) async fn wait_for_wakeup(&self) {
        loop {
            let changed = self.0.changed.notified();
            let delay = self.0.state.lock().wake_at.saturating_duration_since(Instant::now());
            if delay.is_zero() {
                return;
            }
            tokio::select! {
                () = changed => {}
                () = sleep_at_most(delay) => {}
            }
        }
    }
}

impl WakeupState {
    fn estimate_store_time(&self, now: Instant) -> SystemTime {
        let (read_at, reading) = self.store_clock;
        reading + now.saturating_duration_since(read_at)
    }
}
