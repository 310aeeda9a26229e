use std::fmt;
use std::time::{Duration, SystemTime};

use bytes::Bytes;

use crate::payload::RedactedPayload;
use crate::{Deadline, Error, Key, Result};

/// A timer to [`schedule`](crate::ExpiryScheduler::schedule).
///
/// ```
/// # use expiry_core::Timer;
/// # use std::time::Duration;
/// let timeout = Timer::after("order:42", Duration::from_mins(30)).payload("eu-store");
/// ```
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timer {
    /// Its name within the queue.
    pub key: Key,
    /// When it is due.
    pub deadline: Deadline,
    /// Passed to the handler unchanged.
    pub payload: Bytes,
    /// Whether an existing timer with this key is kept.
    pub keep_existing: bool,
    /// Its history in another store; `None` for a new timer.
    pub history: Option<Box<History>>,
}

/// What happened to a timer before it was moved to this store.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct History {
    /// The number of attempts consumed.
    pub attempts: u32,
    /// Whether it was ever claimed. Implied by any attempt, and by being dead.
    pub claimed: bool,
    /// Whether it is out of attempts.
    pub dead: bool,
    /// Why its last attempt failed.
    pub last_error: Option<String>,
}

impl History {
    /// Sets `claimed` where it is implied, and truncates `last_error`. Returns `None` for the history of a new timer.
    pub(crate) fn into_storable(mut self) -> Option<Box<Self>> {
        self.claimed |= self.dead || self.attempts > 0;
        self.last_error = self.last_error.map(crate::claim::truncate_error);
        (self != Self::default()).then(|| Box::new(self))
    }
}

impl Timer {
    /// The largest payload.
    pub const MAX_PAYLOAD_BYTES: usize = 256 * 1024;

    /// A timer with no payload, due at a time or after a delay of any type that converts into a [`Deadline`].
    #[inline]
    pub fn new(key: impl Into<Key>, deadline: impl Into<Deadline>) -> Self {
        Self { key: key.into(), deadline: deadline.into(), payload: Bytes::new(), keep_existing: false, history: None }
    }

    /// A timer due `delay` from now.
    #[inline]
    pub fn after(key: impl Into<Key>, delay: Duration) -> Self {
        Self::new(key, Deadline::after(delay))
    }

    /// A timer due at `time`. A time in the past is due now.
    #[inline]
    pub fn at(key: impl Into<Key>, time: impl Into<SystemTime>) -> Self {
        Self::new(key, Deadline::at(time))
    }

    /// Attaches up to [`Timer::MAX_PAYLOAD_BYTES`] for the handler.
    #[inline]
    #[must_use]
    pub fn payload(mut self, payload: impl Into<Bytes>) -> Self {
        self.payload = payload.into();
        self
    }

    /// Attaches `value` as a JSON payload, for [`Expired::parse_json`](crate::Expired::parse_json).
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `value` does not serialize, like a map with tuple keys.
    #[cfg(feature = "json")]
    pub fn json_payload(self, value: &impl serde::Serialize) -> Result<Self> {
        match serde_json::to_vec(value) {
            Ok(json) => Ok(self.payload(json)),
            Err(error) => {
                let message = format!("cannot serialize the payload of {:?} as JSON: {error}", self.key);
                Err(Error::invalid_input(message).with_source(error))
            }
        }
    }

    /// Leaves a pending, running or dead timer with this key unchanged, instead of replacing it.
    #[inline]
    #[must_use]
    pub fn keep_existing(mut self) -> Self {
        self.keep_existing = true;
        self
    }

    /// Sets the timer's history from another store.
    #[must_use]
    pub fn history(mut self, history: History) -> Self {
        self.history = history.into_storable();
        self
    }

    /// Checks the key, the payload and the deadline against their limits.
    #[inline]
    pub fn check_limits(&self) -> Result<()> {
        check_timer_limits(&self.key, &self.payload, self.deadline)
    }
}

#[inline]
pub(crate) fn check_timer_limits(key: &str, payload: &[u8], deadline: Deadline) -> Result<()> {
    Key::check_limits(key)?;
    let (size, limit) = (payload.len(), Timer::MAX_PAYLOAD_BYTES);
    if size > limit {
        let message = format!("the payload of {key:?} is {size} bytes; the limit is {limit} (256 KiB)");
        return Err(Error::invalid_input(message));
    }
    deadline.check_limits()
}

impl fmt::Debug for Timer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Timer")
            .field("key", &self.key)
            .field("deadline", &self.deadline)
            .field("payload", &RedactedPayload(&self.payload))
            .field("keep_existing", &self.keep_existing)
            .field("history", &self.history)
            .finish()
    }
}
