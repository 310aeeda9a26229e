use std::fmt::Display;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::{Error, ErrorReason, Result};

/// The time by which one call must return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallDeadline {
    expires_at: Instant,
    timeout: Duration,
}

impl CallDeadline {
    /// The deadline of a call that starts now.
    pub fn from_timeout(timeout: Duration) -> Self {
        Self { expires_at: Instant::now() + timeout, timeout }
    }

    /// When the call times out.
    pub fn expires_at(&self) -> Instant {
        self.expires_at
    }

    /// The whole call's timeout, for error messages.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// The time until the call times out.
    pub fn remaining_time(&self) -> Duration {
        self.expires_at.saturating_duration_since(Instant::now())
    }

    /// The deadline of the next part of a large call, which gets the whole timeout again.
    #[must_use]
    pub fn renew_for_next_part(self) -> Self {
        Self::from_timeout(self.timeout)
    }

    /// The deadline of a step that others follow, such as waiting for a connection or for one of several shards. It
    /// leaves them a quarter of the remaining time.
    #[must_use]
    pub fn shorten_for_step(self) -> Self {
        Self { expires_at: self.expires_at - self.remaining_time() / 4, ..self }
    }

    /// Runs `step`, which writes nothing. At the deadline it is dropped, and the error is `Unavailable`.
    ///
    /// `awaited` completes the message "timed out waiting for".
    pub async fn limit_read<T>(self, awaited: impl Display, step: impl Future<Output = Result<T>>) -> Result<T> {
        timeout_at(self.expires_at, step).await.unwrap_or_else(|_| Err(self.create_timeout_error(awaited)))
    }

    /// [`limit_read`](Self::limit_read) for a `step` that may write, so that the error is `OutcomeUnknown`.
    pub async fn limit_write<T>(self, awaited: impl Display, step: impl Future<Output = Result<T>>) -> Result<T> {
        let result = timeout_at(self.expires_at, step).await;
        result.unwrap_or_else(|_| Err(self.create_timeout_error(awaited).into_outcome_unknown()))
    }

    /// Runs the `step` before a write is sent, such as waiting for a connection.
    ///
    /// It times out before the call does, so that a write which was never sent is reported as `Unavailable`.
    pub async fn limit_before_send<T>(self, awaited: impl Display, step: impl Future<Output = Result<T>>) -> Result<T> {
        self.shorten_for_step().limit_read(awaited, step).await
    }

    /// Creates an `Unavailable` error with [`ErrorReason::TimedOut`].
    pub fn create_timeout_error(&self, awaited: impl Display) -> Error {
        Error::unavailable(format_args!("timed out waiting for {awaited}; the call's timeout is {:?}", self.timeout))
            .with_reason(ErrorReason::TimedOut)
    }
}
