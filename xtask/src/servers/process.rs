//! A server process that cannot outlive the process that started it.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::Result;
use rustix::process::{Pid, Signal, kill_process};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use super::install::describe_spawn_error;

/// Waits for its input to close, which happens when the owner dies without running destructors.
const WATCHDOG_SCRIPT: &str = r#"read -r _; kill -"$1" "$2"; kill -CONT "$2"; sleep 1; rm -rf -- "$3""#;

#[derive(Debug)]
pub(super) struct Process {
    child: Child,
    watchdog: Child,
    stop_signal: Signal,
}

impl Process {
    /// `stop_signal` must end the server at once. If this process dies, `dir` is removed as well.
    pub fn spawn_with_watchdog(command: &mut Command, log: File, stop_signal: Signal, dir: &Path) -> Result<Self> {
        // Separate process groups, so that Ctrl-C leaves the clean-up to the watchdog.
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(0);
        let mut child = command.spawn().map_err(|error| describe_spawn_error(command, error))?;
        let watchdog = Command::new("sh")
            .args(["-c", WATCHDOG_SCRIPT, "watchdog", &stop_signal.as_raw().to_string(), &child.id().to_string()])
            .arg(dir)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .inspect_err(|_| kill_and_wait(&mut child))?;
        Ok(Self { child, watchdog, stop_signal })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().ok().flatten()?;
        // The id is free for reuse now, so nothing may signal it later.
        kill_and_wait(&mut self.watchdog);
        Some(status)
    }

    /// Signals the server and its children, since PostgreSQL gives each of its own a separate process group.
    pub fn signal_all(&mut self, signal: Signal) {
        if self.exit_status().is_some() {
            return;
        }
        let server = Pid::from_child(&self.child);
        // A stopped parent neither forks nor reaps, so the list of children stays valid.
        let _ = kill_process(server, Signal::STOP);
        for pid in list_children(self.id()).into_iter().chain([server]) {
            let _ = kill_process(pid, signal);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal_all(Signal::CONT);
        if self.exit_status().is_none() {
            kill_and_wait(&mut self.watchdog);
            let _ = kill_process(Pid::from_child(&self.child), self.stop_signal);
            let _ = self.child.wait();
        }
    }
}

fn kill_and_wait(child: &mut Child) {
    let _ = child.kill();
    let _ = child.wait();
}

fn list_children(parent: u32) -> Vec<Pid> {
    let Ok(mut system) = System::new() else { return Vec::new() };
    // On Linux, threads would otherwise be listed as children.
    system.refresh_processes_specifics(ProcessesToUpdate::All, false, ProcessRefreshKind::nothing().without_tasks());
    let children =
        system.processes().values().filter(|process| process.parent().map(|pid| pid.as_u32()) == Some(parent));
    children.filter_map(|child| Pid::from_raw(child.pid().as_u32() as i32)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn list_children_returns_child_processes_but_not_threads() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let children = std::thread::spawn(|| list_children(std::process::id())).join().unwrap();
        kill_and_wait(&mut child);
        assert_eq!(children, [Pid::from_child(&child)]);
    }
}
