//! Verifies that a partition's topics are still those that its owner has read. It takes several requests, so it runs
//! on a thread of its own, where it delays no claim.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::Offset;

use crate::format::state::{CommandChecksum, Header};
use crate::partition_source::{CommandLogStatus, PartitionSource};

/// The timeout of each request. A partition's revocation waits for a verification in progress.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

/// An owner's view of both topics at one time.
#[derive(Clone, Copy)]
pub(super) struct LogSnapshot {
    pub taken_at: Instant,
    /// The header of the last stored batch.
    pub header: Header,
    /// The offset after that batch.
    pub state_end_offset: i64,
    /// The last command of the previous verified snapshot. While the log holds it, the owner has read only that log.
    pub verified_command: Option<CommandChecksum>,
    /// How often the owner has restarted the command topic.
    pub restart_count: u64,
}

pub(super) enum LogVerification {
    /// Both topics matched at `verified_at`.
    Intact { verified_at: Instant, command_end_offset: i64 },
    /// A topic is shorter or differs, or a stale leader responded.
    Mismatch,
    /// A request failed. The next claim or commit reports an outage.
    Failed,
}

impl LogSnapshot {
    /// It blocks. `probe_lock` must be held by anything else that calls `verify_command` for this partition.
    pub fn verify_topics(&self, source: PartitionSource<'_>, probe_lock: &Mutex<()>) -> LogVerification {
        let PartitionSource { reader, topics, partition, .. } = source;
        let fetch_end_offset = |topic| reader.fetch_offset(topic, partition, Offset::End, REQUEST_TIMEOUT).ok();
        let verify = || {
            if fetch_end_offset(&topics.state)? < self.state_end_offset {
                return Some(LogVerification::Mismatch);
            }
            let _probe = probe_lock.lock();
            if source.verify_command(self.verified_command, REQUEST_TIMEOUT).ok()? != CommandLogStatus::Intact {
                return Some(LogVerification::Mismatch);
            }
            let command_end_offset = fetch_end_offset(&topics.commands)?;
            Some(LogVerification::Intact { command_end_offset, verified_at: Instant::now() })
        };
        verify().unwrap_or(LogVerification::Failed)
    }
}
