//! Finishes a timer by running a program.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::mem::DropGuard;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use expiry::{Error, Expired, HandlerResult};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStderr, Command};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::{StopHandle, release_timer, stdout_health};
use crate::args::WorkArgs;
use crate::stderr;
use crate::time::Utc;
use crate::watchdog::{RunGuard, Watchdog};

/// How much of the end of a program's standard error is searched for its last line.
const STDERR_TAIL_BYTES: usize = 800;
/// How long to wait for the end of standard error, which a process that the program left behind may hold open.
const STDERR_DRAIN_TIMEOUT: Duration = Duration::from_millis(500);
const DEFAULT_RUN_TIMEOUT: Duration = Duration::from_mins(5);
/// How long a timer waits for the host's resources before it is released to other workers.
const SPAWN_TIMEOUT: Duration = Duration::from_secs(5);
const SPAWN_RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// How much later than a program the worker may get a signal that was sent to both.
const STOP_SIGNAL_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Program {
    path: PathBuf,
    arguments: Vec<OsString>,
    run_timeout: Duration,
    is_one_shot: bool,
    watchdog: Watchdog,
    running_count: watch::Sender<usize>,
}

impl Program {
    /// Resolves the program's path at startup, not when the first timer is due. `None` if `args` names no program.
    pub fn from_args(args: &WorkArgs) -> expiry::Result<Option<Self>> {
        let Some((name, arguments)) = args.program.split_first() else { return Ok(None) };
        let path = which::which(name).map_err(|_| {
            Error::invalid_input(format_args!("{name:?} is not an executable file; for a shell, use -- sh -c '…'"))
        })?;
        let run_timeout = args.timeout.unwrap_or(DEFAULT_RUN_TIMEOUT);
        if run_timeout.is_zero() {
            return Err(Error::invalid_input("--timeout must be above zero, got 0s"));
        }
        Ok(Some(Self {
            path,
            arguments: arguments.to_vec(),
            run_timeout,
            is_one_shot: args.until_idle,
            watchdog: Watchdog::default(),
            running_count: watch::Sender::new(0),
        }))
    }

    /// Runs the program for `timer`. A failure that the host caused consumes no attempt.
    pub async fn run_for_timer(&self, timer: Expired, queue: &str, stop: &StopHandle) -> HandlerResult {
        tracing::debug!(program = ?self.path, "starting");
        let Some((child_guard, mut run_guard)) = self.spawn_with_retries(&timer, queue, stop).await else {
            return Err(release_timer(&timer, stop).await);
        };
        self.running_count.send_modify(|count| *count += 1);
        let _count_guard = DropGuard::new((), |()| self.running_count.send_modify(|count| *count -= 1));

        let (started_at, (tail_sender, tail)) = (Instant::now(), watch::channel(Vec::new()));
        let run = wait_for_exit(child_guard, &timer.payload, tail_sender, self.run_timeout);
        let status = match stop.forced.run_until_cancelled(run).await {
            Some(Ok(Some(status))) if status.success() => {
                run_guard.keep_descendants();
                return Ok(());
            }
            Some(Ok(Some(status))) => status,
            Some(Ok(None)) => {
                drop(run_guard);
                if stdout_health::is_reader_stalled().await {
                    tracing::warn!("the program timed out while standard output was full; releasing its timer");
                    return Err(release_timer(&timer, stop).await);
                }
                return Err(format!("the handler timed out after {:?}", self.run_timeout).into());
            }
            Some(Err(error)) => {
                stop.stop_with_error(format!("cannot wait for {:?}: {error}", self.path));
                return Err(release_timer(&timer, stop).await);
            }
            None => return Err(release_timer(&timer, stop).await),
        };

        if let Some(error) = stdout_health::find_write_error() {
            stop.stop_with_error(format!("cannot write the output: {error}"));
        }
        if is_stop_requested(stop, status, started_at.elapsed()).await {
            return Err(release_timer(&timer, stop).await);
        }
        if status.code().is_some() {
            run_guard.keep_descendants();
        }
        let tail = String::from_utf8_lossy(&tail.borrow()).into_owned();
        Err(match tail.trim().lines().next_back() {
            Some(last_line) => format!("{status}: {last_line}").into(),
            None => status.to_string().into(),
        })
    }

    /// `None` if the program did not start, which is never the timer's fault.
    async fn spawn_with_retries(
        &self,
        timer: &Expired,
        queue: &str,
        stop: &StopHandle,
    ) -> Option<(ChildGuard, RunGuard<'_>)> {
        let (mut command, started_at) = (self.build_command(timer, queue), Instant::now());
        let run_guard = self.watchdog.register_run(&mut command);
        let running_count = self.running_count.subscribe();
        loop {
            let error = match command.spawn() {
                Ok(child) => {
                    run_guard.set_process_group(child.id());
                    return Some((ChildGuard(child), run_guard));
                }
                Err(error) => error,
            };
            let path = &self.path;
            if !is_transient_spawn_error(&error) {
                stop.stop_with_error(format!(
                    "cannot run {path:?}: {error}; for a script, check its #! line and line ends"
                ));
                return None;
            }
            if started_at.elapsed() >= SPAWN_TIMEOUT {
                let has_other_runs = running_count.has_changed().unwrap_or(true) || *running_count.borrow() > 0;
                if self.is_one_shot && !has_other_runs {
                    stop.stop_with_error(format!("cannot run {path:?} for {SPAWN_TIMEOUT:?}: {error}"));
                } else {
                    tracing::warn!(%error, "cannot run {path:?} for {SPAWN_TIMEOUT:?}; releasing its timer");
                }
                return None;
            }
            tracing::debug!(%error, "cannot run {path:?}; retrying");
            stop.requested.run_until_cancelled(sleep(SPAWN_RETRY_INTERVAL)).await?;
        }
    }

    fn build_command(&self, timer: &Expired, queue: &str) -> Command {
        let mut command = Command::new(&self.path);
        command.args(&self.arguments).stdin(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        command.env("EXPIRY_KEY", &*timer.key).env("EXPIRY_QUEUE", queue);
        command
            .env("EXPIRY_DEADLINE", Utc(timer.deadline).to_string())
            .env("EXPIRY_ATTEMPT", timer.attempt.to_string());
        // In a group of its own, Ctrl-C does not reach it, and its children can be killed with it.
        #[cfg(unix)]
        command.process_group(0);
        command
    }
}

/// Whether the host lacked a resource (processes, memory, file descriptors), or a deploy is writing the program's file.
fn is_transient_spawn_error(error: &io::Error) -> bool {
    #[cfg(unix)]
    {
        use rustix::io::Errno;
        // `ENOSPC` is the limit on epoll watches.
        if let Some(Errno::MFILE | Errno::NFILE | Errno::NOSPC | Errno::IO) = Errno::from_io_error(error) {
            return true;
        }
    }
    matches!(
        error.kind(),
        ErrorKind::WouldBlock
            | ErrorKind::OutOfMemory
            | ErrorKind::ExecutableFileBusy
            | ErrorKind::Interrupted
            | ErrorKind::StaleNetworkFileHandle
    )
}

/// Writes `payload` to the program and waits for it. `None` if it was killed after `run_timeout`.
async fn wait_for_exit(
    mut child_guard: ChildGuard,
    payload: &[u8],
    tail_sender: watch::Sender<Vec<u8>>,
    run_timeout: Duration,
) -> io::Result<Option<ExitStatus>> {
    let (mut stdin, stderr) = child_guard.0.stdin.take().zip(child_guard.0.stderr.take()).expect("both are piped");
    let forward_task = tokio::spawn(forward_stderr(stderr, tail_sender));
    let write_payload = async move {
        // A program need not read its payload.
        let _ = stdin.write_all(payload).await;
        drop(stdin);
        std::future::pending().await
    };
    let status = tokio::select! {
        biased;
        status = child_guard.0.wait() => status?,
        never = write_payload => never,
        () = sleep(run_timeout) => return Ok(None),
    };
    let _ = timeout(STDERR_DRAIN_TIMEOUT, forward_task).await;
    Ok(Some(status))
}

/// Whether the worker is stopping, given that a program failed with `status` after `run_time`.
///
/// systemd and Heroku signal the worker and its programs together, and the program's exit can be seen first. A program
/// that handles the signal can exit with any status, so every failure waits, but for at most a tenth of `run_time`.
async fn is_stop_requested(stop: &StopHandle, status: ExitStatus, run_time: Duration) -> bool {
    let delay =
        if is_stop_signal_status(status) { STOP_SIGNAL_TIMEOUT } else { STOP_SIGNAL_TIMEOUT.min(run_time / 10) };
    // A shorter delay would be rounded up to tokio's resolution.
    if delay >= Duration::from_millis(1) {
        let _ = timeout(delay, stop.requested.cancelled()).await;
    }
    stop.requested.is_cancelled()
}

/// Whether a stop signal ended the program, directly or as the 128 plus its number that a shell or a JVM exits with.
#[cfg(unix)]
fn is_stop_signal_status(status: ExitStatus) -> bool {
    let number = std::os::unix::process::ExitStatusExt::signal(&status).or(status.code().map(|code| code - 128));
    crate::signals::StopSignal::ALL.iter().any(|signal| number == Some(signal.to_os_signal().as_raw()))
}

#[cfg(not(unix))]
fn is_stop_signal_status(_status: ExitStatus) -> bool {
    false
}

/// Forwards a program's standard error, and keeps its last `STDERR_TAIL_BYTES` in `tail` for the timer's last error.
async fn forward_stderr(mut child_stderr: ChildStderr, tail: watch::Sender<Vec<u8>>) {
    let mut buffer = [0; 4096];
    while let Ok(count @ 1..) = child_stderr.read(&mut buffer).await {
        tail.send_modify(|tail| {
            tail.extend(&buffer[..count]);
            tail.drain(..tail.len().saturating_sub(STDERR_TAIL_BYTES));
        });
        stderr::write_bytes(&buffer[..count]);
        stderr::wait_for_capacity().await;
    }
}

/// On drop, kills the program's process group if it is still running, so that it cannot overlap the next attempt.
struct ChildGuard(Child);

#[cfg(unix)]
impl Drop for ChildGuard {
    fn drop(&mut self) {
        use rustix::process::{Pid, Signal, kill_process_group};
        // There is no id once the program has been reaped, so a reused one is never signalled.
        if let Some(group) = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}
