//! The safety rules. Each reports a violation only if no ordering of concurrent calls, and no outcome of the unknown
//! calls, is consistent with the history.

use super::key_history::{KeyHistory, Op};
use super::{Call, Effect, Reply, Rule};

/// A violated rule, a message, and the calls that prove the violation.
type RuleViolation<'a> = (Rule, &'static str, Vec<&'a Op>);

pub fn find_violations(history: &KeyHistory) -> Vec<(Rule, String)> {
    let mut violations = Vec::new();
    violations.extend(history.schedules().filter_map(|schedule| check_not_lost(history, schedule)));
    violations.extend(history.claims().filter_map(|claim| check_claim(history, claim)));
    violations.extend(history.runs().filter_map(|run| check_run(history, run)));
    violations.extend(history.duplicates().filter_map(|(first, second)| check_duplicate(history, first, second)));
    if history.capabilities.keyed {
        violations.extend(history.claims().filter_map(|claim| check_claim_exclusivity(history, claim)));
        violations.extend(history.runs().filter_map(|run| check_run_exclusivity(history, run)));
        violations.extend(history.writes().filter_map(|write| check_fencing(history, write)));
    }
    if history.capabilities.verdicts {
        violations.extend(history.ops.iter().filter_map(|op| check_write_result(history, op)));
    }
    let format_violation = |(rule, message, ops): RuleViolation| {
        (rule, ops.iter().fold(message.to_owned(), |text, op| format!("{text}\n  {}", history.format_operation(op))))
    };
    violations.into_iter().map(format_violation).collect()
}

fn check_not_lost<'a>(history: &'a KeyHistory, schedule: &'a Op) -> Option<RuleViolation<'a>> {
    let may_have_kept_existing = history.may_have_kept_existing(schedule);
    let is_handled = history.runs().any(|run| run.version() == schedule.version() && run.reply == Reply::Succeeded);
    let is_dead = history.list_timer_settlements(schedule).any(|settle| settle.effect() == Some(Effect::Dead));
    // A schedule that returned `Created` found no timer, so it cannot have overwritten this one.
    let may_overwrite =
        |op: &Op| op != schedule && op.is_overwrite() && op.reply != Reply::Created && !op.happens_before(schedule);
    let may_be_overwritten = history.capabilities.keyed && history.writes().any(may_overwrite);
    let is_lost =
        schedule.is_acknowledged() && !(may_have_kept_existing || is_handled || is_dead || may_be_overwritten);
    is_lost.then(|| (Rule::NeverLost, "an acknowledged timer was not handled", vec![schedule]))
}

fn check_claim<'a>(history: &'a KeyHistory, claim: &'a Op) -> Option<RuleViolation<'a>> {
    let Some(schedule) = history.find_schedule(claim) else {
        return Some((Rule::OnlyScheduled, "a timer that was never written was claimed", vec![claim]));
    };
    if let Some(write) = history
        .ops
        .iter()
        .find(|op| op.is_overwrite() && schedule.happens_before(op) && history.must_be_visible_to(op, claim))
    {
        return Some(match write.call {
            Call::Cancel => (Rule::NoClaimAfterCancel, "a cancelled timer was claimed", vec![write, claim]),
            _ => (Rule::NoClaimAfterReplace, "a replaced timer was claimed", vec![write, claim]),
        });
    }
    let is_finished = |op: &&Op| op.is_applied_done() && op.happens_before(claim);
    if let Some(done) = history.list_timer_settlements(claim).find(is_finished).filter(|_| history.capabilities.keyed) {
        return Some((Rule::OnceWithoutFault, "a finished timer was claimed again", vec![done, claim]));
    }

    let deadline = claim.earliest_deadline();
    let list_reschedules = || history.list_reschedules(schedule);
    let list_deadline_writes = || {
        list_reschedules()
            .chain(history.list_timer_settlements(claim))
            .chain([schedule])
            .filter(|op| !claim.happens_before(op))
    };
    if claim.end < deadline
        || list_deadline_writes().all(|deadline_write| deadline < deadline_write.earliest_deadline())
    {
        return Some((Rule::NeverEarly, "a timer was claimed early", vec![claim]));
    }
    let is_current = |deadline_write: &Op| {
        !list_reschedules().any(|op| {
            deadline_write.happens_before(op) && history.has_moved(op) && history.must_be_visible_to(op, claim)
        })
    };
    let sets_deadline = |deadline_write: &Op| {
        deadline_write.deadlines().is_some_and(|range| range.contains(&deadline)) && is_current(deadline_write)
    };
    (!list_deadline_writes().any(sets_deadline)).then(|| {
        (Rule::NoClaimAfterReplace, "a timer was claimed with a deadline that was replaced or never set", vec![claim])
    })
}

fn check_run<'a>(history: &'a KeyHistory, run: &'a Op) -> Option<RuleViolation<'a>> {
    match history.find_claim(run) {
        None => Some((Rule::OnlyScheduled, "a handler ran without a claim", vec![run])),
        Some(claim) if run.start < claim.earliest_deadline() => {
            Some((Rule::NeverEarly, "a handler started early", vec![claim, run]))
        }
        Some(_) => None,
    }
}

fn check_duplicate<'a>(history: &'a KeyHistory, first: &'a Op, second: &'a Op) -> Option<RuleViolation<'a>> {
    // Without keys, a fault at any time after the schedule can duplicate the timer.
    let first_affected_op =
        if history.capabilities.keyed { history.find_claim(first) } else { history.find_schedule(first) }?;
    let has_fault = history.has_fault_during(first_affected_op.start..second.start);
    (!has_fault)
        .then(|| (Rule::OnceWithoutFault, "a timer ran twice with no fault in that interval", vec![first, second]))
}

fn check_claim_exclusivity<'a>(history: &'a KeyHistory, claim: &'a Op) -> Option<RuleViolation<'a>> {
    let can_follow = |first: &Op, second: &Op| {
        let settled_from =
            history.list_claim_settlements(first).filter(|op| op.is_final_settlement()).map(|op| op.start);
        second.end >= settled_from.fold(history.compute_lease_end(first), u64::min)
    };
    let mut earlier = history.claims().take_while(|other| !std::ptr::eq(*other, claim));
    let conflicting_op = earlier
        .find(|other| other.token() == claim.token() || !(can_follow(other, claim) || can_follow(claim, other)))?;
    Some((
        Rule::OneHandler,
        "a key was claimed under an unexpired lease, or with a reused token",
        vec![conflicting_op, claim],
    ))
}

fn check_run_exclusivity<'a>(history: &'a KeyHistory, run: &'a Op) -> Option<RuleViolation<'a>> {
    let is_leased = |op: &Op| history.find_claim(op).is_some_and(|claim| run.start < history.compute_lease_end(claim));
    let mut earlier = history.runs().take_while(|other| !std::ptr::eq(*other, run));
    let overlaps = |other: &Op| !other.happens_before(run) && is_leased(other) && is_leased(run);
    let conflicting_op = earlier.find(|other| other.token() == run.token() || overlaps(other))?;
    Some((
        Rule::OneHandler,
        "one claim was run twice, or two handlers held a key under unexpired leases",
        vec![conflicting_op, run],
    ))
}

fn check_fencing<'a>(history: &'a KeyHistory, settle: &'a Op) -> Option<RuleViolation<'a>> {
    let claim = history.find_claim(settle).filter(|_| settle.effect().is_some() && settle.is_acknowledged())?;
    let later_claims = history.claims().filter(|later| claim.happens_before(later));
    let final_settlements = history.list_claim_settlements(claim).filter(|op| op.is_final_settlement());
    let cause = later_claims.chain(final_settlements).find(|op| op.happens_before(settle))?;
    Some((Rule::Fenced, "a stale token was accepted", vec![cause, settle]))
}

fn check_write_result<'a>(history: &'a KeyHistory, op: &'a Op) -> Option<RuleViolation<'a>> {
    let report_violation = |message, mut evidence: Vec<&'a Op>| {
        evidence.push(op);
        Some((Rule::AccurateResults, message, evidence))
    };
    let persists_until_op = |earlier: &&Op| !history.may_be_removed_between(earlier, op);
    let is_removed_before_op = |schedule: &Op| {
        let overwritten = history.ops.iter().filter(|other_op| {
            other_op.is_overwrite() && other_op.is_acknowledged() && schedule.happens_before(other_op)
        });
        let finished = history.list_timer_settlements(schedule).filter(|other_op| other_op.is_applied_done());
        overwritten.chain(finished).any(|removal| removal.happens_before(op))
    };
    let mut possible_schedules = history
        .schedules()
        .filter(|other_op| *other_op != op && !op.happens_before(other_op) && !is_removed_before_op(other_op));
    match op.reply {
        Reply::Created | Reply::NotFound => {
            let schedule =
                history.schedules().filter(|schedule| schedule.happens_before(op)).find(persists_until_op)?;
            report_violation("a timer that exists was not found", vec![schedule])
        }
        Reply::Replaced | Reply::Kept | Reply::Prevented | Reply::Moved | Reply::TooLate
            if possible_schedules.next().is_none() =>
        {
            report_violation("a timer that does not exist was found", Vec::new())
        }
        Reply::Prevented | Reply::Moved => {
            // A claim that overlaps a cancel contradicts it too, since the cancel leaves nothing to claim.
            let is_of_this_timer =
                |claim: &Op| history.find_schedule(claim).is_some_and(|schedule| schedule.happens_before(op));
            let is_earlier_claim =
                |claim: &&Op| claim.happens_before(op) || (op.call == Call::Cancel && is_of_this_timer(claim));
            let claim = history.claims().filter(is_earlier_claim).find(persists_until_op)?;
            report_violation("the result reports a claimed timer as unclaimed", vec![claim])
        }
        Reply::TooLate if history.writes().all(|other_op| op.end < other_op.earliest_deadline()) => {
            report_violation("the result is TooLate for a timer that was never due", Vec::new())
        }
        Reply::Stale => {
            let claim = history.find_claim(op).filter(|claim| op.end < history.compute_lease_end(claim))?;
            let may_be_settled = history
                .list_claim_settlements(claim)
                .any(|other| other.is_final_settlement() && !op.happens_before(other));
            if may_be_settled { None } else { report_violation("a valid token was rejected as stale", vec![claim]) }
        }
        _ => None,
    }
}
