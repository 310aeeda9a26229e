//! The watchdog process.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufReader, Read};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};

use super::descendants::{kill_descendants, read_worker_start_time};
use super::message::{EncodedMessage, Message};
use crate::signals::Signals;

/// Messages accumulate in the pipe for this long, so that a busy worker does not wake this process for each.
const READ_INTERVAL: Duration = Duration::from_millis(20);
/// The capacity of a pipe on Linux.
const READ_BUFFER_BYTES: usize = 64 << 10;
/// How long a program that was starting when the worker died gets to finish `execve`, which sets its environment.
const EXEC_DELAY: Duration = Duration::from_millis(100);

/// Follows the worker's messages, and kills the runs that remain when they end.
#[tokio::main(flavor = "current_thread")]
pub async fn watch_worker() {
    // systemd and Heroku signal every process, and the worker may still be killed during its grace period.
    let _signals = Signals::install_handlers();
    let worker_start_time = read_worker_start_time();
    let mut input = BufReader::with_capacity(READ_BUFFER_BYTES, io::stdin());
    let (mut runs, mut interrupted_runs, mut bytes) = (HashMap::new(), HashSet::new(), EncodedMessage::default());
    while input.read_exact(&mut bytes).is_ok() {
        match Message::from_bytes(bytes) {
            Message::Watch(run_id, group_id) => _ = runs.insert(run_id, group_id),
            Message::Forget(run_id) => _ = runs.remove(&run_id),
            Message::Kill(run_id) => {
                runs.remove(&run_id);
                interrupted_runs.insert(run_id);
            }
        }
        if input.buffer().is_empty() {
            kill_descendants(&std::mem::take(&mut interrupted_runs), worker_start_time);
            std::thread::sleep(READ_INTERVAL);
        }
    }

    for group_id in runs.values().filter_map(|group_id| Pid::from_raw((*group_id)?)) {
        let _ = kill_process_group(group_id, Signal::KILL);
    }
    if runs.values().any(Option::is_none) {
        std::thread::sleep(EXEC_DELAY);
    }
    interrupted_runs.extend(runs.into_keys());
    kill_descendants(&interrupted_runs, worker_start_time);
}
