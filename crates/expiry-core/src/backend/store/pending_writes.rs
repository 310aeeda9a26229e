//! Selects the writes of each batch. It reads no clock and never waits.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use foldhash::{HashSet, HashSetExt};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::Batching;
use crate::Result;
use crate::backend::{CallDeadline, Write, WriteResult};

/// Returns a write's result to its caller.
pub(super) struct ResponseHandle {
    pub deadline: CallDeadline,
    pub sender: oneshot::Sender<Result<WriteResult>>,
    /// Its share of `MAX_PENDING_BYTES`, released with its result.
    pub _permit: OwnedSemaphorePermit,
}

pub(super) type Entry = (Write, ResponseHandle);

#[derive(Default)]
pub(super) struct PendingWrites {
    waiting: VecDeque<Entry>,
    /// Hashes of the keys that were taken and have no result yet. A collision only delays a write by one batch.
    in_flight: HashSet<u64>,
    hasher: RandomState,
}

impl PendingWrites {
    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    /// Keeps the writes in the order in which their calls time out.
    pub fn push(&mut self, entry: Entry) {
        let later_count = self
            .waiting
            .iter()
            .rev()
            .take_while(|(_, response)| response.deadline.expires_at() > entry.1.deadline.expires_at())
            .count();
        self.waiting.insert(self.waiting.len() - later_count, entry);
    }

    /// Takes the oldest writes that fit in a batch, skipping any whose key is in flight.
    pub fn take_batch(&mut self, limits: &Batching) -> Vec<Entry> {
        let mut batch = Vec::with_capacity(self.waiting.len().min(limits.max_writes));
        let mut skipped = Vec::new();
        let mut bytes = 0;
        while batch.len() < limits.max_writes
            && bytes < limits.max_bytes
            && let Some(entry) = self.waiting.pop_front()
        {
            if self.in_flight.insert(self.hasher.hash_one(&entry.0.key)) {
                bytes += entry.0.data_bytes();
                batch.push(entry);
            } else {
                skipped.push(entry);
            }
        }
        skipped.into_iter().rev().for_each(|entry| self.waiting.push_front(entry));
        batch
    }

    /// Removes the write whose call times out first, if it satisfies `condition`.
    pub fn pop_if(&mut self, condition: impl FnOnce(&ResponseHandle) -> bool) -> Option<Entry> {
        self.waiting.pop_front_if(|(_, response)| condition(response))
    }

    /// Allows later writes to these keys to be sent.
    pub fn release_keys<'a>(&mut self, finished: impl Iterator<Item = &'a Write>) {
        for write in finished {
            self.in_flight.remove(&self.hasher.hash_one(&write.key));
        }
        if self.in_flight.is_empty() && self.waiting.is_empty() && self.waiting.capacity() > 4096 {
            (self.waiting, self.in_flight) = (VecDeque::new(), HashSet::new());
        }
    }
}
