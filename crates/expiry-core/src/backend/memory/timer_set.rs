use std::ops::Range;
use std::time::{Duration, SystemTime};

use bytes::Bytes;

use super::key_index::{KeyHash, KeyIndex};
use super::slots::Slots;
use super::{DeadlineIndex, Head, SlotId};
use crate::backend::transition::{self, Op, Phase, Record, WriteResult};
use crate::time::Millis;
use crate::{Claim, Key, Token};

/// Records in memory, found by key and by time. It reads no clock and takes no lock.
pub struct TimerSet<I> {
    slots: Slots<Slot>,
    claim_metadata: Slots<ClaimMetadata>,
    by_key: KeyIndex,
    /// Holds every record that is not dead, and is the only copy of its `next_claim`.
    by_time: I,
}

/// One cache line. Most timers are cancelled before any claim, so the fields that a claim sets are stored separately.
#[repr(align(64))]
struct Slot {
    key: Key,
    hash: KeyHash,
    payload: Bytes,
    /// An id in `claim_metadata`, or [`NO_METADATA`].
    metadata: SlotId,
}

const NO_METADATA: SlotId = SlotId::MAX;

/// The rest of a record that is no longer [new](Record::is_new).
#[derive(Clone)]
struct ClaimMetadata {
    deadline: Millis,
    phase: Phase,
    attempts: u32,
    expired_lease_count: u8,
    claimed: bool,
    last_error: Option<String>,
}

impl<I: DeadlineIndex> TimerSet<I> {
    /// An empty set.
    pub fn new(now: Millis) -> Self {
        Self {
            slots: Slots::default(),
            claim_metadata: Slots::default(),
            by_key: KeyIndex::default(),
            by_time: I::new(now),
        }
    }

    /// How many records it holds.
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// Whether it holds no record.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// [`transition::apply_op`] on the record of `key`. Also returns that record's new due time, if it has one.
    #[inline]
    pub fn apply_op(&mut self, key: Key, op: Op, now: impl FnOnce() -> SystemTime) -> (WriteResult, Option<Millis>) {
        self.update_record(key, |record| {
            (transition::apply_op(record, op, now), record.as_ref().and_then(Record::due_time))
        })
    }

    /// Lets `change` read, replace, create or delete the record of `key`.
    #[inline]
    pub fn update_record<T>(&mut self, key: Key, change: impl FnOnce(&mut Option<Record>) -> T) -> T {
        let hash = self.by_key.hash(&key);
        if let Some(id) = self.find_id(&key, hash) {
            return self.update_slot(id, |_, record| change(record));
        }
        let mut record = None;
        let result = change(&mut record);
        if let Some(record) = record {
            let due = record.due_time();
            let (payload, metadata) = split_record(record, &mut self.claim_metadata);
            let id = self.slots.insert(Slot { key, hash, payload, metadata });
            self.by_key.insert(hash, id, |id| self.slots[id].hash);
            if let Some(due) = due {
                self.by_time.insert(id, due);
            }
        }
        result
    }

    /// Finds the earliest record, as of `now`.
    #[inline]
    pub fn find_head(&mut self, now: Millis) -> Head {
        self.by_time.find_head(now)
    }

    /// [`transition::claim_record`] on the record that [`find_head`](Self::find_head) has just returned.
    #[inline]
    pub fn claim_record(&mut self, id: SlotId, token: Token, lease: Duration, now: Millis) -> Option<Claim> {
        self.update_slot(id, |key, record| transition::claim_record(record, key, token, lease, now))
    }

    /// A copy of the record of `key`.
    pub fn get(&self, key: &str) -> Option<Record> {
        self.get_by_id(self.find_id(key, self.by_key.hash(key))?).map(|(_, record)| record)
    }

    /// The ids that may be in use. A record keeps its id for as long as it exists.
    pub fn ids(&self) -> Range<SlotId> {
        0..self.slots.end()
    }

    /// The key and a copy of the record with this id.
    pub fn get_by_id(&self, id: SlotId) -> Option<(&Key, Record)> {
        let slot = self.slots.get(id)?;
        Some((
            &slot.key,
            join_record(slot.payload.clone(), self.claim_metadata.get(slot.metadata).cloned(), || {
                self.by_time.due_time(id)
            }),
        ))
    }

    #[inline]
    fn find_id(&self, key: &str, hash: KeyHash) -> Option<SlotId> {
        self.by_key.find_id(hash, |id| self.slots[id].key == key)
    }

    #[inline]
    fn update_slot<T>(&mut self, id: SlotId, change: impl FnOnce(&Key, &mut Option<Record>) -> T) -> T {
        let slot = &mut self.slots[id];
        let metadata = (slot.metadata != NO_METADATA).then(|| self.claim_metadata.remove(slot.metadata));
        let old = join_record(std::mem::take(&mut slot.payload), metadata, || self.by_time.due_time(id));
        let old_due = old.due_time();
        let mut record = Some(old);
        let result = change(&slot.key, &mut record);

        let new_due = record.as_ref().and_then(Record::due_time);
        if new_due != old_due {
            if old_due.is_some() {
                self.by_time.remove(id);
            }
            if let Some(due) = new_due {
                self.by_time.insert(id, due);
            }
        }
        match record {
            Some(record) => (slot.payload, slot.metadata) = split_record(record, &mut self.claim_metadata),
            None => {
                let hash = self.slots.remove(id).hash;
                self.by_key.remove(hash, id, |id| self.slots[id].hash);
            }
        }
        result
    }
}

#[inline]
fn split_record(record: Record, claim_metadata: &mut Slots<ClaimMetadata>) -> (Bytes, SlotId) {
    if record.is_new() {
        return (record.payload, NO_METADATA);
    }
    let Record { deadline, payload, phase, attempts, expired_lease_count, claimed, last_error, next_claim: _ } = record;
    (
        payload,
        claim_metadata.insert(ClaimMetadata { deadline, phase, attempts, expired_lease_count, claimed, last_error }),
    )
}

#[inline]
fn join_record(payload: Bytes, metadata: Option<ClaimMetadata>, indexed_due: impl FnOnce() -> Millis) -> Record {
    let Some(ClaimMetadata { deadline, phase, attempts, expired_lease_count, claimed, last_error }) = metadata else {
        return Record::new(indexed_due(), payload);
    };
    let next_claim = if phase == Phase::Dead { deadline } else { indexed_due() };
    Record { deadline, next_claim, payload, phase, attempts, expired_lease_count, claimed, last_error }
}
