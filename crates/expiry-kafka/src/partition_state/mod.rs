//! The state machine of one partition, which owners and inspectors share. It does no I/O and reads no clock.
//!
//! Its inputs are the records of the state topic, and then the commands that those do not reflect yet.
//!
//! The state topic fences its own writers. A new owner appends a takeover, whose offset is its epoch, and writes that
//! in every batch. A batch that follows a later takeover is void: every reader skips it.

mod owned;
mod recent_commands;
mod snapshot;
#[cfg(test)]
mod tests;

use std::time::SystemTime;

use expiry_core::Key;
use expiry_core::backend::transition::{Op, WriteResult};
pub use owned::{Batch, OwnedTimers};
pub use recent_commands::{MAX_RECENT_RECORDS, RecentCommands};
pub use snapshot::{Snapshot, SortedTimers};

use crate::format::DecodeError;
use crate::format::command::Commands;
use crate::format::state::{Change, CommandChecksum, CommandPosition, Header, StateRecord};

/// The container of a [`PartitionState`]'s timers.
pub trait TimerStore {
    /// Applies a change that the state topic holds.
    fn restore_timer(&mut self, key: Key, change: Change);

    /// Applies an operation that the state topic does not hold yet. `header` includes that operation.
    fn apply_op(&mut self, key: Key, op: Op, now: SystemTime, header: &Header) -> WriteResult;
}

pub struct PartitionState<S> {
    timers: S,
    /// Must hold the recent records before the applied position, and no later one.
    pub recent_commands: RecentCommands,
    partition_count: u32,
    /// The partition count of the first record that was written for another count.
    foreign_partition_count: Option<u32>,
    /// Describes `timers`.
    header: Header,
    /// The header of the last valid batch of the state topic, with the latest epoch.
    stored_header: Header,
    /// The offset of the state topic at which the replay started.
    start_offset: i64,
    /// Whether `start_offset` is known to be a base, whose batch is always valid.
    is_start_a_base: bool,
    /// The size of the state records since `start_offset`, or since the last compaction.
    log_bytes: u64,
}

impl<S: TimerStore> PartitionState<S> {
    /// A state that expects the state records from `start_offset` on. `timers` must be empty.
    pub fn new(timers: S, partition_count: u32, start_offset: i64) -> Self {
        let header = Header { partitions: partition_count, ..Header::default() };
        Self {
            timers,
            recent_commands: RecentCommands::default(),
            partition_count,
            foreign_partition_count: None,
            header,
            stored_header: header,
            start_offset,
            is_start_a_base: start_offset == 0,
            log_bytes: 0,
        }
    }

    pub fn header(&self) -> Header {
        self.header
    }

    pub fn stored_header(&self) -> Header {
        self.stored_header
    }

    /// If it is set, a writer assigned keys to other partitions than this process does.
    pub fn foreign_partition_count(&self) -> Option<u32> {
        self.foreign_partition_count
    }

    /// Applies the record at `offset` of the state topic. After an error, the record has been skipped.
    pub fn apply_state_record(
        &mut self,
        offset: i64,
        value: &[u8],
        checksum_header: Option<&[u8]>,
    ) -> Result<(), DecodeError> {
        self.log_bytes += value.len() as u64;
        match StateRecord::decode_record(value)? {
            StateRecord::Takeover => self.stored_header.epoch = offset,
            StateRecord::Batch(header, _) if header.epoch.max(header.base) > offset => {
                return Err(DecodeError::Foreign("it was copied from another partition"));
            }
            StateRecord::Batch(header, _) if header.epoch < self.stored_header.epoch => {}
            StateRecord::Batch(header, changes) => {
                self.is_start_a_base |= header.base == self.start_offset;
                self.record_partition_count(header.partitions);
                let last_command = checksum_header.and_then(CommandChecksum::from_bytes);
                self.stored_header = Header { last_command, ..header };
                changes.into_iter().for_each(|(key, change)| self.timers.restore_timer(key, change));
            }
        }
        self.header = self.stored_header;
        Ok(())
    }

    /// The offset from which the replay must be repeated with a new state, if any. A broker that crashes can undo
    /// part of a deletion, so its log can start with a void batch whose takeover is deleted.
    pub fn get_replay_restart_offset(&self) -> Option<i64> {
        (!self.is_start_a_base && self.stored_header.base > self.start_offset).then_some(self.stored_header.base)
    }

    /// Whether state records that held timers were deleted by something other than an owner.
    pub fn has_lost_records(&self) -> bool {
        self.start_offset > self.stored_header.base
    }

    /// Applies the record at `offset` of the command topic. After [`DecodeError::Foreign`], it has been skipped.
    ///
    /// A copy of a recent record changes no timer.
    pub fn apply_command(&mut self, offset: i64, key: Option<&[u8]>, value: &[u8]) -> Result<(), DecodeError> {
        let commands = Commands::decode_record(value);
        if let Err(error @ DecodeError::Newer(_)) = commands {
            return Err(error);
        }
        self.header.last_command = Some(CommandChecksum::new(offset, value));
        let is_new = self.recent_commands.insert(offset, key, value);
        let result = commands.map(|Commands { partitions, sent_at, ops }| {
            if !is_new {
                return;
            }
            // A record with no operations assigns no key, so its count is irrelevant.
            if !ops.is_empty() {
                self.record_partition_count(partitions);
            }
            for (index, (key, op)) in ops.into_iter().enumerate().skip(self.header.applied.count_ops_before(offset)) {
                self.header.applied = CommandPosition { offset, ops: index as u32 + 1 };
                self.timers.apply_op(key, op, sent_at, &self.header);
            }
        });
        self.header.applied = CommandPosition::start_of(offset + 1);
        result
    }

    /// Continues at `offset` of the command topic, because the records at the current position are lost.
    pub fn reset_command_position(&mut self, offset: i64) {
        (self.header.applied, self.header.last_command) = (CommandPosition::start_of(offset), None);
        self.recent_commands.reset_position(offset);
    }

    fn record_partition_count(&mut self, count: u32) {
        if count != self.partition_count {
            self.foreign_partition_count.get_or_insert(count);
        }
    }
}
