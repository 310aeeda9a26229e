//! Reports an invalid command line.

use clap::CommandFactory;
use clap::error::ErrorKind;
use expiry_core::backend::StoreUrl;

use crate::args::Cli;
use crate::{CommandStatus, output};

/// Prints the requested help or version text, or the usage error.
pub fn report_usage_error(error: &clap::Error) -> CommandStatus {
    if !error.use_stderr() {
        let _ = error.print();
        return CommandStatus::Done;
    }
    if error.kind() == ErrorKind::MissingSubcommand {
        Cli::command().render_help().to_string().lines().for_each(output::print_diagnostic);
        return CommandStatus::BadUsage;
    }
    let mut text = error.to_string();
    // The message quotes a misplaced argument, which may be a URL with a password.
    for argument in std::env::args_os().skip(1) {
        let argument = argument.to_string_lossy();
        let url = argument
            .strip_prefix("--")
            .and_then(|option| option.split_once('='))
            .map_or(&*argument, |(_, value)| value);
        if url.contains("://") {
            text = text.replace(url, &StoreUrl::parse(url).map_or("…".to_owned(), |url| url.to_string()));
        }
    }
    match error.kind() {
        // The value parser's message is sufficient, so clap's closing hint is omitted.
        ErrorKind::ValueValidation => {
            output::print_diagnostic(text.rsplit_once("\n\n").map_or(&*text, |(cause, _)| cause))
        }
        _ => text.lines().for_each(output::print_diagnostic),
    }
    CommandStatus::BadUsage
}
