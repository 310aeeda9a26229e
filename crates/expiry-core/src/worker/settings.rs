use std::time::Duration;

use crate::backend::Backoff;
use crate::{ClaimRequest, Error, Result};

/// The delays after a failed claim or settlement. They stay short, since timers are becoming late.
pub(super) const OUTAGE_BACKOFF: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(500));

/// When a worker returns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Until {
    Shutdown,
    Idle,
}

/// Documented on the methods of [`Worker`](super::Worker) that set them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub concurrency: usize,
    pub lease: Duration,
    pub handler_timeout: Duration,
    pub max_attempts: u32,
    pub backoff: Backoff,
    pub grace: Duration,
    pub batch_size: usize,
    pub rate_limit: Option<(u32, Duration)>,
    pub discard_after: Option<Duration>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            concurrency: 64,
            lease: Duration::from_secs(15),
            handler_timeout: Duration::from_mins(5),
            max_attempts: 25,
            backoff: Backoff::new(Duration::from_secs(1), Duration::from_hours(1)),
            // Kubernetes kills a pod 30 s after SIGTERM, and the last outcomes still have to be sent.
            grace: Duration::from_secs(20),
            batch_size: 1000,
            rate_limit: None,
            discard_after: None,
        }
    }
}

impl Settings {
    pub fn check_limits(&self) -> Result<()> {
        const YEAR: Duration = Duration::from_hours(366 * 24);
        let Self { concurrency, batch_size, backoff: Backoff { first, longest }, .. } = *self;
        let problem = match self.rate_limit {
            _ if !(1..=65_536).contains(&concurrency) => format!("concurrency must be 1 to 65,536, got {concurrency}"),
            _ if !(1..=10_000).contains(&batch_size) => format!("batch_size must be 1 to 10,000, got {batch_size}"),
            _ if self.max_attempts == 0 => "max_attempts must be at least 1, got 0".to_owned(),
            _ if self.handler_timeout.is_zero() => "handler_timeout must be above zero".to_owned(),
            _ if first > longest => format!("backoff: first ({first:?}) exceeds longest ({longest:?})"),
            _ if longest > YEAR => format!("backoff: longest ({longest:?}) exceeds a year"),
            Some((timers, period)) if timers == 0 || period.is_zero() || period > YEAR => {
                format!("rate_limit needs at least 1 timer in a period of up to a year, got {timers} in {period:?}")
            }
            _ => return ClaimRequest { limit: 1, lease: self.lease }.check_limits(),
        };
        Err(Error::invalid_input(format_args!("invalid worker setting: {problem}")))
    }

    /// A quarter, so that a lease survives two failed renewals.
    pub fn renewal_interval(&self) -> Duration {
        self.lease / 4
    }

    pub fn is_too_late(&self, lateness: Duration) -> bool {
        self.discard_after.is_some_and(|limit| lateness > limit)
    }
}
