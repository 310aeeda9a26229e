//! Runs as process 1 of a container, which inherits every orphan and receives only the signals that it handles.

use std::io;
use std::process::{Command, ExitCode};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};

use crate::signals::{Signals, install_handler};

/// Runs the same command line in a child, forwards signals to it and reaps orphans until it exits.
///
/// The command cannot reap in its own process: `wait` would also take the exit statuses of its programs.
///
/// # Errors
/// The child was not started.
#[tokio::main(flavor = "current_thread")]
pub async fn supervise_command() -> io::Result<ExitCode> {
    let (mut signals, mut child_exits) = (Signals::install_handlers()?, install_handler(Signal::CHILD)?);
    let mut arguments = std::env::args_os();
    let invoked_path = arguments.next();
    let executable = std::env::current_exe().or_else(|error| invoked_path.map(Into::into).ok_or(error))?;
    let command_id = Pid::from_child(&Command::new(executable).args(arguments).spawn()?);
    loop {
        while let Ok(Some((process_id, status))) = wait(WaitOptions::NOHANG) {
            if process_id == command_id {
                // Shells and container runtimes report death by a signal as 128 plus its number.
                let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                return Ok(ExitCode::from(code.unwrap_or(1) as u8));
            }
        }
        tokio::select! {
            signal = signals.next() => {
                let _ = kill_process(command_id, signal.to_os_signal());
            }
            _ = child_exits.recv() => {}
        }
    }
}
