use std::fmt;
use std::time::{Duration, SystemTime};

use bytes::Bytes;

use super::active_leases::{Interruption, LeaseHandle};
use crate::backend::DEFAULT_QUEUE;
use crate::payload::RedactedPayload;
use crate::{Key, Token};

/// A timer whose deadline has passed: a handler's input.
#[derive(Clone)]
pub struct Expired {
    /// Its name within the queue.
    pub key: Key,
    /// The payload that it was scheduled with.
    pub payload: Bytes,
    /// Its deadline. A snooze moves this; a retry does not.
    pub deadline: SystemTime,
    /// Which attempt this is, from 1.
    pub attempt: u32,
    /// How long after the deadline the handler started, by the store's clock.
    pub lateness: Duration,
    pub(super) lease_handle: Option<LeaseHandle>,
}

impl Expired {
    /// A first attempt, due now and with no payload, for testing a handler. Set its fields as the test needs.
    pub fn new(key: impl Into<Key>) -> Self {
        let (key, payload) = (key.into(), Bytes::new());
        Self { key, payload, deadline: crate::now(), attempt: 1, lateness: Duration::ZERO, lease_handle: None }
    }

    /// The name of its queue; `default` if this came from [`Expired::new`].
    pub fn queue_name(&self) -> &str {
        self.lease_handle.as_ref().map_or(DEFAULT_QUEUE, LeaseHandle::queue_name)
    }

    /// Parses a JSON payload, such as that of [`Timer::json_payload`](crate::Timer::json_payload).
    ///
    /// # Errors
    /// A [fatal](crate::HandlerError::fatal) one, so that with `?` the timer goes dead with the reason. The reason
    /// contains none of the payload's text.
    #[cfg(feature = "json")]
    pub fn parse_json<'a, T: serde::Deserialize<'a>>(&'a self) -> Result<T, super::HandlerError> {
        crate::payload::parse_json(&self.payload).map_err(super::HandlerError::fatal)
    }

    /// Waits until the timer is cancelled or replaced, its lease is lost, or the worker begins to shut down.
    ///
    /// A shutdown is reported at once. The others are detected by lease renewals, which from the first call on are
    /// sent four times a second. After the handler has returned, the result is [`Interruption::LeaseLost`].
    ///
    /// # Cancel safety
    /// It is safe to drop.
    pub async fn wait_for_interruption(&self) -> Interruption {
        match &self.lease_handle {
            Some(handle) => handle.wait_for_interruption(&self.key).await,
            None => std::future::pending().await,
        }
    }

    /// [`wait_for_interruption`](Self::wait_for_interruption) without waiting, for a handler that works in steps.
    pub fn check_interruption(&self) -> Option<Interruption> {
        self.lease_handle.as_ref()?.check_interruption(&self.key)
    }

    /// For backends: the token of the claim. `None` if this came from [`Expired::new`].
    pub fn token(&self) -> Option<Token> {
        self.lease_handle.as_ref().map(|handle| handle.token)
    }

    /// For backends: the handler's own transaction settled the claim as done, so the worker must not settle it.
    pub fn mark_completed(&self) {
        if let Some(handle) = &self.lease_handle {
            handle.mark_completed(&self.key);
        }
    }
}

impl fmt::Debug for Expired {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Expired")
            .field("key", &self.key)
            .field("payload", &RedactedPayload(&self.payload))
            .field("deadline", &self.deadline)
            .field("attempt", &self.attempt)
            .field("lateness", &self.lateness)
            .finish()
    }
}
