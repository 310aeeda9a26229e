//! A client or worker process: another instance of this program, configured by an environment variable.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use expiry_conformance::history::Journal;
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::clock;

/// Holds the [`MemberConfig`] of a process as JSON.
pub const CONFIG_VARIABLE: &str = "EXPIRY_CHAOS_MEMBER";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Role {
    Client {
        rate: u32,
    },
    Worker {
        lease: Duration,
    },
    /// A worker whose handlers never end.
    StuckWorker {
        lease: Duration,
    },
    /// Writes once a minute, and on request.
    IdleProducer,
    /// Fills the idle queue with timers at `deadline_count` multiples of `interval` from now, and exits.
    FarAheadProducer {
        interval: Duration,
        deadline_count: u32,
    },
    /// The idle queue's only worker.
    IdleWorker,
}

#[derive(Serialize, Deserialize)]
pub struct MemberConfig {
    pub role: Role,
    pub url: String,
    pub journal: PathBuf,
    pub seed: u64,
    pub skew_seconds: i64,
    pub uses_server_clock: bool,
}

/// The driver's handle to a process. Dropping it kills the process.
pub struct Member {
    pub role: Role,
    child: Child,
}

impl Member {
    pub fn spawn_process(config: &MemberConfig) -> Result<Self> {
        // Not `current_exe`, which names no file once a build has replaced the program.
        let mut command = Command::new(std::env::args_os().next().context("argv[0] is missing")?);
        command.env(CONFIG_VARIABLE, serde_json::to_string(config)?).stdin(Stdio::piped());
        Ok(Self { role: config.role, child: command.spawn().context("cannot start a client or worker process")? })
    }

    pub fn is_client(&self) -> bool {
        matches!(self.role, Role::Client { .. })
    }

    /// Sends a byte to the process's standard input, on which [`Role::IdleProducer`] writes.
    pub fn request_write(&mut self) -> Result<()> {
        Ok(self.child.stdin.as_mut().context("the process is stopping")?.write_all(b"w")?)
    }

    /// Requests a graceful stop by closing the process's standard input.
    pub fn request_stop(&mut self) {
        self.child.stdin = None;
    }

    /// Whether the process has exited successfully after `request_stop`. Any other exit is an error.
    pub fn has_exited(&mut self) -> Result<bool> {
        let Some(status) = self.child.try_wait()? else { return Ok(false) };
        anyhow::ensure!(
            status.success() && self.child.stdin.is_none(),
            "a {:?} exited unexpectedly: {status}",
            self.role
        );
        Ok(true)
    }

    /// The id cannot have been reused, because a member is dropped as soon as its exit is observed.
    pub fn send_signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    pub fn read_resident_kib(&self) -> Result<u64> {
        let (pid, mut system) = (sysinfo::Pid::from_u32(self.child.id()), System::new()?);
        let fields = ProcessRefreshKind::nothing().without_tasks().with_memory();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, fields);
        Ok(system.process(pid).with_context(|| format!("cannot read the memory of process {pid}"))?.memory() / 1024)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Each entry is one unbuffered write, so a SIGKILL loses none that was written.
pub fn open_journal(path: &Path) -> Result<Arc<Journal>> {
    let file = File::options().append(true).open(path)?;
    Ok(Journal::new(clock::read_unskewed_time, move |entry| {
        let line = serde_json::to_string(&entry).expect("an entry is serializable") + "\n";
        (&file).write_all(line.as_bytes()).expect("cannot append to the journal");
    }))
}
