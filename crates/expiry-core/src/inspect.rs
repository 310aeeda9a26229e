//! The results of `get`, `list` and `stats`.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use bytes::Bytes;

use crate::payload::RedactedPayload;
use crate::{Error, History, Key, Result, Timer};

/// The state of a timer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum State {
    /// Waiting for its deadline or for a worker. This includes a timer whose lease has expired.
    Pending,
    /// Leased to a worker.
    Running,
    /// Out of attempts, until it is retried, replaced or cancelled.
    Dead,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pending => "pending",
            Self::Running => "running",
            Self::Dead => "dead",
        })
    }
}

impl FromStr for State {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "pending" => Ok(Self::Pending),
            "running" => Ok(Self::Running),
            "dead" => Ok(Self::Dead),
            _ => Err(Error::invalid_input(format_args!("unknown state {name:?}; expected pending, running or dead"))),
        }
    }
}

/// A stored timer.
///
/// Two values are equal if the stored timers are, whenever they were read.
#[derive(Clone, Eq)]
pub struct TimerInfo {
    /// Its name within the queue.
    pub key: Key,
    /// Its payload.
    pub payload: Bytes,
    /// Its deadline. A snooze moves this; a retry does not.
    pub deadline: SystemTime,
    /// When it can next be claimed: its deadline, its next retry or the end of its lease. `None` if it is dead.
    pub next_claim: Option<SystemTime>,
    /// Its state.
    pub state: State,
    /// The number of attempts consumed, the running one included.
    pub attempts: u32,
    /// Whether it was ever claimed.
    pub claimed: bool,
    /// Why its last attempt failed.
    pub last_error: Option<String>,
    /// The store's clock when the timer was read.
    pub(crate) read_at: SystemTime,
}

impl TimerInfo {
    /// The time until the deadline when the timer was read, by the store's clock; zero if it had passed.
    ///
    /// Use it for a countdown, since this machine's clock may differ from the one that makes the timer due.
    pub fn remaining_time(&self) -> Duration {
        self.deadline.duration_since(self.read_at).unwrap_or_default()
    }

    /// Parses a JSON payload, such as that of [`Timer::json_payload`].
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), with the reason and none of the payload's text.
    #[cfg(feature = "json")]
    pub fn parse_json<'a, T: serde::Deserialize<'a>>(&'a self) -> Result<T> {
        crate::payload::parse_json(&self.payload)
    }
}

impl PartialEq for TimerInfo {
    fn eq(&self, other: &Self) -> bool {
        let Self { key, payload, deadline, next_claim, state, attempts, claimed, last_error, read_at: _ } = self;
        (key, payload, deadline, next_claim) == (&other.key, &other.payload, &other.deadline, &other.next_claim)
            && (state, attempts, claimed, last_error)
                == (&other.state, &other.attempts, &other.claimed, &other.last_error)
    }
}

/// The timer that recreates this one in another queue or store. A running timer arrives pending.
impl From<TimerInfo> for Timer {
    fn from(info: TimerInfo) -> Self {
        let TimerInfo { key, payload, deadline, state, attempts, claimed, last_error, .. } = info;
        Timer::at(key, deadline).payload(payload).history(History {
            attempts,
            claimed,
            dead: state == State::Dead,
            last_error,
        })
    }
}

impl fmt::Debug for TimerInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TimerInfo")
            .field("key", &self.key)
            .field("payload", &RedactedPayload(&self.payload))
            .field("deadline", &self.deadline)
            .field("next_claim", &self.next_claim)
            .field("state", &self.state)
            .field("attempts", &self.attempts)
            .field("claimed", &self.claimed)
            .field("last_error", &self.last_error)
            .finish()
    }
}

/// Which timers to [`list`](crate::ExpiryScheduler::list). The default is the first page of all of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListQuery {
    /// Only timers in this state.
    pub state: Option<State>,
    /// Only keys that begin with these bytes.
    pub prefix: String,
    /// The maximum number of timers on a page: 1 to [`ListQuery::MAX_LIMIT`], 100 by default.
    pub limit: usize,
    /// [`Page::next`] of the previous page.
    pub cursor: Option<String>,
}

impl Default for ListQuery {
    fn default() -> Self {
        Self { state: None, prefix: String::new(), limit: 100, cursor: None }
    }
}

impl ListQuery {
    /// The maximum `limit`.
    pub const MAX_LIMIT: usize = 10_000;

    /// Checks the prefix and the limit.
    pub fn check_limits(&self) -> Result<()> {
        if !self.prefix.is_empty() {
            Key::check_limits(&self.prefix).map_err(|error| error.with_context("invalid prefix"))?;
        }
        if !(1..=Self::MAX_LIMIT).contains(&self.limit) {
            let (limit, max) = (self.limit, Self::MAX_LIMIT);
            return Err(Error::invalid_input(format_args!("the page limit is {limit}; it must be 1 to {max}")));
        }
        Ok(())
    }

    /// Whether a timer passes the filters.
    pub fn is_match(&self, key: &str, state: State) -> bool {
        key.starts_with(&self.prefix) && self.state.is_none_or(|expected| expected == state)
    }
}

/// One page of a listing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page {
    /// In the backend's own order. A page may be short, or empty, before the end.
    pub timers: Vec<TimerInfo>,
    /// The cursor of the next page; `None` at the end.
    pub next: Option<String>,
}

impl Page {
    /// A page of `timers`, with the cursor of the `next` page.
    pub fn new(timers: Vec<TimerInfo>, next: Option<String>) -> Self {
        Self { timers, next }
    }
}

/// A queue's counts. Each timer is one of `pending`, `running` and `dead`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Timers that wait for their deadline or for a worker.
    pub pending: u64,
    /// Those of `pending` that a worker could claim now.
    pub due: u64,
    /// Timers leased to a worker.
    pub running: u64,
    /// Timers out of attempts.
    pub dead: u64,
    /// How long the oldest of `due` has been claimable.
    pub oldest_due: Option<Duration>,
}

/// Adds the counts of another shard.
impl std::ops::AddAssign for Stats {
    fn add_assign(&mut self, other: Self) {
        self.pending += other.pending;
        self.due += other.due;
        self.running += other.running;
        self.dead += other.dead;
        self.oldest_due = self.oldest_due.max(other.oldest_due);
    }
}
