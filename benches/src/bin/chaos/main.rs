//! Runs real client and worker processes under seeded faults, then checks their history. See `docs/guarantees.md`.

mod clock;
mod cluster;
mod deployment;
mod faults;
mod idle;
mod member;
mod member_main;
mod replicated;
mod scenarios;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use cluster::Cluster;
use deployment::Deployment;
use expiry_core::backend::parse_duration;

/// Runs clients and workers under faults, then checks their history.
#[derive(Parser)]
#[command(bin_name = "cargo xtask chaos")]
struct Args {
    /// With no host, as in `postgres://`, the run starts a server of its own and kills that too
    url: String,
    /// Chooses the faults and the load [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// The duration of fault injection or of the outage; each kind of fault is injected at least once
    #[arg(long = "for", value_name = "DURATION", default_value = "1m", value_parser = parse_duration)]
    duration: Duration,
    /// Orders a second from each of the two clients; an order makes about three writes
    #[arg(long, default_value_t = 25, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rate: u32,
    /// Measure one fault instead of mixing them all
    #[arg(long = "drill", value_name = "DRILL")]
    scenario: Option<Scenario>,
    /// Start a replicated deployment and inject its faults; `redis://` means `redis+sentinel://`
    #[arg(long, conflicts_with = "scenario")]
    replicated: bool,
    /// Inject only this fault of the replicated deployment; may be repeated
    #[arg(long = "fault", value_name = "NAME", requires = "replicated")]
    fault_names: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Scenario {
    /// How soon a killed worker's timers run again
    KilledWorker,
    /// Memory, errors and recovery while the store is down
    Outage,
}

fn main() -> Result<()> {
    if let Some(result) = member_main::run_if_configured() {
        return result;
    }
    let args = Args::parse();
    let seed = args.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    println!("seed        {seed}");

    let deployment =
        if args.replicated { Deployment::start_replicated(&args.url) } else { Deployment::open(&args.url) }?;
    let mut cluster = Cluster::new(deployment, seed, args.rate)?;
    let fault_result = match args.scenario {
        None if args.replicated => replicated::inject_faults(&mut cluster, args.duration, &args.fault_names),
        None => faults::inject_faults(&mut cluster, args.duration),
        Some(Scenario::KilledWorker) => scenarios::measure_worker_kill(&mut cluster),
        Some(Scenario::Outage) => scenarios::measure_outage(&mut cluster, args.duration),
    };
    let result = fault_result.and_then(|()| {
        let report = cluster.drain_and_check()?;
        println!("{report}");
        let idle_result = if args.replicated { idle::check_idle_cases(&mut cluster) } else { Ok(()) };
        ensure!(report.violations.is_empty(), "the history has {} contract violations", report.violations.len());
        ensure!(report.run_count > 0, "no timer ran, so the history verifies nothing");
        idle_result
    });
    result.map_err(|error| error.context(format!("seed {seed}; journals are in {}", cluster.keep_journals().display())))
}
