//! The requests and results that pass between a worker and its backend.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, SystemTime};

use bytes::Bytes;

use crate::payload::RedactedPayload;
use crate::time::Millis;
use crate::{Deadline, Error, Key, Result};

/// Fences one claim of one timer. Timers claimed together may share a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub u64);

impl Token {
    /// A new token. Being random, it depends on no counter that a delete or a failover could reset.
    pub fn random() -> Self {
        Self(RandomState::new().hash_one(()))
    }
}

/// The parameters of a claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClaimRequest {
    /// The maximum number of timers to claim, at least 1. A backend may stop at a limit of its own.
    pub limit: usize,
    /// How long they stay leased unless extended: 1 ms to [`ClaimRequest::MAX_LEASE`].
    pub lease: Duration,
}

impl ClaimRequest {
    /// The maximum `lease`.
    pub const MAX_LEASE: Duration = Duration::from_hours(24);

    /// Checks the limit and the lease.
    pub fn check_limits(&self) -> Result<()> {
        if self.limit == 0 {
            return Err(Error::invalid_input("a claim's limit must be at least 1, got 0"));
        }
        check_lease(self.lease)
    }
}

fn check_lease(lease: Duration) -> Result<()> {
    if (Duration::from_millis(1)..=ClaimRequest::MAX_LEASE).contains(&lease) {
        return Ok(());
    }
    Err(Error::invalid_input(format_args!("the lease is {lease:?}; it must be from 1 ms to 24 hours")))
}

/// The result of a claim.
#[derive(Clone, Debug)]
pub struct Claims {
    /// The leased timers, oldest first within a shard.
    pub timers: Vec<Claim>,
    /// The reading of the clock by which they were due.
    pub store_time: SystemTime,
    /// Whether the backend has yet to load some timers, as when it joins a group. An empty result then does not mean
    /// that the queue is idle.
    pub is_catching_up: bool,
}

/// A timer leased to a worker.
#[derive(Clone, PartialEq, Eq)]
pub struct Claim {
    /// Its name within the queue.
    pub key: Key,
    /// Its payload.
    pub payload: Bytes,
    /// Its deadline.
    pub deadline: Millis,
    /// Which attempt this is, from 1.
    pub attempt: u32,
    /// How many of its leases have expired since a handler last returned.
    pub expired_lease_count: u8,
    /// Identifies this claim when it is settled.
    pub token: Token,
}

impl fmt::Debug for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Claim")
            .field("key", &self.key)
            .field("payload", &RedactedPayload(&self.payload))
            .field("deadline", &self.deadline)
            .field("attempt", &self.attempt)
            .field("expired_lease_count", &self.expired_lease_count)
            .field("token", &self.token)
            .finish()
    }
}

/// How a claim ends. All but `Extend` end the claim.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It is finished, and is deleted.
    Done,
    /// The attempt failed; try again later. The deadline stays.
    Retry {
        /// The backoff.
        after: Duration,
        /// The cause, kept as the timer's last error.
        error: String,
    },
    /// Move the deadline, and do not count the attempt.
    Snooze(Deadline),
    /// The run succeeded; schedule the timer again with no attempt consumed.
    Again(Deadline),
    /// Stop retrying it, and keep it for an operator.
    Dead {
        /// The cause, kept as the timer's last error.
        error: String,
    },
    /// It was not handled; do not count the attempt. The deadline stays.
    Release {
        /// How long it stays unclaimable. With zero it keeps its position in the deadline order.
        after: Duration,
    },
    /// Make the lease end this long from now.
    Extend(Duration),
}

/// An [`Outcome`] for one claim.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settlement {
    /// [`Claim::key`].
    pub key: Key,
    /// [`Claim::token`].
    pub token: Token,
    /// How the claim ends.
    pub outcome: Outcome,
}

impl Outcome {
    /// Releases a claim with no delay.
    pub const RELEASE: Self = Self::Release { after: Duration::ZERO };
}

impl Settlement {
    /// Checks the limits, and truncates an error's text to what every backend can store.
    #[inline]
    pub(crate) fn check_and_truncate(&mut self) -> Result<()> {
        match &mut self.outcome {
            Outcome::Done | Outcome::Release { .. } => {}
            Outcome::Retry { error, .. } | Outcome::Dead { error } => *error = truncate_error(std::mem::take(error)),
            Outcome::Snooze(deadline) | Outcome::Again(deadline) => deadline.check_limits()?,
            Outcome::Extend(lease) => check_lease(*lease)?,
        }
        Key::check_limits(&self.key)
    }
}

/// Returns at most 1 KiB of `error`, without NUL.
pub(crate) fn truncate_error(mut error: String) -> String {
    error.truncate(error.floor_char_boundary(1024));
    error.replace('\0', " ")
}

/// The result of one [`Settlement`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Settled {
    /// The outcome took effect.
    Applied,
    /// The claim ended, but the timer was replaced or cancelled while it ran, which overrides the outcome.
    /// `Done` and `Extend` never have this result.
    Superseded,
    /// `Extend` took effect, but the timer has been replaced since the claim.
    ExtendedAfterReplace,
    /// `Extend` took effect, but the timer has been cancelled since the claim.
    ExtendedAfterCancel,
    /// The claim was already settled, or the timer was claimed again. Nothing changed.
    Stale,
}
