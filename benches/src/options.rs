//! What to measure, as named on the command line and in the report.

use std::fmt;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use clap::{Args, ValueEnum, value_parser};
use serde::{Deserialize, Serialize};

use crate::OrderFactory;

/// What is timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    /// N far-ahead timers, a call each, from 64 callers (2 in process)
    Schedule,
    /// The same from one caller
    ScheduleSerial,
    /// The same in calls of 1,000, from one caller
    ScheduleBatch,
    /// Cancel N pending timers in the order scheduled
    Cancel,
    /// N timers on one deadline, until the store has recorded all as done
    Drain,
    /// Handler start minus deadline, at 1,000 timers a second
    Lateness,
    /// Bytes per pending timer
    Size,
    /// Cancel N pending timers in random order
    CancelRandom,
    /// Move each of N / 10 timers ten times
    Postpone,
    /// Steady orders of which 90% are paid in time
    Churn,
    /// A drain, and the lateness of another queue during it
    Burst,
    /// The longest call and the latest delivery while 10 million timers arrive, cascade and fire
    Stall,
}

impl Workload {
    /// Those that run when none is named.
    pub const STANDARD: [Self; 7] = [
        Self::Schedule,
        Self::ScheduleSerial,
        Self::ScheduleBatch,
        Self::Cancel,
        Self::Drain,
        Self::Lateness,
        Self::Size,
    ];
}

/// The timer implementation under test.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum System {
    /// This library, on the URL's backend
    Expiry,
    /// tokio-util's DelayQueue and a HashMap, in process whatever the URL
    TokioDelayQueue,
    /// A spawned sleep per timer and a HashMap of abort handles, in process whatever the URL
    TokioSleep,
    /// A job that scans an orders table every 3 s, on a PostgreSQL URL
    TableScan,
    /// The same with an index on the deadlines of unpaid orders
    IndexScan,
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

impl fmt::Display for System {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// Overrides of the standard workloads.
#[derive(Clone, Debug, Default, Args, Serialize, Deserialize)]
pub struct Options {
    /// How many timers [default: 1,000,000 in process, 100,000 on a server, 10,000,000 for stall]
    #[arg(long, value_parser = value_parser!(u64).range(1..=1_000_000_000))]
    pub n: Option<u64>,
    /// Load this many far-ahead timers first
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(..=1_000_000_000))]
    pub pending: Option<u64>,
    /// Pad keys to this length [default: 18]
    #[arg(long, value_name = "BYTES")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::from(OrderFactory::KEY_BYTES as u64..))]
    pub key_bytes: Option<usize>,
    /// Length of the payload [default: 64]
    #[arg(long, value_name = "BYTES")]
    pub payload_bytes: Option<usize>,
    /// Have each handler wait this long, such as 5ms
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub handler: Option<Duration>,
    /// Add this much to each round trip, through a proxy (SQL servers and standalone Redis)
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub delay: Option<Duration>,
    /// Drain with this many worker processes, not with a worker in the scheduling process
    #[arg(long, value_name = "PROCESSES", value_parser = value_parser!(u64).range(1..=64))]
    pub workers: Option<u64>,
    /// How long timers arrive in lateness and churn [default: 10s, 10m]
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
    pub duration: Option<Duration>,
    /// Timers a second in lateness, churn and the other queue of burst [default: 1000]
    #[arg(long, value_name = "PER_SECOND", value_parser = value_parser!(u64).range(1..=1_000_000))]
    pub rate: Option<u64>,
    /// How far ahead the deadlines of drain, burst and stall start [default: just enough to load them]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub lead: Option<Duration>,
}

impl Options {
    /// The flags that reproduce these options, except `--n` and `--lead`, which define no case of their own.
    pub fn format_case(&self) -> String {
        let number = |flag, value: Option<u64>| value.map(|value| format!("--{flag} {value}"));
        let time = |flag, value: Option<Duration>| value.map(|value| format!("--{flag} {value:?}"));
        let flags = [
            number("pending", self.pending),
            number("key-bytes", self.key_bytes.map(|bytes| bytes as u64)),
            number("payload-bytes", self.payload_bytes.map(|bytes| bytes as u64)),
            time("handler", self.handler),
            time("delay", self.delay),
            number("workers", self.workers),
            time("for", self.duration),
            number("rate", self.rate),
        ];
        flags.into_iter().flatten().collect::<Vec<_>>().join(" ")
    }

    pub(crate) fn orders(&self) -> OrderFactory {
        OrderFactory::new(
            self.key_bytes.unwrap_or(OrderFactory::KEY_BYTES),
            self.payload_bytes.unwrap_or(OrderFactory::PAYLOAD_BYTES),
        )
    }
}

fn parse_duration(text: &str) -> anyhow::Result<Duration> {
    Ok(text.parse::<jiff::SignedDuration>()?.try_into()?)
}
