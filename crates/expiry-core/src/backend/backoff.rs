use std::time::Duration;

/// Exponential retry delays with jitter, so that processes which fail together do not retry together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backoff {
    /// The delay after the first failure, which doubles after each further one.
    pub first: Duration,
    /// The maximum delay.
    pub longest: Duration,
}

impl Backoff {
    /// Delays from `first` to `longest`.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest }
    }

    /// Returns the delay after `failure_count` consecutive failures, reduced by up to a quarter at random.
    pub fn compute_delay(&self, failure_count: u32) -> Duration {
        let delay = self.first.saturating_mul(2u32.saturating_pow(failure_count.saturating_sub(1))).min(self.longest);
        delay.mul_f64(1.0 - fastrand::f64() / 4.0)
    }
}
