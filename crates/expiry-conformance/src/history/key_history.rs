//! The calls on one key, and the facts that can be inferred from them.

use std::fmt;
use std::ops::Range;

use expiry_core::Capabilities;

use super::{Call, Due, Effect, Nanos, Reply};

pub const MILLISECOND: Nanos = 1_000_000;

/// A call that took effect at some time from `start` to `end`, or not at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Op {
    pub call: Call,
    pub reply: Reply,
    pub start: Nanos,
    /// `Nanos::MAX` if the outcome is unknown.
    pub end: Nanos,
    /// The call's duration, if it returned.
    pub duration: Option<Nanos>,
}

impl Op {
    pub fn new(call: Call, start: Nanos, completion: Option<(Nanos, Reply)>) -> Self {
        let (end, reply) =
            completion.filter(|(_, reply)| *reply != Reply::Unknown).unwrap_or((Nanos::MAX, Reply::Unknown));
        Self { call, reply, start, end, duration: completion.map(|(at, _)| at.saturating_sub(start)) }
    }

    /// When the call returned, even with an unknown outcome; its start if it never did.
    pub fn returned_at(&self) -> Nanos {
        self.start + self.duration.unwrap_or(0)
    }

    /// Whether this call certainly took effect before `other`.
    pub fn happens_before(&self, other: &Op) -> bool {
        self.end < other.start
    }

    /// Whether this call may have taken effect after `first` and before `last`.
    pub fn may_occur_between(&self, first: &Op, last: &Op) -> bool {
        self != first && self != last && !self.happens_before(first) && !last.happens_before(self)
    }

    /// Whether this call may have changed the timer.
    pub fn may_have_written(&self) -> bool {
        let is_too_late_to_move = matches!(self.call, Call::Reschedule { .. }) && self.reply == Reply::TooLate;
        !is_too_late_to_move && !matches!(self.reply, Reply::Failed | Reply::Kept | Reply::NotFound | Reply::Stale)
    }

    pub fn is_acknowledged(&self) -> bool {
        !matches!(self.reply, Reply::Failed | Reply::Unknown)
    }

    pub fn version(&self) -> Option<u64> {
        match self.call {
            Call::Schedule { version, .. } | Call::Claim { version, .. } | Call::Run { version, .. } => Some(version),
            _ => None,
        }
    }

    pub fn token(&self) -> Option<u64> {
        match self.call {
            Call::Claim { token, .. } | Call::Settle { token, .. } | Call::Run { token, .. } => Some(token),
            _ => None,
        }
    }

    pub fn effect(&self) -> Option<Effect> {
        if let Call::Settle { effect, .. } = self.call { Some(effect) } else { None }
    }

    pub fn is_final_settlement(&self) -> bool {
        self.effect().is_some_and(|effect| !matches!(effect, Effect::Extend(_)))
    }

    /// Whether this call is a `Done` settlement that was applied.
    pub fn is_applied_done(&self) -> bool {
        self.effect() == Some(Effect::Done) && self.reply == Reply::Applied
    }

    /// Whether this call removes or replaces any existing timer.
    pub fn is_overwrite(&self) -> bool {
        matches!(self.call, Call::Cancel | Call::Schedule { keep_existing: false, .. })
    }

    /// The range of deadlines that this call may have set; for a claim, the deadline that it returned.
    pub fn deadlines(&self) -> Option<Range<Nanos>> {
        let due = match self.call {
            Call::Schedule { due, .. } | Call::Reschedule { due } => due,
            Call::Settle { effect: Effect::SetDeadline(due), .. } => due,
            Call::Claim { deadline, .. } => Due::At(deadline),
            _ => return None,
        };
        Some(match due {
            Due::At(time) => time..time + 1,
            // The clock and the delay are each rounded up.
            Due::From(time) => time..(time + 2 * MILLISECOND + 1).saturating_add(self.end - self.start),
        })
    }

    pub fn earliest_deadline(&self) -> Nanos {
        self.deadlines().map_or(Nanos::MAX, |deadlines| deadlines.start)
    }
}

pub struct KeyHistory<'a> {
    /// Sorted by start time.
    pub ops: Vec<Op>,
    pub capabilities: Capabilities,
    faults: &'a [Range<Nanos>],
}

impl<'a> KeyHistory<'a> {
    pub fn new(mut ops: Vec<Op>, capabilities: Capabilities, faults: &'a [Range<Nanos>]) -> Self {
        ops.sort_by_key(|op| op.start);
        Self { ops, capabilities, faults }
    }

    pub fn writes(&self) -> impl Iterator<Item = &Op> {
        self.ops.iter().filter(|op| op.may_have_written())
    }

    pub fn schedules(&self) -> impl Iterator<Item = &Op> {
        self.writes().filter(|op| matches!(op.call, Call::Schedule { .. }))
    }

    pub fn claims(&self) -> impl Iterator<Item = &Op> {
        self.ops.iter().filter(|op| matches!(op.call, Call::Claim { .. }))
    }

    pub fn runs(&self) -> impl Iterator<Item = &Op> {
        self.ops.iter().filter(|op| matches!(op.call, Call::Run { .. }))
    }

    /// Returns the schedule that wrote the timer of `op`, a claim or a run.
    pub fn find_schedule(&self, op: &Op) -> Option<&Op> {
        self.schedules().find(|schedule| schedule.version() == op.version() && !op.happens_before(schedule))
    }

    /// Returns the claim that issued the token of `op`, a run or a settlement.
    pub fn find_claim(&self, op: &Op) -> Option<&Op> {
        let is_same_timer = |claim: &Op| op.version().is_none() || op.version() == claim.version();
        self.claims()
            .filter(|claim| claim.token() == op.token() && is_same_timer(claim) && !op.happens_before(claim))
            .last()
    }

    /// The settlements of `claim` that took effect, or may have.
    pub fn list_claim_settlements(&self, claim: &Op) -> impl Iterator<Item = &Op> {
        let token = claim.token();
        self.writes().filter(move |op| op.effect().is_some() && op.token() == token)
    }

    /// The settlements of every claim of the timer version of `op`.
    pub fn list_timer_settlements(&self, op: &Op) -> impl Iterator<Item = &Op> {
        let version = op.version();
        self.claims()
            .filter(move |claim| claim.version() == version)
            .flat_map(|claim| self.list_claim_settlements(claim))
    }

    /// Whether `schedule` may have kept an existing timer without reporting it, as on a log-based backend.
    pub fn may_have_kept_existing(&self, schedule: &Op) -> bool {
        schedule.reply == Reply::Recorded
            && !schedule.is_overwrite()
            && self.schedules().any(|other| other != schedule && !schedule.happens_before(other))
    }

    /// The reschedules that may have moved the timer of `schedule`.
    pub fn list_reschedules(&self, schedule: &Op) -> impl Iterator<Item = &Op> {
        self.writes().filter(|op| matches!(op.call, Call::Reschedule { .. }) && !op.happens_before(schedule))
    }

    /// Whether `reschedule` certainly moved the timer. A log-based backend does not report this, but must have moved it
    /// if no timer was due yet.
    pub fn has_moved(&self, reschedule: &Op) -> bool {
        reschedule.reply == Reply::Moved || self.writes().all(|other_op| reschedule.end < other_op.earliest_deadline())
    }

    /// Whether the key's timer may have been removed between `first` and `last`.
    pub fn may_be_removed_between(&self, first: &Op, last: &Op) -> bool {
        let removes = |op: &Op| op.call == Call::Cancel || op.effect() == Some(Effect::Done);
        self.writes().any(|op| removes(op) && op.may_occur_between(first, last))
    }

    /// The earliest time at which the lease of `claim` may have expired.
    pub fn compute_lease_end(&self, claim: &Op) -> Nanos {
        let end = |op: &Op| match op.call {
            Call::Claim { lease, .. } => Some(op.start + lease),
            Call::Settle { effect: Effect::Extend(lease), .. } if op.reply == Reply::Applied => Some(op.start + lease),
            _ => None,
        };
        // A store rounds its clock down.
        self.list_claim_settlements(claim).chain([claim]).filter_map(end).max().unwrap_or(0).saturating_sub(MILLISECOND)
    }

    /// Whether `write` was acknowledged early enough that `claim` must observe it. A log-based backend guarantees this
    /// only for a write acknowledged before the deadline.
    pub fn must_be_visible_to(&self, write: &Op, claim: &Op) -> bool {
        let is_in_time = if self.capabilities.verdicts {
            write.happens_before(claim)
        } else {
            write.end < claim.earliest_deadline()
        };
        self.capabilities.keyed && write.is_acknowledged() && is_in_time
    }

    /// Returns each duplicate run as `(previous, duplicate)`: the previous run of the same timer did not request
    /// another.
    pub fn duplicates(&self) -> impl Iterator<Item = (&Op, &Op)> {
        self.runs().enumerate().filter_map(|(index, run)| {
            let earlier = self.runs().take(index).filter(|earlier| earlier.version() == run.version());
            Some((earlier.last().filter(|earlier| earlier.reply != Reply::Unfinished)?, run))
        })
    }

    pub fn has_fault_during(&self, interval: Range<Nanos>) -> bool {
        self.faults.iter().any(|fault| fault.start <= interval.end && interval.start <= fault.end)
    }

    /// Formats `at` in milliseconds since the first call.
    pub fn format_time(&self, at: Nanos) -> String {
        format!("{:.3}", (i128::from(at) - i128::from(self.ops[0].start)) as f64 / MILLISECOND as f64)
    }

    /// Formats `op` as one line, with times relative to the first call on the key.
    pub fn format_operation(&self, op: &Op) -> String {
        let time = |at| self.format_time(at);
        let due = format!("due at {} ms", time(op.earliest_deadline()));
        let description = match op.call {
            Call::Schedule { version, keep_existing: false, .. } => format!("schedule v{version} {due}"),
            Call::Schedule { version, .. } => format!("schedule v{version} {due}, keep_existing"),
            Call::Cancel => "cancel".to_owned(),
            Call::Reschedule { .. } => format!("reschedule, {due}"),
            Call::Claim { version, token, lease, .. } => {
                format!("claim v{version} {due}, token {token:x}, for {} ms", lease / MILLISECOND)
            }
            Call::Settle { token, effect: Effect::SetDeadline(_) } => format!("settle {token:x}: SetDeadline, {due}"),
            Call::Settle { token, effect: Effect::Extend(_) } => format!("settle {token:x}: Extend"),
            Call::Settle { token, effect: Effect::Requeue(backoff) } => {
                format!("settle {token:x}: Requeue after {} ms", backoff / MILLISECOND)
            }
            Call::Settle { token, effect } => format!("settle {token:x}: {effect:?}"),
            Call::Run { version, token } => format!("run v{version}, token {token:x}"),
        };
        let end = op.duration.map_or_else(|| "?".to_owned(), |duration| time(op.start + duration));
        format!("[{} to {end} ms] {description} -> {:?}", time(op.start), op.reply)
    }
}

impl fmt::Display for KeyHistory<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "  0 ms is {} ms since 1970", self.ops[0].start / MILLISECOND)?;
        self.ops.iter().try_for_each(|op| writeln!(f, "  {}", self.format_operation(op)))
    }
}
