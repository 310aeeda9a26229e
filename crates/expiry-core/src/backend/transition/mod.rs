//! A timer's next state, as pure functions of a record, an operation and the time.
//!
//! This defines the contract for every backend. One that implements an operation in SQL or Lua is tested against these
//! functions.

mod record;

use std::time::{Duration, SystemTime};

use bytes::Bytes;
pub use record::{Phase, Record};

use crate::time::Millis;
use crate::timer::check_timer_limits;
use crate::{
    Cancelled, Claim, Deadline, History, Key, Outcome, Rescheduled, Retried, Scheduled, Settled, Settlement, Timer,
    Token,
};

/// A change to one key's record.
#[derive(Clone, PartialEq, Eq)]
pub enum Op {
    /// The fields of a [`Timer`].
    Schedule {
        /// [`Timer::deadline`].
        deadline: Deadline,
        /// [`Timer::payload`](field@Timer::payload).
        payload: Bytes,
        /// [`Timer::keep_existing`](field@Timer::keep_existing).
        keep_existing: bool,
        /// [`Timer::history`](field@Timer::history).
        history: Option<Box<History>>,
    },
    /// Remove the timer.
    Cancel,
    /// Move a timer that was never claimed.
    Reschedule(Deadline),
    /// Make a dead timer pending.
    Retry,
    /// End or extend a claim.
    Settle(Token, Outcome),
}

/// An [`Op`] on one key.
#[derive(Clone, Debug)]
pub struct Write {
    /// The timer's key.
    pub key: Key,
    /// The change.
    pub op: Op,
}

impl Write {
    /// Checks the key, the payload and the deadline against their limits.
    #[inline]
    pub fn check_limits(&self) -> crate::Result<()> {
        match &self.op {
            Op::Schedule { deadline, payload, .. } => check_timer_limits(&self.key, payload, *deadline),
            Op::Reschedule(deadline) => Key::check_limits(&self.key).and_then(|()| deadline.check_limits()),
            Op::Cancel | Op::Retry | Op::Settle(..) => Key::check_limits(&self.key),
        }
    }

    /// The size of its key, and of its payload or error text.
    pub fn data_bytes(&self) -> usize {
        self.key.len()
            + match &self.op {
                Op::Schedule { payload, .. } => payload.len(),
                Op::Settle(_, Outcome::Retry { error, .. } | Outcome::Dead { error }) => error.len(),
                _ => 0,
            }
    }
}

impl From<Timer> for Write {
    #[inline]
    fn from(Timer { key, deadline, payload, keep_existing, history }: Timer) -> Self {
        // The field is public, so it may not have passed through its setter.
        let history = history.and_then(|history| history.into_storable());
        Self { key, op: Op::Schedule { deadline, payload, keep_existing, history } }
    }
}

impl From<Settlement> for Write {
    #[inline]
    fn from(Settlement { key, token, outcome }: Settlement) -> Self {
        Self { key, op: Op::Settle(token, outcome) }
    }
}

impl Op {
    /// Whether it must find the key's timer, which only a [keyed](crate::Capabilities::keyed) backend can do.
    pub(crate) fn needs_lookup(&self) -> bool {
        !matches!(self, Self::Schedule { keep_existing: false, .. } | Self::Settle(..))
    }

    /// Its result on a backend that does not report what a write did. A settlement has none.
    pub fn to_recorded_result(&self) -> Option<WriteResult> {
        Some(match self {
            Self::Schedule { .. } => WriteResult::Scheduled(Scheduled::Recorded),
            Self::Cancel => WriteResult::Cancelled(Cancelled::Recorded),
            Self::Reschedule(_) => WriteResult::Rescheduled(Rescheduled::Recorded),
            Self::Retry => WriteResult::Retried(Retried::Recorded),
            Self::Settle(..) => return None,
        })
    }
}

impl std::fmt::Debug for Op {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Schedule { deadline, payload, keep_existing, history } => {
                let payload = crate::payload::RedactedPayload(payload);
                write!(f, "Schedule({deadline:?}, {payload:?}, keep_existing: {keep_existing}, {history:?})")
            }
            Self::Cancel => f.write_str("Cancel"),
            Self::Reschedule(deadline) => write!(f, "Reschedule({deadline:?})"),
            Self::Retry => f.write_str("Retry"),
            Self::Settle(token, outcome) => write!(f, "Settle({token:?}, {outcome:?})"),
        }
    }
}

macro_rules! write_results {
    ($($result:ident),*) => {
        /// The result of an [`Op`]; the variant follows from the operation.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum WriteResult {
            $(#[doc = concat!("A [`", stringify!($result), "`].")] $result($result),)*
        }

        $(impl TryFrom<WriteResult> for $result {
            type Error = crate::Error;

            #[inline]
            fn try_from(result: WriteResult) -> crate::Result<Self> {
                match result {
                    WriteResult::$result(value) => Ok(value),
                    other => Err(crate::Error::outcome_unknown(format_args!("the backend returned {other:?}, expected {}", stringify!($result)))),
                }
            }
        })*
    };
}

write_results!(Scheduled, Cancelled, Rescheduled, Retried, Settled);

/// Applies `op` to a key's record, where `None` is no record. `now` is read only if the operation needs it.
#[inline]
pub fn apply_op(slot: &mut Option<Record>, op: Op, now: impl FnOnce() -> SystemTime) -> WriteResult {
    match op {
        Op::Schedule { deadline, payload, keep_existing, history } => {
            if keep_existing && get_live_record(slot).is_some() {
                return WriteResult::Scheduled(Scheduled::Kept);
            }
            WriteResult::Scheduled(schedule_record(slot, Record::new(deadline.resolve_time(now), payload), history))
        }
        Op::Cancel => WriteResult::Cancelled(cancel_record(slot)),
        Op::Reschedule(deadline) => WriteResult::Rescheduled(reschedule_record(slot, deadline.resolve_time(now))),
        Op::Retry => WriteResult::Retried(retry_record(slot, Millis::floor(now()))),
        Op::Settle(token, outcome) => WriteResult::Settled(settle_record(slot, token, outcome, now)),
    }
}

/// Leases the record if it is due, until `lease` after `now`.
///
/// A record can change without yielding a claim: when the lease of a cancelled or replaced run has expired.
#[inline]
pub fn claim_record(slot: &mut Option<Record>, key: &Key, token: Token, lease: Duration, now: Millis) -> Option<Claim> {
    let record = slot.as_mut().filter(|record| record.due_time().is_some_and(|due| due <= now))?;
    match record.phase {
        Phase::Running(_) => record.expired_lease_count = record.expired_lease_count.saturating_add(1),
        Phase::Replaced(_) if record.deadline <= now => {}
        Phase::Replaced(_) | Phase::Cancelled(_) => {
            end_superseded_run(slot);
            return None;
        }
        Phase::Pending | Phase::Dead => {}
    }
    record.phase = Phase::Running(token);
    record.next_claim = now + lease;
    record.attempts = record.attempts.saturating_add(1);
    record.claimed = true;
    let Record { deadline, attempts: attempt, expired_lease_count, .. } = *record;
    Some(Claim { key: key.clone(), payload: record.payload.clone(), deadline, attempt, expired_lease_count, token })
}

/// The record, unless it only holds the lease of a cancelled run.
#[inline]
fn get_live_record(slot: &mut Option<Record>) -> Option<&mut Record> {
    slot.as_mut().filter(|record| !matches!(record.phase, Phase::Cancelled(_)))
}

#[inline]
fn schedule_record(slot: &mut Option<Record>, mut new: Record, history: Option<Box<History>>) -> Scheduled {
    if let Some(old) = slot
        && let Some(token) = old.phase.token()
    {
        new.phase = Phase::Replaced(token);
        new.next_claim = old.next_claim;
    }
    if let Some(history) = history {
        new.attempts = history.attempts;
        new.claimed = history.claimed;
        new.last_error = history.last_error;
        if history.dead {
            new.phase = Phase::Dead;
        }
    }
    let old = get_live_record(slot);
    let result = if old.is_some() { Scheduled::Replaced } else { Scheduled::Created };
    new.claimed |= old.is_some_and(|old| old.claimed);
    *slot = Some(new);
    result
}

#[inline]
fn cancel_record(slot: &mut Option<Record>) -> Cancelled {
    let Some(record) = get_live_record(slot) else { return Cancelled::NotFound };
    let result = if record.claimed { Cancelled::TooLate } else { Cancelled::Prevented };
    match record.phase.token() {
        // The lease stays, so that the key cannot reach a second handler if it is scheduled again.
        Some(token) => record.phase = Phase::Cancelled(token),
        None => *slot = None,
    }
    result
}

fn reschedule_record(slot: &mut Option<Record>, deadline: Millis) -> Rescheduled {
    let Some(record) = get_live_record(slot) else { return Rescheduled::NotFound };
    if record.claimed {
        return Rescheduled::TooLate;
    }
    record.deadline = deadline;
    if record.phase == Phase::Pending {
        record.next_claim = deadline;
    }
    Rescheduled::Moved
}

fn retry_record(slot: &mut Option<Record>, now: Millis) -> Retried {
    let Some(record) = get_live_record(slot) else { return Retried::NotFound };
    if record.phase != Phase::Dead {
        return Retried::NotDead;
    }
    record.phase = Phase::Pending;
    record.next_claim = now.max(record.deadline);
    record.attempts = 0;
    Retried::Revived
}

#[inline]
fn settle_record(
    slot: &mut Option<Record>,
    token: Token,
    outcome: Outcome,
    now: impl FnOnce() -> SystemTime,
) -> Settled {
    let Some(record) = slot.as_mut().filter(|record| record.phase.token() == Some(token)) else {
        return Settled::Stale;
    };
    match outcome {
        Outcome::Extend(lease) => {
            record.next_claim = Millis::floor(now()) + lease;
            match record.phase {
                Phase::Replaced(_) => return Settled::ExtendedAfterReplace,
                Phase::Cancelled(_) => return Settled::ExtendedAfterCancel,
                _ => {}
            }
        }
        _ if record.phase != Phase::Running(token) => {
            end_superseded_run(slot);
            return if outcome == Outcome::Done { Settled::Applied } else { Settled::Superseded };
        }
        Outcome::Done => *slot = None,
        Outcome::Retry { after, error } => {
            record.set_pending_until(Deadline::After(after).resolve_time(now));
            record.expired_lease_count = 0;
            record.last_error = Some(error);
        }
        Outcome::Snooze(deadline) => {
            record.deadline = deadline.resolve_time(now);
            record.set_pending_until(record.deadline);
            record.expired_lease_count = 0;
            record.attempts = record.attempts.saturating_sub(1);
        }
        Outcome::Again(deadline) => {
            let payload = std::mem::take(&mut record.payload);
            *record = Record { claimed: true, ..Record::new(deadline.resolve_time(now), payload) };
        }
        Outcome::Dead { error } => {
            record.phase = Phase::Dead;
            record.next_claim = record.deadline;
            record.expired_lease_count = 0;
            record.last_error = Some(error);
        }
        Outcome::Release { after } => {
            record.set_pending_until(if after.is_zero() {
                record.deadline
            } else {
                Deadline::After(after).resolve_time(now)
            });
            record.attempts = record.attempts.saturating_sub(1);
        }
    }
    Settled::Applied
}

/// Removes the lease of a run whose timer was replaced or cancelled.
fn end_superseded_run(slot: &mut Option<Record>) {
    match get_live_record(slot) {
        Some(replacement) => replacement.set_pending_until(replacement.deadline),
        None => *slot = None,
    }
}
