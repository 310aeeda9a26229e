//! Project commands: `cargo xtask --help`.

mod bench;
mod chaos;
mod services;
mod test;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use xtask::shell;

/// Project commands.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Start the servers, run every test, and stop the servers that this run started
    Test(test::Args),
    /// Start, stop or show the servers that tests and benchmarks use
    #[command(subcommand)]
    Services(services::Action),
    /// Run benchmark workloads on one backend and print JSON lines
    Bench(bench::Args),
    /// Run the workloads on every backend and write tables and charts
    Report(bench::Args),
    /// Run clients and workers under faults, then check their history against the contract
    Chaos(chaos::Args),
}

fn main() -> ExitCode {
    let Err(error) = run(Task::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Test(args) => test::run(args),
        Task::Services(action) => services::run(action),
        Task::Bench(args) => bench::run_workloads(&args),
        Task::Report(args) => bench::run_report(&args),
        Task::Chaos(args) => chaos::run(&args),
    }
}
