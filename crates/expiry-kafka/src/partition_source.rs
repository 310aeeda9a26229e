//! Reads the logs of one partition for a [`PartitionState`]. Owners and inspectors share it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rdkafka::Offset;

use crate::client::{PartitionError, Reader, StoredRecord};
use crate::format::state::CommandChecksum;
use crate::partition_state::{MAX_RECENT_RECORDS, PartitionState, TimerStore};
use crate::topics::Topics;

/// A partition of a queue, and the clients that read it. Every call blocks.
#[derive(Clone, Copy)]
pub struct PartitionSource<'a> {
    pub reader: &'a Reader,
    pub topics: &'a Topics,
    pub partition: i32,
    pub stop: &'a AtomicBool,
}

/// Whether the command topic still holds a record that was applied.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CommandLogStatus {
    /// It does, or the record is deleted or corrupt and cannot be compared.
    Intact,
    /// Another record has its offset: the log was truncated or recreated, and has grown again.
    Replaced,
    /// The log ends before its offset, or the broker is a stale leader.
    TooShort,
}

impl PartitionSource<'_> {
    pub fn is_stopped(&self) -> bool {
        self.stop.load(Ordering::SeqCst)
    }

    /// Replays the state records before `end_offset`. `on_invalid` receives each corrupt or foreign record.
    pub fn load_state<S: TimerStore>(
        &self,
        end_offset: i64,
        create_timers: impl Fn() -> S,
        mut on_invalid: impl FnMut(&StoredRecord<'_>, &'static str),
    ) -> Result<PartitionState<S>, PartitionError> {
        let mut start_offset = self.reader.fetch_start_offset(&self.topics.state, self.partition)?;
        while start_offset <= end_offset {
            let mut state = PartitionState::new(create_timers(), self.topics.partitions, start_offset);
            self.replay_state(&mut state, start_offset..end_offset, &mut on_invalid)?;
            let Some(restart_offset) = state.get_replay_restart_offset() else { return Ok(state) };
            start_offset = restart_offset;
        }
        Err(PartitionError::OffsetOutOfRange)
    }

    /// Applies exactly the state records at `offsets`.
    pub fn replay_state<S: TimerStore>(
        &self,
        state: &mut PartitionState<S>,
        offsets: std::ops::Range<i64>,
        mut on_invalid: impl FnMut(&StoredRecord<'_>, &'static str),
    ) -> Result<(), PartitionError> {
        if offsets.is_empty() {
            return Ok(());
        }
        let mut cursor = self.reader.open_cursor(&self.topics.state, self.partition, offsets.start, || {})?;
        cursor.read_to(offsets.end, self.stop, |record| {
            // A record beyond the range is read when a transaction marker ends it.
            if offsets.contains(&record.offset)
                && let Err(error) =
                    state.apply_state_record(record.offset, record.value.unwrap_or_default(), record.checksum_header)
            {
                on_invalid(&record, self.topics.get_quarantine_reason(error)?);
            }
            Ok(())
        })
    }

    /// Reads the fingerprints of the commands before the applied position, unless `state` has them already.
    /// `end_offset` is the end of the command topic, which must have no open cursor.
    pub fn load_recent_commands<S: TimerStore>(
        &self,
        state: &mut PartitionState<S>,
        end_offset: i64,
    ) -> Result<(), PartitionError> {
        let (topic, applied_offset) = (&self.topics.commands, state.header().applied.offset);
        let recent = &mut state.recent_commands;
        recent.rewind_to(applied_offset);
        let mut previous_start = None;
        // A log that ends before the applied position may hold other records than those that were applied.
        while applied_offset <= end_offset && recent.next_offset() < applied_offset {
            let start_offset = self.reader.fetch_start_offset(topic, self.partition)?;
            let start_offset = start_offset.max(recent.next_offset()).max(applied_offset - MAX_RECENT_RECORDS);
            if start_offset >= applied_offset || previous_start.replace(start_offset) == Some(start_offset) {
                break;
            }
            let mut cursor = self.reader.open_cursor(topic, self.partition, start_offset, || {})?;
            let result = cursor.read_to(applied_offset, self.stop, |record| {
                if record.offset < applied_offset {
                    recent.insert(record.offset, record.key, record.value.unwrap_or_default());
                }
                Ok(())
            });
            match result {
                // An owner has deleted the oldest records meanwhile.
                Err(PartitionError::OffsetOutOfRange) => {}
                // A corrupt batch that is already applied must not stop the partition.
                Ok(()) | Err(PartitionError::Corrupt(_)) => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Compares `expected` with the record at its offset. `timeout` applies to each request.
    pub fn verify_command(
        &self,
        expected: Option<CommandChecksum>,
        timeout: Duration,
    ) -> Result<CommandLogStatus, PartitionError> {
        let Some(expected) = expected else { return Ok(CommandLogStatus::Intact) };
        let (topic, partition) = (&*self.topics.commands, self.partition);
        let actual = self.reader.fetch_record((topic, partition), expected.offset, timeout, |record| {
            CommandChecksum::new(record.offset, record.value.unwrap_or_default())
        });
        match actual {
            Ok(Some(actual)) if actual != expected => Ok(CommandLogStatus::Replaced),
            Ok(None) if self.reader.fetch_offset(topic, partition, Offset::Beginning, timeout)? <= expected.offset => {
                Ok(CommandLogStatus::TooShort)
            }
            Ok(_) | Err(PartitionError::Corrupt(_)) => Ok(CommandLogStatus::Intact),
            Err(error) => Err(error),
        }
    }
}
