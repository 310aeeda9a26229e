//! Asks before `work` with no program finishes a server's timers by printing them on a terminal.

use std::io::{IsTerminal, stdin, stdout};

use anyhow::{Result, ensure};
use expiry_core::backend::StoreUrl;

use crate::args::GlobalOptions;
use crate::store::parse_common_options;
use crate::{escape, stderr};

/// Fails unless the user agrees. Output to a pipe or a file has a consumer, so it needs no confirmation.
pub fn confirm_printing(global: &GlobalOptions) -> Result<()> {
    let url = StoreUrl::parse(&global.url)?;
    let is_server = !matches!(url.scheme(), "sqlite" | "wheel" | "delay-queue");
    if !(is_server && stdin().is_terminal() && stdout().is_terminal()) {
        return Ok(());
    }
    let queue_name = parse_common_options(global)?.queue;
    let prompt = format!(
        "With no program, `work` prints and deletes each due timer of queue {queue_name:?} at {url}, \
         and no other worker runs it. Continue? [y/N] "
    );
    stderr::write_bytes(escape::escape_message(&prompt).as_bytes());
    let mut response = String::new();
    stdin().read_line(&mut response)?;
    ensure!(
        matches!(response.trim().to_lowercase().as_str(), "y" | "yes"),
        "not confirmed; `expiry list` shows timers without deleting them, and --yes skips the confirmation"
    );
    Ok(())
}
