//! Opens the queue that the command line names.

use std::sync::Arc;

use anyhow::Result;
use expiry::ExpiryScheduler;
use expiry_core::backend::{CommonOptions, StoreUrl, check_queue_name};

use crate::args::GlobalOptions;
use crate::output;

pub type Queue = Arc<dyn ExpiryScheduler>;

/// What a command may change in the store.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// It creates the queue, the SQL tables and the SQLite file if they do not exist.
    Create,
    /// It changes timers and may migrate, but creates nothing: a mistyped name must not look like an empty queue.
    Modify,
    /// It stores nothing.
    Read,
}

/// Opens the queue, runs `command` on it and closes it.
pub async fn with_queue<T>(
    global: &GlobalOptions,
    access: Access,
    command: impl AsyncFnOnce(&Queue) -> Result<T>,
) -> Result<T> {
    let queue = open_queue(global, access).await?;
    // After a failure the store may be unresponsive, and `close` would wait for a second timeout.
    let result = command(&queue).await?;
    queue.close().await?;
    Ok(result)
}

pub async fn open_queue(global: &GlobalOptions, access: Access) -> expiry::Result<Queue> {
    let queue = expiry::connect(&build_url(global, access)?).await.map_err(|error| {
        match error.is_migration_required() && !error.to_string().contains("expiry migrate") {
            true => expiry::Error::migration_required(format_args!("{error}; run `expiry migrate`")),
            false => error,
        }
    })?;
    let capabilities = queue.capabilities();
    if !capabilities.shared && !capabilities.durable {
        output::print_diagnostic("warning: this store is in process memory; it starts empty and is discarded at exit");
    }
    Ok(queue)
}

/// The URL's common options, with `--queue` applied.
pub fn parse_common_options(global: &GlobalOptions) -> expiry::Result<CommonOptions> {
    StoreUrl::parse(&build_url(global, Access::Create)?)?.take_common()
}

pub fn build_url(global: &GlobalOptions, access: Access) -> expiry::Result<String> {
    let mut url = global.url.trim().to_owned();
    let mut parsed = StoreUrl::parse(&url)?;
    if let Some(queue) = &global.queue {
        check_queue_name(queue)?;
        url = with_option(&url, "queue", queue);
    }
    if access != Access::Create {
        url = with_option(&url, "create", "false");
        let creates_file = parsed.take::<String>("mode")?.is_none_or(|mode| mode == "rwc");
        if parsed.scheme() == "sqlite" && creates_file {
            url = with_option(&url, "mode", "rw");
        }
    }
    if access == Access::Read {
        url = with_option(&url, "migrate", "false");
    }
    Ok(url)
}

/// Returns `url` with the option `name` set to `value`, replacing any existing value.
fn with_option(url: &str, name: &str, value: &str) -> String {
    let (location, options) = url.split_once('?').unwrap_or((url, ""));
    let other_options =
        options.split('&').filter(|option| !option.is_empty() && option.split('=').next() != Some(name));
    format!("{location}?{}{name}={value}", other_options.flat_map(|option| [option, "&"]).collect::<String>())
}
