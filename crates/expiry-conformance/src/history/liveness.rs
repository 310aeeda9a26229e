//! The liveness rule: how long a due timer went unclaimed while the store was serving.
//!
//! A timer's *lifetime* is the interval in which it certainly existed. Its calls and the outages each exempt a part of
//! that interval, and every remaining gap is a *delay*. A lease exempts only the time up to its last renewal or its
//! settlement, so the delay after a worker's crash includes one lease, as it does when the claim was never journalled.

use std::ops::Range;

use super::key_history::{KeyHistory, Op};
use super::{Call, Effect, Nanos, Reply};

/// The parts of a history that the rule needs beside the calls on one key.
pub struct Timeline {
    /// The intervals in which no claim is required. An empty one only restarts each delay.
    pub outages: Vec<Range<Nanos>>,
    /// The time of the history's last call.
    pub end: Nanos,
}

/// The longest delay of the timer that `schedule` wrote, or `None` if that timer may never have existed.
pub fn find_longest_delay(history: &KeyHistory, schedule: &Op, timeline: &Timeline) -> Option<Range<Nanos>> {
    let timer = TimerHistory { history, schedule };
    let lifetime = timer.compute_lifetime(timeline.end)?;
    let mut exemptions: Vec<_> = timer.list_deadline_exemptions().chain(timer.list_lease_exemptions()).collect();
    exemptions.extend(timeline.outages.iter().cloned());
    exemptions.retain(|exemption| exemption.start <= lifetime.end && lifetime.start <= exemption.end);
    exemptions.sort_by_key(|exemption| exemption.start);
    exemptions.push(lifetime.end..lifetime.end);

    let mut exempt_until = lifetime.start;
    let gaps = exemptions.into_iter().map(|exemption| {
        let gap = exempt_until..exemption.start.max(exempt_until);
        exempt_until = exempt_until.max(exemption.end);
        gap
    });
    gaps.max_by_key(|gap| gap.end - gap.start)
}

/// The calls that concern the timer of one schedule.
struct TimerHistory<'a> {
    history: &'a KeyHistory<'a>,
    schedule: &'a Op,
}

impl TimerHistory<'_> {
    fn list_claims(&self) -> impl Iterator<Item = &Op> {
        self.history.claims().filter(|claim| claim.version() == self.schedule.version())
    }

    fn compute_lifetime(&self, history_end: Nanos) -> Option<Range<Nanos>> {
        let Self { history, schedule } = *self;
        let start = match schedule.is_acknowledged() && !history.may_have_kept_existing(schedule) {
            true => schedule.end,
            false => self.list_claims().map(|claim| claim.end).min()?,
        };
        // With keys, a claim proves that nothing had removed the timer, and makes the earlier tokens stale. Without
        // keys it may be the claim of a duplicate.
        let is_keyed = history.capabilities.keyed;
        let last_claimed_at = self.list_claims().filter(|_| is_keyed).map(|claim| claim.start).max().unwrap_or(0);
        let settlements = self
            .list_claims()
            .filter(|claim| claim.end >= last_claimed_at)
            .flat_map(|claim| history.list_claim_settlements(claim))
            .filter(|settlement| matches!(settlement.effect(), Some(Effect::Done | Effect::Dead)));
        let overwrites = history
            .writes()
            .filter(|op| is_keyed && *op != schedule && op.is_overwrite() && !op.happens_before(schedule));
        let removed_at = settlements.chain(overwrites).map(|op| op.start).min().unwrap_or(history_end);
        let end = removed_at.max(last_claimed_at);
        (start <= end).then_some(start..end)
    }

    /// For each call that may have set the deadline, the time until that deadline passed or was moved.
    fn list_deadline_exemptions(&self) -> impl Iterator<Item = Range<Nanos>> {
        let Self { history, schedule } = *self;
        let list_moves = move || history.list_reschedules(schedule);
        let snoozes = history.list_timer_settlements(schedule).filter(|op| op.reply != Reply::Superseded);
        list_moves().chain(snoozes).chain([schedule]).filter_map(move |setter| {
            let mut due_at = setter.deadlines()?.end;
            // A relative delay with an unknown outcome may have started at any later time. The next claim has the
            // resulting deadline.
            if due_at == Nanos::MAX {
                let next_claim = self.list_claims().find(|claim| claim.start > setter.start);
                due_at = next_claim.map_or(due_at, Op::earliest_deadline);
            }
            let later_moves = list_moves().filter(|op| setter.happens_before(op) && history.has_moved(op));
            Some(setter.start..later_moves.map(|op| op.end).fold(due_at, Nanos::min).max(setter.returned_at()))
        })
    }

    /// The time that the key was leased or backing off. With keys, a replacement waits for its predecessor's lease.
    fn list_lease_exemptions(&self) -> impl Iterator<Item = Range<Nanos>> {
        let history = self.history;
        history.claims().flat_map(move |claim| {
            let is_own_claim = claim.version() == self.schedule.version();
            let Call::Claim { lease, .. } = claim.call else { return Vec::new() };
            if !is_own_claim && !history.capabilities.keyed {
                return Vec::new();
            }
            let (mut exemptions, mut renewal) = (vec![claim.end..claim.end; 1], claim);
            for settlement in history.list_claim_settlements(claim) {
                let backoff = match settlement.effect() {
                    Some(Effect::Requeue(backoff)) if is_own_claim && settlement.reply != Reply::Superseded => backoff,
                    _ => 0,
                };
                // A worker that resumes after its lease expired does not exempt the time in which it was frozen.
                let start = if settlement.start <= renewal.start + lease { renewal.start } else { settlement.start };
                exemptions.push(start.max(claim.end)..settlement.returned_at().saturating_add(backoff));
                renewal = settlement;
            }
            exemptions
        })
    }
}
