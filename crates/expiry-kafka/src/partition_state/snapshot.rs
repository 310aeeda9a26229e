//! The timers of a partition that this process only inspects.

use std::collections::BTreeMap;
use std::time::SystemTime;

use expiry_core::Key;
use expiry_core::backend::transition::{self, Op, Record, WriteResult};

use super::{PartitionState, TimerStore};
use crate::format::state::{Change, Header};

/// Timers in key order, so that any process can continue a listing from its cursor.
pub type SortedTimers = BTreeMap<Key, Record>;

#[derive(Default)]
pub struct Snapshot {
    timers: SortedTimers,
    /// The records that keys had before the commands that the state topic does not reflect yet.
    undo_log: BTreeMap<Key, Option<Record>>,
}

impl TimerStore for Snapshot {
    fn restore_timer(&mut self, key: Key, change: Change) {
        update_timer(&mut self.timers, key, |slot| change.apply_to(slot));
    }

    fn apply_op(&mut self, key: Key, op: Op, now: SystemTime, _: &Header) -> WriteResult {
        update_timer(&mut self.timers, key.clone(), |slot| {
            self.undo_log.entry(key).or_insert_with(|| slot.clone());
            transition::apply_op(slot, op, || now)
        })
    }
}

impl PartitionState<Snapshot> {
    pub fn timers(&self) -> &SortedTimers {
        &self.timers.timers
    }

    /// Returns to the last state record, so that further state records can be applied.
    pub fn undo_commands(&mut self) {
        for (key, record) in std::mem::take(&mut self.timers.undo_log) {
            update_timer(&mut self.timers.timers, key, |slot| *slot = record);
        }
        self.header = self.stored_header;
    }
}

fn update_timer<T>(timers: &mut SortedTimers, key: Key, update: impl FnOnce(&mut Option<Record>) -> T) -> T {
    let mut slot = timers.remove(&key);
    let result = update(&mut slot);
    timers.extend(slot.map(|record| (key, record)));
    result
}
