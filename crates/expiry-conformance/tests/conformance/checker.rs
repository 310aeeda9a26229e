//! Tests of the history checker, on small histories that violate each rule and on similar valid histories.

mod liveness;

use std::time::Duration;

use expiry_conformance::history::Reply::*;
use expiry_conformance::history::{Call, Due, Effect, Entry, Reply, Report, Rule, check_history};
use expiry_core::{Capabilities, Capability};

const STORE: Capabilities = Capabilities::with_all_flags(Duration::ZERO);
const KEYED_LOG: Capabilities = STORE.with_flag(Capability::WriteResults, false);
const PLAIN_LOG: Capabilities = KEYED_LOG.with_flag(Capability::Keyed, false);
const MS: u64 = 1_000_000;
const LEASE: u64 = 1000;
const MAX_DELAY: u64 = 2000;

/// Builds the history of one key. Times are in milliseconds, and a call takes 2 ms unless its end is given.
#[derive(Clone, Default)]
struct HistoryBuilder(Vec<Entry>);

impl HistoryBuilder {
    fn add_call_between(mut self, from: u64, to: u64, call: Call, reply: Reply) -> Self {
        let id = self.0.len() as u64;
        self.0.push(Entry::Begin { id, key: "order".into(), at: from * MS, call });
        self.0.push(Entry::End { id, at: to * MS, reply });
        self
    }

    fn add_call(self, at: u64, call: Call, reply: Reply) -> Self {
        self.add_call_between(at, at + 2, call, reply)
    }

    fn add_schedule(self, at: u64, version: u64, due: u64, reply: Reply) -> Self {
        self.add_call(at, Call::Schedule { version, due: Due::At(due * MS), keep_existing: false }, reply)
    }

    fn add_reschedule(self, at: u64, due: u64, reply: Reply) -> Self {
        self.add_call(at, Call::Reschedule { due: Due::At(due * MS) }, reply)
    }

    /// Adds a claim whose token is `at`.
    fn add_claim(self, at: u64, version: u64, due: u64) -> Self {
        self.add_call(at, Call::Claim { version, token: at, deadline: due * MS, lease: LEASE * MS }, Succeeded)
    }

    fn add_settlement(self, at: u64, token: u64, effect: Effect, reply: Reply) -> Self {
        self.add_call(at, Call::Settle { token, effect }, reply)
    }

    fn add_run(self, at: u64, version: u64, due: u64) -> Self {
        self.add_claim(at, version, due).add_call(at + 3, Call::Run { version, token: at }, Succeeded)
    }

    fn add_delivery(self, at: u64, version: u64, due: u64) -> Self {
        self.add_run(at, version, due).add_settlement(at + 6, at, Effect::Done, Applied)
    }

    fn add_fault(mut self, from: u64, to: u64) -> Self {
        self.0.push(Entry::Fault { kind: "cut".into(), from: from * MS, to: to * MS });
        self
    }

    #[track_caller]
    fn assert_violations(&self, capabilities: Capabilities, rules: &[Rule]) -> Report {
        let report = check_history(&self.0, capabilities, Duration::from_millis(MAX_DELAY));
        let mut violated_rules: Vec<_> = report.violations.iter().map(|violation| violation.rule).collect();
        violated_rules.sort();
        violated_rules.dedup();
        assert_eq!(violated_rules, rules, "{report}");
        report
    }
}

/// Returns a history that schedules version 1, due at 100 ms.
fn create_scheduled_history(reply: Reply) -> HistoryBuilder {
    HistoryBuilder::default().add_schedule(0, 1, 100, reply)
}

#[test]
fn check_reports_early_delivery() {
    create_scheduled_history(Created).add_delivery(100, 1, 100).assert_violations(STORE, &[]);
    create_scheduled_history(Created).add_delivery(90, 1, 100).assert_violations(STORE, &[Rule::NeverEarly]);
    create_scheduled_history(Recorded).add_delivery(90, 1, 90).assert_violations(PLAIN_LOG, &[Rule::NeverEarly]);

    let delayed = HistoryBuilder::default().add_call(
        0,
        Call::Schedule { version: 1, due: Due::From(100 * MS), keep_existing: false },
        Created,
    );
    delayed.clone().add_delivery(200, 1, 102).assert_violations(STORE, &[]);
    delayed.clone().add_delivery(200, 1, 99).assert_violations(STORE, &[Rule::NeverEarly]);
    delayed.add_delivery(200, 1, 150).assert_violations(STORE, &[Rule::NoClaimAfterReplace]);
}

#[test]
fn check_reports_lost_timer() {
    assert_eq!(create_scheduled_history(Created).assert_violations(STORE, &[Rule::NeverLost]).count_lost_timers(), 1);
    create_scheduled_history(Created)
        .add_claim(100, 1, 100)
        .add_settlement(110, 100, Effect::Done, Applied)
        .assert_violations(STORE, &[Rule::NeverLost]);
    create_scheduled_history(Created).add_call(10, Call::Cancel, Failed).assert_violations(STORE, &[Rule::NeverLost]);
    create_scheduled_history(Recorded)
        .add_schedule(10, 2, 100, Recorded)
        .add_delivery(100, 2, 100)
        .assert_violations(PLAIN_LOG, &[Rule::NeverLost]);

    create_scheduled_history(Recorded)
        .add_schedule(10, 2, 100, Recorded)
        .add_delivery(100, 2, 100)
        .assert_violations(KEYED_LOG, &[]);
    create_scheduled_history(Created)
        .add_claim(100, 1, 100)
        .add_settlement(110, 100, Effect::Dead, Applied)
        .assert_violations(STORE, &[]);
    create_scheduled_history(Created).add_call(10, Call::Cancel, Unknown).assert_violations(STORE, &[]);
    create_scheduled_history(Unknown).assert_violations(STORE, &[]);
}

#[test]
fn check_reports_unscheduled_delivery() {
    HistoryBuilder::default().add_delivery(100, 1, 100).assert_violations(PLAIN_LOG, &[Rule::OnlyScheduled]);
    create_scheduled_history(Failed).add_delivery(100, 1, 100).assert_violations(STORE, &[Rule::OnlyScheduled]);
    create_scheduled_history(Created)
        .add_call(100, Call::Run { version: 1, token: 7 }, Succeeded)
        .assert_violations(STORE, &[Rule::OnlyScheduled]);
    create_scheduled_history(Unknown).add_delivery(100, 1, 100).assert_violations(STORE, &[]);
}

#[test]
fn check_reports_delivery_after_cancel() {
    let cancelled =
        |first, at, reply| create_scheduled_history(first).add_call(at, Call::Cancel, reply).add_delivery(200, 1, 100);
    cancelled(Created, 10, Prevented).assert_violations(STORE, &[Rule::NoClaimAfterCancel, Rule::AccurateResults]);
    cancelled(Created, 150, TooLate).assert_violations(STORE, &[Rule::NoClaimAfterCancel]);
    cancelled(Recorded, 10, Recorded).assert_violations(KEYED_LOG, &[Rule::NoClaimAfterCancel]);

    cancelled(Recorded, 150, Recorded).assert_violations(KEYED_LOG, &[]);
    cancelled(Created, 10, Unknown).assert_violations(STORE, &[]);
    // A schedule with an unknown outcome may have arrived after the cancel.
    cancelled(Unknown, 10, NotFound).assert_violations(STORE, &[]);
}

#[test]
fn check_reports_delivery_at_replaced_deadline() {
    let replaced = |reply| {
        create_scheduled_history(Created)
            .add_schedule(10, 2, 300, reply)
            .add_delivery(100, 1, 100)
            .add_delivery(300, 2, 300)
    };
    replaced(Replaced).assert_violations(STORE, &[Rule::NoClaimAfterReplace]);
    replaced(Unknown).assert_violations(STORE, &[]);

    create_scheduled_history(Created)
        .add_reschedule(10, 300, Moved)
        .add_delivery(300, 1, 300)
        .assert_violations(STORE, &[]);
    create_scheduled_history(Created)
        .add_reschedule(10, 300, Moved)
        .add_delivery(100, 1, 100)
        .assert_violations(STORE, &[Rule::NoClaimAfterReplace]);
    create_scheduled_history(Recorded)
        .add_reschedule(10, 300, Recorded)
        .add_delivery(100, 1, 100)
        .assert_violations(KEYED_LOG, &[Rule::NoClaimAfterReplace]);
    create_scheduled_history(Recorded)
        .add_reschedule(99, 300, Recorded)
        .add_delivery(102, 1, 100)
        .assert_violations(KEYED_LOG, &[]);
}

#[test]
fn check_reports_second_handler_during_lease() {
    let claimed = create_scheduled_history(Created).add_claim(100, 1, 100);
    let extended = |reply| claimed.clone().add_settlement(600, 100, Effect::Extend(LEASE * MS), reply);
    claimed.clone().add_delivery(500, 1, 100).assert_violations(STORE, &[Rule::OneHandler]);
    extended(Applied).add_delivery(1200, 1, 100).assert_violations(STORE, &[Rule::OneHandler]);
    extended(Unknown).add_delivery(1200, 1, 100).assert_violations(STORE, &[]);
    claimed.clone().add_delivery(1100, 1, 100).assert_violations(STORE, &[]);

    // The worker released the timer while its handler was still running.
    let released = claimed.add_settlement(200, 100, Effect::Requeue(0), Applied).add_delivery(300, 1, 100);
    released.clone().assert_violations(STORE, &[]);
    released
        .add_call_between(103, 400, Call::Run { version: 1, token: 100 }, Unfinished)
        .assert_violations(STORE, &[Rule::OneHandler]);
}

#[test]
fn check_reports_accepted_stale_token() {
    let reclaimed = create_scheduled_history(Created).add_claim(100, 1, 100).add_run(1200, 1, 100);
    reclaimed.clone().add_settlement(1300, 100, Effect::Done, Applied).assert_violations(STORE, &[Rule::Fenced]);
    reclaimed.add_settlement(1300, 100, Effect::Done, Stale).assert_violations(STORE, &[]);
    let finished = create_scheduled_history(Recorded).add_delivery(100, 1, 100).add_settlement(
        200,
        100,
        Effect::Requeue(0),
        Applied,
    );
    finished.assert_violations(KEYED_LOG, &[Rule::Fenced]);
    finished.assert_violations(PLAIN_LOG, &[]);
}

#[test]
fn check_reports_inconsistent_write_results() {
    let running = create_scheduled_history(Created).add_run(100, 1, 100);
    let invalid_histories = [
        running.clone().add_call(110, Call::Cancel, Prevented),
        running.clone().add_call(99, Call::Cancel, Prevented),
        running.clone().add_reschedule(110, 500, Moved),
        running.clone().add_call(110, Call::Cancel, NotFound),
        running.clone().add_settlement(110, 100, Effect::Done, Stale),
        create_scheduled_history(Created).add_call(10, Call::Cancel, TooLate),
        create_scheduled_history(Replaced).add_delivery(100, 1, 100),
        create_scheduled_history(Created).add_delivery(100, 1, 100).add_call(200, Call::Cancel, Prevented),
        create_scheduled_history(Created).add_delivery(100, 1, 100).add_reschedule(200, 500, Moved),
        create_scheduled_history(Created).add_delivery(100, 1, 100).add_schedule(200, 2, 500, Kept),
    ];
    invalid_histories.iter().for_each(|history| drop(history.assert_violations(STORE, &[Rule::AccurateResults])));

    running.clone().add_call(110, Call::Cancel, TooLate).assert_violations(STORE, &[]);
    let outcome_unknown = running.add_settlement(106, 100, Effect::Done, Unknown);
    outcome_unknown
        .clone()
        .add_settlement(110, 100, Effect::Done, Stale)
        .add_call(120, Call::Cancel, NotFound)
        .assert_violations(STORE, &[]);
    outcome_unknown
        .add_schedule(110, 2, 900, Created)
        .add_call(120, Call::Cancel, Prevented)
        .assert_violations(STORE, &[]);
}

#[test]
fn check_counts_duplicates_and_reports_those_without_fault() {
    let duplicated = create_scheduled_history(Created).add_run(100, 1, 100).add_delivery(1200, 1, 100);
    duplicated.assert_violations(STORE, &[Rule::OnceWithoutFault]);
    duplicated.clone().add_fault(10, 20).assert_violations(STORE, &[Rule::OnceWithoutFault]);
    duplicated.clone().add_fault(10, 20).assert_violations(PLAIN_LOG, &[]);
    assert_eq!(duplicated.add_fault(104, 110).assert_violations(STORE, &[]).duplicate_count, 1);

    let revived =
        create_scheduled_history(Created).add_delivery(100, 1, 100).add_fault(150, 160).add_delivery(1200, 1, 100);
    revived.assert_violations(STORE, &[Rule::OnceWithoutFault]);
    let failed = create_scheduled_history(Created).add_claim(100, 1, 100).add_call(
        103,
        Call::Run { version: 1, token: 100 },
        Unfinished,
    );
    assert_eq!(
        failed
            .add_settlement(106, 100, Effect::Requeue(0), Applied)
            .add_delivery(200, 1, 100)
            .assert_violations(STORE, &[])
            .duplicate_count,
        0
    );
}

#[test]
fn violation_shows_the_history_of_its_key() {
    let report = create_scheduled_history(Created)
        .add_call(10, Call::Cancel, Failed)
        .assert_violations(STORE, &[Rule::NeverLost])
        .to_string();
    assert!(report.contains("NeverLost on \"order\""), "{report}");
    assert!(report.contains("[10.000 to 12.000 ms] cancel -> Failed"), "{report}");
}
