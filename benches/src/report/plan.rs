//! Which cases the report measures, and on what.

use std::time::Duration;

use clap::{Parser, ValueEnum};

use crate::{Options, System, Workload};

pub struct Target {
    pub name: &'static str,
    pub url: &'static str,
    pub system: System,
    role: TargetRole,
}

impl Target {
    /// A broker's JVM is several times slower until it has compiled its hot code.
    pub fn warm_up_runs(&self) -> usize {
        if ["kafka:", "rocketmq:"].iter().any(|scheme| self.url.starts_with(scheme)) { 8 } else { 0 }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum TargetRole {
    InProcess,
    Shared,
    /// Another way to run a backend, which gets the standard suite only.
    Variant,
    /// The job that scans an orders table.
    Baseline,
}

const fn define_backend(name: &'static str, url: &'static str, role: TargetRole) -> Target {
    Target { name, url, system: System::Expiry, role }
}

pub const TARGETS: [Target; 15] = [
    define_backend("wheel", "wheel://", TargetRole::InProcess),
    define_backend("delay-queue", "delay-queue://", TargetRole::InProcess),
    Target { name: "tokio-delay-queue", url: "wheel://", system: System::TokioDelayQueue, role: TargetRole::InProcess },
    Target { name: "tokio-sleep", url: "wheel://", system: System::TokioSleep, role: TargetRole::InProcess },
    define_backend("sqlite", "sqlite://bench.db", TargetRole::Shared),
    define_backend("postgres", "postgres://", TargetRole::Shared),
    Target { name: "table-scan", url: "postgres://", system: System::TableScan, role: TargetRole::Baseline },
    Target { name: "index-scan", url: "postgres://", system: System::IndexScan, role: TargetRole::Baseline },
    define_backend("mysql", "mysql://", TargetRole::Shared),
    define_backend("redis", "redis://", TargetRole::Shared),
    define_backend("redis-keyspace", "redis://?wake=keyspace", TargetRole::Variant),
    define_backend("redis-delay-queue", "redis://?wake=delay-queue", TargetRole::Variant),
    define_backend("kafka", "kafka://", TargetRole::Shared),
    define_backend("rocketmq", "rocketmq://", TargetRole::Shared),
    define_backend("rocketmq-levels", "rocketmq://?delay=levels", TargetRole::Variant),
];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Suite {
    /// The seven standard workloads
    Standard,
    /// Other key orders, key and payload sizes, slow handlers, a slow network, several workers, the scanning job
    Shop,
    /// Cost against the number of timers already pending
    Pending,
    /// Ten minutes of churn, a burst of 5 million, and stalls at 10 million
    Long,
}

// Cases use the argument syntax of `cargo xtask bench`.
const STANDARD: &[&str] = &["schedule", "schedule-serial", "schedule-batch", "cancel", "drain", "lateness", "size"];
const SHOP: &[&str] = &[
    "cancel-random",
    "postpone",
    "schedule --key-bytes 36",
    "schedule --key-bytes 200",
    "schedule --payload-bytes 0",
    "schedule --payload-bytes 16384 --n 10000",
    "drain --key-bytes 36",
    "drain --key-bytes 200",
    "drain --payload-bytes 0",
    "drain --payload-bytes 16384 --n 10000",
    "size --key-bytes 36",
    "size --key-bytes 200",
    "drain --handler 5ms --n 30000",
];
const SHOP_SHARED: &[&str] = &[
    "schedule --delay 1ms",
    "drain --delay 1ms",
    "lateness --delay 1ms",
    "drain --workers 1",
    "drain --workers 2",
    "drain --workers 4",
    "drain --handler 5ms --workers 2 --n 30000",
    "drain --handler 5ms --workers 4 --n 30000",
];
const BASELINE: &[&str] = &["lateness", "lateness --pending 1000000"];
const PENDING: &[&str] = &["10000", "100000", "1000000", "5000000"];
const LONG: &[&str] = &["churn", "burst --n 5000000"];

#[derive(Parser)]
#[command(no_binary_name = true)]
struct Case {
    workload: Workload,
    #[command(flatten)]
    options: Options,
}

impl Suite {
    pub fn list_cases(self, target: &Target, smoke: bool) -> Vec<(Workload, Options)> {
        let concat_cases = |lists: &[&[&str]]| lists.concat().into_iter().map(String::from).collect();
        let cases: Vec<String> = match (self, target.role) {
            (Self::Shop, TargetRole::Baseline) => concat_cases(&[BASELINE]),
            (_, TargetRole::Baseline) => Vec::new(),
            (Self::Standard, _) => concat_cases(&[STANDARD]),
            (_, TargetRole::Variant) => Vec::new(),
            (Self::Shop, TargetRole::InProcess) => concat_cases(&[SHOP]),
            (Self::Shop, _) if target.name == "postgres" => concat_cases(&[SHOP, SHOP_SHARED, &BASELINE[1..]]),
            (Self::Shop, _) => concat_cases(&[SHOP, SHOP_SHARED]),
            (Self::Long, TargetRole::InProcess) => concat_cases(&[LONG, &["stall"]]),
            (Self::Long, _) => concat_cases(&[LONG]),
            (Self::Pending, _) => {
                let at = |pending| ["schedule", "cancel"].map(|name| format!("{name} --n 50000 --pending {pending}"));
                PENDING.iter().flat_map(at).collect()
            }
        };
        let parse = |case: String| {
            let Case { workload, options } = Case::try_parse_from(case.split(' ')).expect("the plan's cases are valid");
            (workload, if smoke { shrink_for_smoke_test(workload, options) } else { options })
        };
        cases.into_iter().map(parse).collect()
    }
}

fn shrink_for_smoke_test(workload: Workload, options: Options) -> Options {
    Options {
        n: Some(1_000),
        pending: options.pending.map(|pending| pending / 1_000),
        duration: matches!(workload, Workload::Lateness | Workload::Churn).then_some(Duration::from_secs(1)),
        ..options
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_case_parses_and_every_workload_is_planned() {
        let planned = |target| Suite::value_variants().iter().flat_map(move |suite| suite.list_cases(target, false));
        let workloads: Vec<_> = TARGETS.iter().flat_map(planned).map(|(workload, _)| workload).collect();
        assert!(Workload::value_variants().iter().all(|workload| workloads.contains(workload)));
    }
}
