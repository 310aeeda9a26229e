//! The checker's findings.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::key_history::Op;
use super::{Call, Reply};

/// A guarantee that a history can violate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    /// No timer is claimed or run before its deadline.
    NeverEarly,
    /// An acknowledged timer is handled, becomes dead, or is cancelled or replaced.
    NeverLost,
    /// Nothing is delivered that was not scheduled, or whose call failed with nothing written.
    OnlyScheduled,
    /// No timer is claimed after its cancel.
    NoClaimAfterCancel,
    /// No replaced timer, and no moved deadline, is delivered.
    NoClaimAfterReplace,
    /// No two handlers run for one key while both leases are unexpired.
    OneHandler,
    /// A stale token is rejected.
    Fenced,
    /// Each write result is consistent with the other calls.
    AccurateResults,
    /// A duplicate run occurs only near a fault, and never after the timer's completion was acknowledged.
    OnceWithoutFault,
    /// Outside an [outage](super::Entry::Outage), a due timer is claimed within the bound that the caller states.
    NeverStalled,
}

/// One violation of a [`Rule`].
#[derive(Clone, Debug)]
pub struct Violation {
    /// The rule.
    pub rule: Rule,
    /// The offending key.
    pub key: String,
    /// A description of the violation, and the calls that prove it.
    pub message: String,
    /// Every call on `key`, one per line.
    pub history: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} on {:?}: {}\nthe key's history:\n{}", self.rule, self.key, self.message, self.history)
    }
}

/// The statistics and violations of a history.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// Schedules, cancels and reschedules, counted by timer.
    pub write_count: usize,
    /// Those of `write_count` that failed with nothing written.
    pub failed_count: usize,
    /// Those of `write_count` whose outcome is unknown.
    pub unknown_count: usize,
    /// The longest that one of `write_count` took to return.
    pub longest_write: Duration,
    /// Handler runs.
    pub run_count: usize,
    /// Those of `run_count` that followed a successful or interrupted run of the same timer.
    pub duplicate_count: usize,
    /// Settlements rejected because of a stale token.
    pub stale_count: usize,
    /// Timers that certainly existed, so that [`Rule::NeverStalled`] applied to them.
    pub measured_timers: usize,
    /// The longest that one of `measured_timers` was due and unclaimed with no outage.
    pub longest_delay: Duration,
    /// The bound on `longest_delay`.
    pub max_delay: Duration,
    /// How many faults there were of each kind.
    pub faults: BTreeMap<String, usize>,
    /// Empty if the backend satisfied every rule.
    pub violations: Vec<Violation>,
}

impl Report {
    /// Acknowledged timers that were not handled.
    pub fn count_lost_timers(&self) -> usize {
        self.count_violations(Rule::NeverLost)
    }

    /// How many violations of `rule` there are.
    pub fn count_violations(&self, rule: Rule) -> usize {
        self.violations.iter().filter(|violation| violation.rule == rule).count()
    }

    pub(super) fn count_operation(&mut self, op: &Op) {
        match op.call {
            Call::Schedule { .. } | Call::Cancel | Call::Reschedule { .. } => {
                self.write_count += 1;
                self.failed_count += usize::from(op.reply == Reply::Failed);
                self.unknown_count += usize::from(op.reply == Reply::Unknown);
                self.longest_write = self.longest_write.max(Duration::from_nanos(op.duration.unwrap_or(0)));
            }
            Call::Run { .. } => self.run_count += 1,
            Call::Settle { .. } => self.stale_count += usize::from(op.reply == Reply::Stale),
            Call::Claim { .. } => {}
        }
    }
}

/// The counts, and the first few violations in full.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            write_count,
            failed_count,
            unknown_count,
            longest_write,
            run_count,
            duplicate_count,
            stale_count,
            faults,
            violations,
            ..
        } = self;
        let Self { measured_timers, longest_delay, max_delay, .. } = self;
        violations.iter().take(5).try_for_each(|violation| writeln!(f, "{violation}"))?;
        let kinds: Vec<_> = faults.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
        writeln!(
            f,
            "writes      {write_count} ({failed_count} failed, {unknown_count} unknown; longest {longest_write:.2?})"
        )?;
        writeln!(f, "faults      {} ({})", faults.values().sum::<usize>(), kinds.join(", "))?;
        writeln!(f, "runs        {run_count} ({stale_count} stale settlements refused)")?;
        writeln!(f, "duplicates  {duplicate_count}\nlost        {}", self.count_lost_timers())?;
        let delays = format!("longest delay {longest_delay:.2?} of {max_delay:?} allowed, in {measured_timers} timers");
        writeln!(f, "stalls      {} ({delays})", self.count_violations(Rule::NeverStalled))?;
        write!(f, "violations  {}", violations.len())
    }
}
