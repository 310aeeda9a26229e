//! Tests of the liveness rule. Most specify the time from which a claim is required, and check one claim on each side
//! of the bound.

use super::*;

const STALLED: &[Rule] = &[Rule::NeverStalled];

impl HistoryBuilder {
    fn add_outage(mut self, from: u64, to: u64) -> Self {
        self.0.push(Entry::Outage { from: from * MS, to: to * MS });
        self
    }

    /// Checks that the delay of `version`, whose deadline is `due`, is measured from `start`.
    #[track_caller]
    fn assert_delay_starts_at(&self, capabilities: Capabilities, start: u64, version: u64, due: u64) {
        self.clone().add_delivery(start + MAX_DELAY - 10, version, due).assert_violations(capabilities, &[]);
        self.clone().add_delivery(start + MAX_DELAY + 10, version, due).assert_violations(capabilities, STALLED);
    }
}

fn create_claimed_history() -> HistoryBuilder {
    create_scheduled_history(Created).add_claim(100, 1, 100)
}

fn renew_lease(history: HistoryBuilder, until: u64) -> HistoryBuilder {
    (500..=until)
        .step_by(500)
        .fold(history, |history, at| history.add_settlement(at, 100, Effect::Extend(LEASE * MS), Applied))
}

#[test]
fn delay_starts_at_later_of_deadline_and_acknowledgement() {
    create_scheduled_history(Created).assert_delay_starts_at(STORE, 100, 1, 100);
    create_scheduled_history(Recorded).assert_delay_starts_at(KEYED_LOG, 100, 1, 100);
    create_scheduled_history(Recorded).assert_delay_starts_at(PLAIN_LOG, 100, 1, 100);
    let schedule = Call::Schedule { version: 1, due: Due::At(100 * MS), keep_existing: false };
    HistoryBuilder::default().add_call_between(0, 5000, schedule, Created).assert_delay_starts_at(STORE, 5000, 1, 100);
}

#[test]
fn delay_starts_at_deadline_anchored_by_skewed_clock() {
    // A delay of 100 ms from a client whose clock is 3 s ahead.
    let schedule = Call::Schedule { version: 1, due: Due::From(3100 * MS), keep_existing: false };
    HistoryBuilder::default().add_call(0, schedule, Recorded).assert_delay_starts_at(KEYED_LOG, 3100, 1, 3100);
}

#[test]
fn outages_restart_delay_even_when_overlapping() {
    create_scheduled_history(Created).add_outage(50, 9000).assert_delay_starts_at(STORE, 9000, 1, 100);
    create_scheduled_history(Created).add_outage(1500, 1500).assert_delay_starts_at(STORE, 1500, 1, 100);
    let overlapping =
        create_scheduled_history(Created).add_outage(4000, 9000).add_outage(50, 6000).add_outage(5000, 5000);
    overlapping.assert_delay_starts_at(STORE, 9000, 1, 100);
    create_scheduled_history(Created)
        .add_outage(50, 3000)
        .add_outage(4500, 9000)
        .assert_delay_starts_at(STORE, 9000, 1, 100);
}

#[test]
fn later_outage_cancel_or_reschedule_does_not_hide_stall() {
    create_scheduled_history(Created)
        .add_outage(5000, 6000)
        .add_delivery(6000, 1, 100)
        .assert_violations(STORE, STALLED);
    create_scheduled_history(Created).add_call(5000, Call::Cancel, Prevented).assert_violations(STORE, STALLED);
    create_scheduled_history(Created)
        .add_reschedule(5000, 6000, Moved)
        .add_delivery(6000, 1, 6000)
        .assert_violations(STORE, STALLED);
}

#[test]
fn fault_that_leaves_store_serving_exempts_nothing() {
    create_scheduled_history(Created).add_fault(50, 9000).assert_delay_starts_at(STORE, 100, 1, 100);
}

#[test]
fn delay_starts_after_backoff_or_snooze() {
    let settle = |effect, reply| create_claimed_history().add_settlement(110, 100, effect, reply);
    for reply in [Applied, Unknown] {
        settle(Effect::Requeue(5000 * MS), reply).assert_delay_starts_at(STORE, 5112, 1, 100);
        settle(Effect::SetDeadline(Due::At(5000 * MS)), reply).assert_delay_starts_at(STORE, 5000, 1, 5000);
    }
    settle(Effect::Requeue(5000 * MS), Failed).assert_delay_starts_at(STORE, 102, 1, 100);
}

#[test]
fn delay_starts_at_moved_deadline() {
    create_scheduled_history(Created).add_reschedule(10, 9000, Moved).assert_delay_starts_at(STORE, 9000, 1, 9000);
    let create_history = |reply| HistoryBuilder::default().add_schedule(0, 1, 9000, reply);
    create_history(Created).add_reschedule(10, 100, Moved).assert_delay_starts_at(STORE, 100, 1, 100);
    create_history(Recorded).add_reschedule(10, 100, Recorded).assert_delay_starts_at(KEYED_LOG, 100, 1, 100);
    // This reschedule may have arrived at any time before the first deadline.
    create_history(Created).add_reschedule(10, 100, Unknown).assert_delay_starts_at(STORE, 9000, 1, 100);
}

#[test]
fn delay_of_crashed_worker_starts_at_last_renewal() {
    create_claimed_history().assert_delay_starts_at(STORE, 102, 1, 100);
    renew_lease(create_claimed_history(), 9000).assert_delay_starts_at(STORE, 9002, 1, 100);
    let finished = renew_lease(create_claimed_history(), 9000).add_settlement(9500, 100, Effect::Dead, Applied);
    assert!(finished.assert_violations(STORE, &[]).longest_delay <= Duration::from_millis(2));
}

#[test]
fn frozen_worker_does_not_hide_unclaimed_expired_lease() {
    create_scheduled_history(Created)
        .add_run(100, 1, 100)
        .add_settlement(1900, 100, Effect::Done, Applied)
        .assert_violations(STORE, &[]);
    create_scheduled_history(Created)
        .add_run(100, 1, 100)
        .add_settlement(9000, 100, Effect::Done, Applied)
        .assert_violations(STORE, STALLED);

    // The worker is frozen before it journals its claim.
    let claim = Call::Claim { version: 1, token: 100, deadline: 100 * MS, lease: LEASE * MS };
    let frozen = create_scheduled_history(Created).add_call_between(100, 9000, claim, Succeeded);
    frozen.assert_delay_starts_at(STORE, 100, 1, 100);
    frozen.add_call(500, Call::Cancel, TooLate).assert_violations(STORE, &[]);
}

#[test]
fn replacement_waits_for_lease_but_not_for_backoff_of_predecessor() {
    let replaced = renew_lease(create_claimed_history(), 9000).add_schedule(200, 2, 300, Replaced);
    replaced.assert_delay_starts_at(STORE, 9002, 2, 300);
    for effect in [Effect::Requeue(60_000 * MS), Effect::SetDeadline(Due::At(60_000 * MS))] {
        replaced.clone().add_settlement(9100, 100, effect, Superseded).assert_delay_starts_at(STORE, 9102, 2, 300);
    }
    // Without keys, the two timers are independent.
    let first = renew_lease(create_scheduled_history(Recorded).add_claim(100, 1, 100), 9000).add_settlement(
        9100,
        100,
        Effect::Dead,
        Applied,
    );
    first.add_schedule(200, 2, 300, Recorded).assert_delay_starts_at(PLAIN_LOG, 300, 2, 300);
}

#[test]
fn timer_that_may_not_exist_requires_no_claim() {
    create_scheduled_history(Unknown).add_delivery(9000, 1, 100).assert_violations(STORE, &[]);
    create_scheduled_history(Created)
        .add_call(10, Call::Cancel, Unknown)
        .add_call(9000, Call::Cancel, NotFound)
        .assert_violations(STORE, &[]);
    let finished =
        create_scheduled_history(Created).add_run(100, 1, 100).add_settlement(110, 100, Effect::Done, Unknown);
    finished.add_call(9000, Call::Cancel, NotFound).assert_violations(STORE, &[]);
    let keep_existing = Call::Schedule { version: 2, due: Due::At(100 * MS), keep_existing: true };
    let kept = create_scheduled_history(Recorded).add_call(10, keep_existing, Recorded).add_delivery(100, 1, 100);
    kept.add_call(9000, Call::Cancel, Recorded).assert_violations(KEYED_LOG, &[]);
    create_scheduled_history(Recorded)
        .add_delivery(100, 1, 100)
        .add_fault(150, 160)
        .add_delivery(9000, 1, 100)
        .assert_violations(PLAIN_LOG, &[]);
}

#[test]
fn claim_resolves_write_with_unknown_outcome() {
    create_scheduled_history(Created).add_call(10, Call::Cancel, Unknown).assert_delay_starts_at(STORE, 100, 1, 100);
    create_scheduled_history(Unknown).add_claim(5000, 1, 100).assert_delay_starts_at(STORE, 5002, 1, 100);
    let unfinished = create_claimed_history().add_settlement(110, 100, Effect::Done, Unknown);
    unfinished.assert_delay_starts_at(STORE, 112, 1, 100);
    let reschedule = Call::Reschedule { due: Due::From(5000 * MS) };
    create_scheduled_history(Created).add_call(10, reschedule, Unknown).assert_delay_starts_at(STORE, 9000, 1, 9000);
}

#[test]
fn unclaimed_timer_stalls_until_end_of_history() {
    create_scheduled_history(Created)
        .add_call(9000, Call::Cancel, Failed)
        .assert_violations(STORE, &[Rule::NeverLost, Rule::NeverStalled]);
}

#[test]
fn report_shows_stall_count_and_longest_delay() {
    let report = create_scheduled_history(Created).add_delivery(1598, 1, 100).assert_violations(STORE, &[]).to_string();
    assert!(report.contains("stalls      0 (longest delay 1.50s of 2s allowed, in 1 timers)"), "{report}");
    let report =
        create_scheduled_history(Created).add_delivery(5098, 1, 100).assert_violations(STORE, STALLED).to_string();
    assert!(report.contains("stalls      1 (longest delay 5.00s"), "{report}");
    assert!(report.contains("not claimed for 5.00s from 100.000 ms"), "{report}");
}
