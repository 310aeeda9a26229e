use std::fmt;
use std::time::Duration;

use bytes::Bytes;

use crate::payload::RedactedPayload;
use crate::time::Millis;
use crate::{Key, State, Stats, TimerInfo, Token};

/// Everything that is stored under a key.
#[derive(Clone, PartialEq, Eq)]
pub struct Record {
    /// The deadline that the handler receives.
    pub deadline: Millis,
    /// When it is next claimable: the deadline, the next retry or, under a lease, the lease's end.
    /// A dead record is never claimable, and holds its deadline here.
    pub next_claim: Millis,
    /// The payload.
    pub payload: Bytes,
    /// Its state and lease.
    pub phase: Phase,
    /// The number of attempts consumed.
    pub attempts: u32,
    /// The number of leases that expired since a handler last returned.
    pub expired_lease_count: u8,
    /// Whether it was ever claimed.
    pub claimed: bool,
    /// Why its last attempt failed.
    pub last_error: Option<String>,
}

/// A record's [`State`], and what the end of its lease will do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// No lease.
    Pending,
    /// Leased.
    Running(Token),
    /// A pending timer that waits for the lease of an earlier run to end.
    Replaced(Token),
    /// No timer any more, only the lease of its last run.
    Cancelled(Token),
    /// Out of attempts.
    Dead,
}

impl Phase {
    /// The token of the lease, if there is one.
    #[inline]
    pub fn token(&self) -> Option<Token> {
        match *self {
            Self::Running(token) | Self::Replaced(token) | Self::Cancelled(token) => Some(token),
            Self::Pending | Self::Dead => None,
        }
    }
}

impl Record {
    /// A timer as it is first scheduled.
    #[inline]
    pub fn new(deadline: Millis, payload: Bytes) -> Self {
        let phase = Phase::Pending;
        Self {
            deadline,
            next_claim: deadline,
            payload,
            phase,
            attempts: 0,
            expired_lease_count: 0,
            claimed: false,
            last_error: None,
        }
    }

    /// Whether it is still as [`Record::new`] made it, so that its deadline and payload are all there is to store.
    #[inline]
    pub fn is_new(&self) -> bool {
        self.phase == Phase::Pending
            && self.next_claim == self.deadline
            && (self.attempts, self.expired_lease_count, self.claimed) == (0, 0, false)
            && self.last_error.is_none()
    }

    /// Its time in the deadline index; `None` if it is dead.
    #[inline]
    pub fn due_time(&self) -> Option<Millis> {
        (self.phase != Phase::Dead).then_some(self.next_claim)
    }

    /// Its state as users see it; `None` if it is cancelled.
    pub fn state(&self, now: Millis) -> Option<State> {
        match self.phase {
            Phase::Running(_) if self.next_claim > now => Some(State::Running),
            Phase::Pending | Phase::Running(_) | Phase::Replaced(_) => Some(State::Pending),
            Phase::Dead => Some(State::Dead),
            Phase::Cancelled(_) => None,
        }
    }

    /// The timer as users see it; `None` if it is cancelled.
    pub fn to_timer_info(&self, key: Key, now: Millis) -> Option<TimerInfo> {
        Some(TimerInfo {
            state: self.state(now)?,
            key,
            payload: self.payload.clone(),
            deadline: self.deadline.into(),
            next_claim: self.due_time().map(|due| due.max(self.deadline).into()),
            attempts: self.attempts,
            claimed: self.claimed,
            last_error: self.last_error.clone(),
            read_at: now.into(),
        })
    }

    /// Adds it to `stats`.
    pub fn add_to_stats(&self, stats: &mut Stats, now: Millis) {
        match self.state(now) {
            Some(State::Pending) => {
                stats.pending += 1;
                if let Some(age) = now.0.checked_sub(self.next_claim.max(self.deadline).0) {
                    stats.due += 1;
                    stats.oldest_due = stats.oldest_due.max(Some(Duration::from_millis(age)));
                }
            }
            Some(State::Running) => stats.running += 1,
            Some(State::Dead) => stats.dead += 1,
            None => {}
        }
    }

    /// Ends any lease. The deadline is a lower bound, so that a clock set back cannot make a retry early.
    pub(super) fn set_pending_until(&mut self, time: Millis) {
        self.phase = Phase::Pending;
        self.next_claim = time.max(self.deadline);
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Record")
            .field("deadline", &self.deadline)
            .field("next_claim", &self.next_claim)
            .field("payload", &RedactedPayload(&self.payload))
            .field("phase", &self.phase)
            .field("attempts", &self.attempts)
            .field("expired_lease_count", &self.expired_lease_count)
            .field("claimed", &self.claimed)
            .field("last_error", &self.last_error)
            .finish()
    }
}
