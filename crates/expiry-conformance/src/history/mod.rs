//! Checks a recorded fault-injection run against the contract.
//!
//! Every process records its calls in a [`Journal`], through a [`Recorder`], as succeeded, failed or unknown. After the
//! faults have ended and the queue has drained, [`check_history`] analyzes all journals together. [`load`] provides clients and
//! handlers to record. The journals must share one clock, so the processes run on one machine.

mod entry;
mod key_history;
mod liveness;
pub mod load;
mod recorder;
mod report;
mod rules;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

pub use entry::{Call, Due, Effect, Entry, Nanos, Reply};
use expiry_core::Capabilities;
use key_history::{KeyHistory, Op};
use liveness::Timeline;
pub use recorder::{Journal, Recorder};
pub use report::{Report, Rule, Violation};

/// Checks all `entries` of a history, in any order, against the rules that apply to a backend with `capabilities`.
///
/// A call without an [`Entry::End`] has an unknown outcome. Timers that are still pending count as lost, so drain the
/// queue first. `max_delay` is the bound of [`Rule::NeverStalled`]. It must exceed the workers' lease, because the
/// delay of a crashed worker's timer is measured from its last renewal.
pub fn check_history(entries: &[Entry], capabilities: Capabilities, max_delay: Duration) -> Report {
    let mut report = Report { max_delay, ..Report::default() };
    let mut timeline = Timeline { outages: Vec::new(), end: 0 };
    let (mut ends, mut faults) = (HashMap::new(), Vec::new());
    for entry in entries {
        match entry {
            Entry::End { id, at, reply } => _ = ends.insert(id, (*at, *reply)),
            Entry::Fault { kind, from, to } => {
                faults.push(*from..*to);
                *report.faults.entry(kind.clone()).or_default() += 1;
            }
            Entry::Outage { from, to } => timeline.outages.push(*from..*to),
            Entry::Begin { .. } => {}
        }
    }

    let mut ops_by_key = BTreeMap::<_, Vec<_>>::new();
    for entry in entries {
        if let Entry::Begin { id, key, at, call } = entry {
            let op = Op::new(*call, *at, ends.get(id).copied());
            report.count_operation(&op);
            timeline.end = timeline.end.max(op.returned_at());
            ops_by_key.entry(key).or_default().push(op);
        }
    }
    for (key, ops) in ops_by_key {
        let key_history = KeyHistory::new(ops, capabilities, &faults);
        report.duplicate_count += key_history.duplicates().count();
        let mut violations = rules::find_violations(&key_history);
        for schedule in key_history.schedules() {
            let Some(interval) = liveness::find_longest_delay(&key_history, schedule, &timeline) else { continue };
            let delay = Duration::from_nanos(interval.end - interval.start);
            report.measured_timers += 1;
            report.longest_delay = report.longest_delay.max(delay);
            if delay > max_delay {
                let (start, schedule) =
                    (key_history.format_time(interval.start), key_history.format_operation(schedule));
                let message = format!("a due timer was not claimed for {delay:.2?} from {start} ms\n  {schedule}");
                violations.push((Rule::NeverStalled, message));
            }
        }
        for (rule, message) in violations {
            report.violations.push(Violation { rule, key: key.clone(), message, history: key_history.to_string() });
        }
    }
    report
}
