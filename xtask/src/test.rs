//! `cargo xtask test`.

use anyhow::Result;

use crate::services::{Service, TestServers};
use crate::shell::{self, build_cargo_command};

/// Server tests mostly wait, so more threads than cores finish sooner.
const MIN_TEST_THREADS: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// Passed to `cargo test`, such as a name filter
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    cargo_args: Vec<String>,
}

pub fn run(args: Args) -> Result<()> {
    let cargo_test = || {
        let mut command = build_cargo_command();
        command.args(["test", "--workspace", "--all-features"]);
        command
    };
    // Build first, so that idle brokers do not compete for CPU with the compiler.
    shell::run(cargo_test().arg("--no-run"))?;
    // With a filter, an upgrade test that matches it builds this itself.
    if args.cargo_args.is_empty() {
        xtask::install_released_binary()?;
    }

    let servers = TestServers::start_missing(&Service::ALL)?;
    let mut tests = cargo_test();
    tests.arg("--no-fail-fast").args(args.cargo_args).envs(servers.variables());
    if std::env::var_os("RUST_TEST_THREADS").is_none() {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        tests.env("RUST_TEST_THREADS", MIN_TEST_THREADS.max(2 * cores).to_string());
    }
    shell::run(&mut tests)
}
