//! Counts the result of each input line.

use std::fmt;
use std::ops::RangeInclusive;

use anyhow::Result;
use expiry::{Error, ErrorKind, Scheduled};
use serde::Serialize;

use crate::output::Output;

/// Each line that is not blank is in exactly one of the counts.
#[derive(Default, Serialize)]
pub struct ImportSummary {
    created: u64,
    replaced: u64,
    recorded: u64,
    kept: u64,
    /// Invalid lines.
    pub rejected: u64,
    /// Timers that the store did not write.
    failed: u64,
    /// Timers that the store may have written.
    unknown: u64,
    pub lines_read: u64,
    /// Whether the input was read to its end.
    pub complete: bool,
}

/// Consecutive lines that failed with the same error.
pub struct Failure {
    lines: RangeInclusive<u64>,
    error: Error,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.lines.start(), self.lines.end()) {
            (first, last) if first == last => write!(f, "line {first}: {}", self.error),
            (first, last) => write!(f, "lines {first} to {last}: {}", self.error),
        }
    }
}

impl ImportSummary {
    /// Counts `results`, which are pairs of line number and write result, and returns the failures.
    pub fn record_results(&mut self, results: impl Iterator<Item = (u64, expiry::Result<Scheduled>)>) -> Vec<Failure> {
        let mut failures: Vec<Failure> = Vec::new();
        for (line, result) in results {
            *match &result {
                Ok(Scheduled::Created) => &mut self.created,
                Ok(Scheduled::Replaced) => &mut self.replaced,
                Ok(Scheduled::Kept) => &mut self.kept,
                Ok(_) => &mut self.recorded,
                Err(error) if error.kind() == ErrorKind::OutcomeUnknown => &mut self.unknown,
                Err(_) => &mut self.failed,
            } += 1;
            let Err(error) = result else { continue };
            match failures.last_mut() {
                Some(last) if last.lines.end() + 1 == line && last.error.to_string() == error.to_string() => {
                    last.lines = *last.lines.start()..=line;
                }
                _ => failures.push(Failure { lines: line..=line, error }),
            }
        }
        failures
    }

    pub fn is_success(&self) -> bool {
        self.complete && self.rejected + self.failed + self.unknown == 0
    }

    pub fn print_counts(&self, output: &mut Output) -> Result<()> {
        if output.is_json {
            return output.write_json([self]);
        }
        let counts = [
            (self.created, "created"),
            (self.replaced, "replaced"),
            (self.recorded, "recorded"),
            (self.kept, "kept as they were (--replace overwrites)"),
            (self.rejected, "rejected"),
            (self.failed, "failed"),
            (self.unknown, "unknown (may have been imported)"),
        ];
        let total: u64 = counts.iter().map(|(count, _)| count).sum();
        let mut summary = format!("imported {} of {total}", self.created + self.replaced + self.recorded);
        for (index, (count, label)) in counts.iter().filter(|(count, _)| *count > 0).enumerate() {
            summary += &format!("{} {count} {label}", if index == 0 { ":" } else { "," });
        }
        if !self.complete {
            summary += &format!("; nothing after line {} was imported", self.lines_read);
        }
        output.write(summary + "\n")
    }
}
