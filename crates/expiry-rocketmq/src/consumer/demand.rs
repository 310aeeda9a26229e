//! How many due timers the handlers will reach soon. The process pops no more, so a backlog stays on the broker.

use std::time::Duration;

use tokio::time::Instant;

/// How long a claim counts as demand, and how long a prefetched due timer waits for a claim.
pub const CLAIM_WAIT_TIMEOUT: Duration = Duration::from_secs(1);
/// Each claim that is settled within this time raises the prefetch limit by one, for one further window.
const COMPLETION_WINDOW: Duration = Duration::from_millis(250);
const MAX_PREFETCH_COUNT: usize = 2048;

pub struct Demand {
    /// The number of `wait_until_due` calls that are waiting.
    pub waiter_count: usize,
    pub last_request_at: Instant,
    /// The latest claim's `limit`, minus the number of timers that it returned.
    pub shortfall: usize,
    /// The counts of the current and the previous [`COMPLETION_WINDOW`].
    fast_completions: [usize; 2],
    window_start: Instant,
}

impl Demand {
    pub fn new(now: Instant) -> Self {
        Self { waiter_count: 0, last_request_at: now, shortfall: 0, fast_completions: [0; 2], window_start: now }
    }

    pub fn is_active(&self, now: Instant) -> bool {
        self.waiter_count > 0 || now < self.last_request_at + CLAIM_WAIT_TIMEOUT
    }

    pub fn record_completion(&mut self, claimed_at: Instant, now: Instant) {
        self.advance_window(now);
        self.fast_completions[0] += usize::from(now < claimed_at + COMPLETION_WINDOW);
    }

    /// Returns how many timers the handlers recently completed in one [`COMPLETION_WINDOW`].
    pub fn count_fast_completions(&mut self, now: Instant) -> usize {
        self.advance_window(now);
        self.fast_completions[0].max(self.fast_completions[1])
    }

    /// Returns how many due timers to keep in the buffer.
    pub fn compute_prefetch_limit(&mut self, now: Instant) -> usize {
        if !self.is_active(now) {
            return 0;
        }
        self.shortfall.max(self.waiter_count).saturating_add(self.count_fast_completions(now)).min(MAX_PREFETCH_COUNT)
    }

    fn advance_window(&mut self, now: Instant) {
        let age = now.saturating_duration_since(self.window_start);
        if age >= COMPLETION_WINDOW {
            self.fast_completions = [0, if age < 2 * COMPLETION_WINDOW { self.fast_completions[0] } else { 0 }];
            self.window_start = now;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefetch_limit_counts_free_slots_and_fast_completions() {
        let start = Instant::now();
        let mut demand = Demand { shortfall: 3, ..Demand::new(start) };
        demand.record_completion(start, start + COMPLETION_WINDOW);
        assert_eq!(demand.compute_prefetch_limit(start + COMPLETION_WINDOW), 3);
        (0..40).for_each(|_| demand.record_completion(start + COMPLETION_WINDOW, start + COMPLETION_WINDOW));
        assert_eq!(demand.compute_prefetch_limit(start + 2 * COMPLETION_WINDOW), 43);
        assert_eq!(demand.compute_prefetch_limit(start + 3 * COMPLETION_WINDOW), 3);
        assert_eq!(demand.compute_prefetch_limit(start + CLAIM_WAIT_TIMEOUT), 0);
    }
}
