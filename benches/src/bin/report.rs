//! The program behind `cargo xtask report`.

use clap::Parser;
use expiry_benches::{report, run_main_or_job};

fn main() -> std::process::ExitCode {
    run_main_or_job(|| report::run(&report::Args::parse()))
}
