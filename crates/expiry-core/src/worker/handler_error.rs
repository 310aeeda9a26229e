//! What a handler returns.

use std::fmt;

use crate::Deadline;
use crate::error::format_error_chain;

/// What a handler returns. `Ok(())` finishes the timer.
pub type HandlerResult = Result<(), HandlerError>;

/// Why a timer is not finished. Any error or string converts into one that is retried, so `?` works in a handler.
///
/// A replacement or a cancel of the timer during the run overrides all of these.
#[derive(Clone, Debug)]
pub struct HandlerError(pub(super) HandlerOutcome);

/// What a [`HandlerError`] requests, for a handler's tests.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HandlerOutcome {
    /// Any converted error, with its text and that of its sources.
    Retry(String),
    /// [`HandlerError::fatal`], with the error's text and that of its sources.
    Fatal(String),
    /// [`HandlerError::snooze`]
    Snooze(Deadline),
    /// [`HandlerError::again`]
    Again(Deadline),
}

type AnyError = Box<dyn std::error::Error + Send + Sync>;

impl HandlerError {
    /// Fails permanently: the timer goes dead now, however many attempts it has left.
    pub fn fatal(error: impl Into<AnyError>) -> Self {
        Self(HandlerOutcome::Fatal(format_error_chain(&*error.into())))
    }

    /// Moves the deadline to a time, or a duration from now, and consumes no attempt.
    ///
    /// If that time had passed when the handler started, the timer waits for the worker's first backoff instead.
    pub fn snooze(until: impl Into<Deadline>) -> Self {
        Self::from_deadline(until.into(), HandlerOutcome::Snooze)
    }

    /// This run succeeded; run again at a time, or a duration from now, with no attempt consumed.
    ///
    /// If the time is not after the current deadline, the timer waits for the worker's first backoff instead.
    pub fn again(at: impl Into<Deadline>) -> Self {
        Self::from_deadline(at.into(), HandlerOutcome::Again)
    }

    /// What it requests.
    pub fn outcome(&self) -> &HandlerOutcome {
        &self.0
    }

    fn from_deadline(deadline: Deadline, create_outcome: fn(Deadline) -> HandlerOutcome) -> Self {
        deadline.check_limits().map_or_else(Self::fatal, |()| Self(create_outcome(deadline)))
    }
}

impl<E: Into<AnyError>> From<E> for HandlerError {
    fn from(error: E) -> Self {
        Self(HandlerOutcome::Retry(format_error_chain(&*error.into())))
    }
}

impl fmt::Display for HandlerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            HandlerOutcome::Retry(error) => f.write_str(error),
            HandlerOutcome::Fatal(error) => write!(f, "failed permanently: {error}"),
            HandlerOutcome::Snooze(_) => f.write_str("snoozed"),
            HandlerOutcome::Again(_) => f.write_str("to run again"),
        }
    }
}
