//! The `expiry` command.

mod args;
mod commands;
mod escape;
#[cfg(unix)]
mod init_process;
mod output;
mod page_reader;
mod progress;
mod signals;
mod stderr;
mod store;
mod time;
mod timer_line;
mod usage;
#[cfg_attr(not(unix), path = "watchdog/unsupported.rs")]
mod watchdog;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use expiry::{Error, ErrorKind};
use expiry_core::backend::format_error_chain;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::args::Cli;

/// The exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum CommandStatus {
    Done = 0,
    /// The cause has been reported.
    Failed = 1,
    BadUsage = 2,
}

impl CommandStatus {
    fn from_success(is_done: bool) -> Self {
        if is_done { Self::Done } else { Self::Failed }
    }
}

fn main() -> ExitCode {
    #[cfg(unix)]
    if std::env::args_os().next().is_some_and(|name| name == watchdog::PROCESS_NAME) {
        watchdog::process::watch_worker();
        return ExitCode::SUCCESS;
    } else if std::process::id() == 1 {
        match init_process::supervise_command() {
            Ok(exit_code) => return exit_code,
            Err(error) => {
                output::print_diagnostic(format_args!("warning: process 1 cannot reap orphaned processes: {error}"))
            }
        }
    }
    let status = match Cli::try_parse() {
        Ok(cli) => run_cli(cli).unwrap_or_else(|error| report_error(&error)),
        Err(error) => usage::report_usage_error(&error),
    };
    stderr::flush_buffer();
    ExitCode::from(status as u8)
}

fn run_cli(cli: Cli) -> Result<CommandStatus> {
    start_logging()?;
    let runtime = tokio::runtime::Runtime::new().context("cannot start the async runtime")?;
    let status = runtime.block_on(commands::run_command(cli));
    // A write to a pipe that nobody reads never returns, so it is not waited for.
    runtime.shutdown_timeout(Duration::from_millis(500));
    status
}

fn start_logging() -> Result<()> {
    let filter = std::env::var("EXPIRY_LOG").unwrap_or_else(|_| "expiry=warn".to_owned());
    let filter: Targets =
        filter.parse().map_err(|_| Error::invalid_input("set EXPIRY_LOG to a level, such as info"))?;
    let log_layer = tracing_subscriber::fmt::layer().with_writer(|| stderr::Stderr).with_target(false);
    tracing_subscriber::registry().with(filter).with(log_layer.log_internal_errors(false)).init();
    Ok(())
}

fn report_error(error: &anyhow::Error) -> CommandStatus {
    output::print_diagnostic(format_args!("error: {}", format_error_chain(error.as_ref())));
    match error.downcast_ref().map(Error::kind) {
        Some(ErrorKind::InvalidInput) => CommandStatus::BadUsage,
        _ => CommandStatus::Failed,
    }
}
