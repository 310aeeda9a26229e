//! Connects an owned [`PartitionState`] to its topics: it applies commands, and commits the resulting batches.

use std::sync::mpsc::Sender;
use std::time::{Duration, Instant, SystemTime};

use expiry_core::backend::Millis;
use expiry_core::{Error, ErrorKind};
use parking_lot::Mutex;

use super::group_state::Checkpoint;
use super::log_verification::{LogSnapshot, LogVerification};
use super::request::Request;
use super::state_writer::{PartitionLogs, StateWriter};
use crate::client::{Cursor, NewRecord, PartitionError, StoredRecord};
use crate::format::command::CommandWriter;
use crate::format::state::CommandChecksum;
use crate::partition_source::{CommandLogStatus, PartitionSource};
use crate::partition_state::{OwnedTimers, PartitionState};

/// The most command records that one call of [`PartitionReplica::poll_commands`] applies.
const MAX_RECORDS_PER_POLL: usize = 256;

/// After any [`PartitionError`], `state` may be ahead of the state topic and the replica must be dropped.
pub(super) struct PartitionReplica<'a> {
    pub state: PartitionState<OwnedTimers>,
    logs: PartitionLogs<'a>,
    writer: StateWriter<'a>,
    cursor: Option<Cursor<'a>>,
    /// Receives [`Request::Wake`] when commands arrive.
    wake_sender: Sender<Request>,
    /// Called periodically while a write is unacknowledged, with the time since it was sent.
    on_delay: &'a dyn Fn(Duration),
    /// The last command as of the last verified checkpoint. While the log holds it, the cursor has read only that log.
    checkpoint_command: Option<CommandChecksum>,
    restart_count: u64,
    /// See [`LogSnapshot::verify_topics`].
    probe_lock: &'a Mutex<()>,
}

impl<'a> PartitionReplica<'a> {
    /// Fences the previous owner, replays its state, and applies every command that has been acknowledged.
    pub fn take_over(
        logs: PartitionLogs<'a>,
        wake_sender: Sender<Request>,
        on_delay: &'a dyn Fn(Duration),
        probe_lock: &'a Mutex<()>,
    ) -> Result<Self, PartitionError> {
        let PartitionSource { reader, topics, partition, .. } = logs.source;
        let (writer, epoch) = StateWriter::take_over(logs, on_delay)?;
        let mut has_invalid_records = false;
        let create_timers = || OwnedTimers::new(Millis::floor(SystemTime::now()));
        let mut state = logs.source.load_state(epoch, create_timers, |record, reason| {
            logs.quarantine_record(record, reason);
            has_invalid_records = true;
        })?;
        topics.check_partition_count(state.foreign_partition_count())?;
        state.begin_epoch(epoch);
        if state.has_lost_records() {
            let topic = &topics.state;
            tracing::error!(topic, partition, "timers may be lost: something other than a worker deleted records");
        }
        if has_invalid_records || state.has_lost_records() {
            state.request_compaction();
        }
        // Before the verification below, which then proves that these records were applied.
        logs.source.load_recent_commands(&mut state, reader.fetch_end_offset(&topics.commands, partition)?)?;
        let last_command = state.header().last_command;
        let mut replica = Self {
            state,
            logs,
            writer,
            cursor: None,
            wake_sender,
            on_delay,
            checkpoint_command: None,
            restart_count: 0,
            probe_lock,
        };
        if replica.is_command_replaced(last_command, reader.timeout())? {
            replica.restart_commands()?;
        }
        // These are read first, so that a queue with another partition count receives no barrier.
        replica.apply_commands(reader.fetch_end_offset(&topics.commands, partition)?)?;
        let barrier_offset = replica.append_barrier(drop)?;
        replica.apply_commands_before_barrier(barrier_offset)?;
        replica.apply_commands(barrier_offset + 1)?;
        replica.checkpoint_command = replica.state.header().last_command;
        Ok(replica)
    }

    /// Appends a command record with no operations, and returns its offset.
    ///
    /// Only the partition's true leader can acknowledge it, so every command that was acknowledged before this call
    /// has a lower offset. An end offset proves no such thing, because a stale leader returns that of its own log.
    pub fn append_barrier(&self, mut on_delay: impl FnMut(Duration)) -> Result<i64, Error> {
        let PartitionSource { topics, partition, .. } = self.logs.source;
        let value = CommandWriter::new(topics.partitions, SystemTime::now()).finish_record();
        let result = self.logs.append_record(NewRecord::new(&topics.commands, partition, &value), |delay| {
            (self.on_delay)(delay);
            on_delay(delay);
        });
        // A barrier changes no timer, so its own unknown outcome is not the caller's.
        result.map_err(|error| match error.kind() {
            ErrorKind::OutcomeUnknown => self.logs.appender.create_unavailable_error(&topics.commands),
            _ => error,
        })
    }

    /// Applies every command before the offset that [`append_barrier`](Self::append_barrier) returned.
    pub fn apply_commands_before_barrier(&mut self, barrier_offset: i64) -> Result<(), PartitionError> {
        if barrier_offset < self.state.header().applied.offset {
            self.restart_commands()?;
        }
        self.apply_commands(barrier_offset)
    }

    /// Applies every command before `end_offset`.
    pub fn apply_commands(&mut self, end_offset: i64) -> Result<(), PartitionError> {
        let stop = self.logs.source.stop;
        self.read_commands(|cursor, replica| cursor.read_to(end_offset, stop, |record| replica.apply_command(&record)))
    }

    /// Applies some of the commands that have arrived, without waiting. Returns whether there may be more.
    pub fn poll_commands(&mut self) -> Result<bool, PartitionError> {
        self.read_commands(|cursor, replica| {
            for _ in 0..MAX_RECORDS_PER_POLL {
                if !cursor.poll_record(Duration::ZERO, &mut |record| replica.apply_command(&record))? {
                    return Ok(false);
                }
            }
            Ok(true)
        })
    }

    /// Commits the batches that `state` has closed.
    pub fn commit_batches(&mut self) -> Result<(), PartitionError> {
        while let Some(batch) = self.state.pop_batch() {
            let offset = self.writer.commit_batch(&batch, self.on_delay)?;
            self.state.record_commit(&batch, offset);
        }
        Ok(())
    }

    /// Commits the position in the command topic, and returns the snapshot to verify.
    pub fn write_checkpoint(&mut self) -> Result<LogSnapshot, PartitionError> {
        self.state.flush_checkpoint();
        self.commit_batches()?;
        Ok(LogSnapshot {
            taken_at: Instant::now(),
            header: self.state.stored_header(),
            state_end_offset: self.writer.next_offset(),
            verified_command: self.checkpoint_command,
            restart_count: self.restart_count,
        })
    }

    /// Acts on the `verification` of `snapshot`. Returns a checkpoint if records before it can be deleted.
    pub fn apply_verification(
        &mut self,
        snapshot: LogSnapshot,
        verification: LogVerification,
    ) -> Result<Option<Checkpoint>, PartitionError> {
        match verification {
            LogVerification::Intact { verified_at, command_end_offset }
                if snapshot.restart_count == self.restart_count =>
            {
                self.checkpoint_command = snapshot.header.last_command;
                self.state.recent_commands.remove_expired(snapshot.taken_at, || Some(command_end_offset));
                let first_recent_offset = self.state.recent_commands.first_offset();
                return Ok(Some(Checkpoint { header: snapshot.header, first_recent_offset, verified_at }));
            }
            LogVerification::Intact { .. } | LogVerification::Failed => {}
            // These checks distinguish a stale leader from a changed topic.
            LogVerification::Mismatch => {
                self.check_state_topic()?;
                match self.is_command_replaced(self.checkpoint_command, self.logs.source.reader.timeout()) {
                    Ok(true) => self.restart_commands()?,
                    Ok(false) => {}
                    Err(PartitionError::Failed(error)) if !error.is_permanent() => {}
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(None)
    }

    /// Fails if the state topic was recreated.
    pub fn check_state_topic(&self) -> Result<(), PartitionError> {
        self.writer.check_end_offset()
    }

    fn apply_command(&mut self, record: &StoredRecord<'_>) -> Result<(), PartitionError> {
        let topics = self.logs.source.topics;
        if let Err(error) = self.state.apply_command(record.offset, record.key, record.value.unwrap_or_default()) {
            self.logs.quarantine_record(record, topics.get_quarantine_reason(error)?);
        }
        topics.check_partition_count(self.state.foreign_partition_count())?;
        self.commit_batches()
    }

    /// Calls `read` with a cursor at the applied position, and again whenever that is out of range.
    fn read_commands<T>(
        &mut self,
        read: impl Fn(&mut Cursor<'a>, &mut Self) -> Result<T, PartitionError>,
    ) -> Result<T, PartitionError> {
        let PartitionSource { reader, topics, partition, .. } = self.logs.source;
        loop {
            let mut cursor = match self.cursor.take() {
                Some(cursor) => cursor,
                None => {
                    let sender = self.wake_sender.clone();
                    let wake = move || drop(sender.send(Request::Wake));
                    reader.open_cursor(&topics.commands, partition, self.state.header().applied.offset, wake)?
                }
            };
            match read(&mut cursor, self) {
                Err(PartitionError::OffsetOutOfRange) => drop(cursor),
                result => {
                    self.cursor = Some(cursor);
                    return result;
                }
            }
            // A stale leader reports this error too, so it is no proof that commands are lost.
            self.check_state_topic()?;
            let header = self.state.header();
            if header.applied.offset < reader.fetch_start_offset(&topics.commands, partition)?
                || self.append_barrier(drop)? < header.applied.offset
                || self.is_command_replaced(header.last_command, reader.timeout())?
            {
                self.restart_commands()?;
            }
        }
    }

    /// Whether the command topic was truncated or recreated after `command` was applied.
    fn is_command_replaced(&self, command: Option<CommandChecksum>, timeout: Duration) -> Result<bool, PartitionError> {
        let PartitionSource { reader, topics, partition, .. } = self.logs.source;
        let _probe = self.probe_lock.lock();
        match (self.logs.source.verify_command(command, timeout)?, command) {
            (CommandLogStatus::TooShort, Some(CommandChecksum { offset, .. })) => {
                if self.append_barrier(drop)? <= offset {
                    return Ok(true);
                }
                reader.refresh_offset_leaders(&topics.log_names());
                Err(PartitionError::Failed(Error::unavailable(format_args!(
                    "a stale leader of partition {partition} of {} lacks offset {offset}",
                    topics.commands
                ))))
            }
            (status, _) => Ok(status == CommandLogStatus::Replaced),
        }
    }

    /// Continues at the start of the command topic, because the records at the applied position are lost.
    fn restart_commands(&mut self) -> Result<(), PartitionError> {
        let PartitionSource { reader, topics, partition, .. } = self.logs.source;
        self.check_state_topic()?;
        // A later owner may have applied and deleted those records. This commit then fails as fenced.
        self.state.close_batch();
        self.commit_batches()?;
        let (topic, offset) = (&topics.commands, self.state.header().applied.offset);
        let start_offset = reader.fetch_start_offset(topic, partition)?;
        tracing::error!(
            topic,
            partition,
            "commands may be lost: the log was truncated or recreated at offset {offset}; continuing at {start_offset}"
        );
        // Later records may come from the new log, and must then be applied again after its earlier ones.
        self.state.recent_commands.rewind_to(self.checkpoint_command.map_or(0, |command| command.offset + 1));
        self.state.reset_command_position(start_offset);
        (self.cursor, self.checkpoint_command) = (None, None);
        self.restart_count += 1;
        Ok(())
    }
}
