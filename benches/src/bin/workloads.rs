//! The workload driver behind `cargo xtask bench`.

use std::num::NonZeroUsize;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use expiry_benches::{Options, Series, System, Workload, run_main_or_job, start_private_server};

/// Runs benchmark workloads, each on an empty store, and prints one line of JSON for each.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Args {
    /// The backend, such as wheel://, sqlite://bench.db or redis://127.0.0.1:6379
    url: String,
    /// What to time [default: schedule to size]
    #[arg(value_name = "WORKLOAD")]
    workloads: Vec<Workload>,
    /// The timer implementation; separate several by commas to compare them
    #[arg(long = "system", value_name = "SYSTEM", value_delimiter = ',', default_value = "expiry")]
    systems: Vec<System>,
    /// Run each workload this many times and print the median
    #[arg(long, value_name = "RUNS", default_value = "1")]
    repeat: NonZeroUsize,
    /// Start a server just for this command; the URL then needs only a scheme and any options, as in redis://
    #[arg(long)]
    private_server: bool,
    #[command(flatten)]
    options: Options,
}

fn main() -> ExitCode {
    run_main_or_job(|| run(Args::parse()))
}

fn run(args: Args) -> Result<()> {
    let (_server, url) = if args.private_server { start_private_server(&args.url)? } else { (None, args.url) };
    let workloads = if args.workloads.is_empty() { Workload::STANDARD.to_vec() } else { args.workloads };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    for workload in workloads {
        for &system in &args.systems {
            let series =
                Series { url: &url, system, workload, options: args.options.clone(), repeat: args.repeat.get() };
            if let Some(record) = runtime.block_on(series.run())? {
                println!("{}", serde_json::to_string(&record)?);
            }
        }
    }
    Ok(())
}
