//! The rate limit. It takes its time from the caller, so it follows a paused clock.

use std::time::Duration;

use tokio::time::Instant;

/// An idle worker accumulates at most this much of `rate_limit`. It lets a high rate be claimed in batches.
const MAX_BURST_WINDOW: Duration = Duration::from_millis(20);

pub(super) struct RateLimiter {
    interval: Duration,
    /// When the next timer may start.
    pub next_start: Instant,
}

impl RateLimiter {
    pub fn new(timers: u32, period: Duration, now: Instant) -> Self {
        Self { interval: (period / timers).max(Duration::from_nanos(1)), next_start: now }
    }

    /// How many timers may start at `now`, which is not before [`RateLimiter::next_start`].
    pub fn count_permits(&mut self, now: Instant) -> usize {
        if now - self.next_start > MAX_BURST_WINDOW {
            self.next_start = if self.interval > MAX_BURST_WINDOW { now } else { now - MAX_BURST_WINDOW };
        }
        1 + (now - self.next_start).div_duration_f64(self.interval) as usize
    }

    pub fn consume_permits(&mut self, timers: usize) {
        self.next_start += self.interval * timers as u32;
    }
}
