//! The transitions that only a partition's owner makes: claims, settlements and compaction. Their output is batches.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use expiry_core::backend::transition::{self, Op, Record, WriteResult};
use expiry_core::backend::{Head, Millis, SlotId, TimerSet};
use expiry_core::{Cancelled, Claim, ClaimRequest, Key, Rescheduled, Retried, Scheduled, Settled, Stats, Token};
use expiry_wheel::Wheel;

use super::{PartitionState, TimerStore};
use crate::format::state::{BatchWriter, Change, Header};

/// The log may exceed twice the size of its timers by this much, so that a small queue is rarely compacted.
const COMPACTION_SLACK_BYTES: u64 = 32 * 1024;
/// The slots that one call counts, which takes about half a millisecond.
const COUNT_STEP_SLOTS: SlotId = 16 * 1024;

/// A record for the state topic.
pub struct Batch {
    pub header: Header,
    pub value: Vec<u8>,
}

pub struct OwnedTimers {
    set: TimerSet<Wheel>,
    /// The encoded size of every timer.
    live_bytes: u64,
    open_batch: BatchWriter,
    closed_batches: VecDeque<Batch>,
    compaction: Option<Compaction>,
    is_compaction_requested: bool,
    /// Every command that was acknowledged before this time has been applied.
    barrier_time: Millis,
}

/// A pass that writes every timer again, between other batches. After it, no earlier record is needed.
struct Compaction {
    /// `None` once every timer is in a batch.
    next_id: Option<SlotId>,
    /// The offset of its first batch, and the size of the log before that.
    start: Option<(i64, u64)>,
}

impl OwnedTimers {
    pub fn new(now: Millis) -> Self {
        Self {
            set: TimerSet::new(now),
            live_bytes: 0,
            open_batch: BatchWriter::default(),
            closed_batches: VecDeque::new(),
            compaction: None,
            is_compaction_requested: false,
            barrier_time: Millis(0),
        }
    }

    fn update_timer<T>(&mut self, key: Key, update: impl FnOnce(&mut Option<Record>, &mut BatchWriter) -> T) -> T {
        let key_bytes = key.len();
        let get_size = |slot: &Option<Record>| slot.as_ref().map_or(0, |r| BatchWriter::estimate_size(key_bytes, r));
        self.set.update_record(key, |slot| {
            self.live_bytes -= get_size(slot);
            let result = update(slot, &mut self.open_batch);
            self.live_bytes += get_size(slot);
            result
        })
    }

    fn close_batch(&mut self, header: &Header) {
        self.closed_batches.push_back(Batch { header: *header, value: self.open_batch.finish_record(*header) });
    }

    fn close_batch_if_full(&mut self, header: &Header) {
        if self.open_batch.is_full() {
            self.close_batch(header);
        }
    }
}

impl TimerStore for OwnedTimers {
    fn restore_timer(&mut self, key: Key, change: Change) {
        self.update_timer(key, |slot, _| change.apply_to(slot));
    }

    fn apply_op(&mut self, key: Key, op: Op, now: SystemTime, header: &Header) -> WriteResult {
        let result = self.update_timer(key.clone(), |slot, batch| {
            let result = transition::apply_op(slot, op, || now);
            match (result, slot.as_ref()) {
                (
                    WriteResult::Scheduled(Scheduled::Kept)
                    | WriteResult::Cancelled(Cancelled::NotFound)
                    | WriteResult::Rescheduled(Rescheduled::NotFound | Rescheduled::TooLate)
                    | WriteResult::Retried(Retried::NotFound | Retried::NotDead)
                    | WriteResult::Settled(Settled::Stale),
                    _,
                ) => {}
                (WriteResult::Scheduled(_), Some(record)) => batch.push_put(&key, record),
                (_, record) => batch.push_update(&key, record),
            }
            result
        });
        self.close_batch_if_full(header);
        result
    }
}

/// The results of claims and settlements are valid only after every batch has been committed. If a commit fails, the
/// state is ahead of the state topic and must be dropped.
impl PartitionState<OwnedTimers> {
    /// Starts this process's ownership, after a replay up to its takeover at offset `epoch`.
    pub fn begin_epoch(&mut self, epoch: i64) {
        (self.header.epoch, self.stored_header.epoch) = (epoch, epoch);
    }

    pub fn timer_count(&self) -> usize {
        self.timers.set.len()
    }

    pub fn get_head(&mut self, now: Millis) -> Head {
        if now < self.timers.barrier_time {
            // The clock was set back, so a cancel can again be acknowledged before `barrier_time`.
            self.timers.barrier_time = Millis(0);
        }
        self.timers.set.find_head(now)
    }

    /// Counts at most [`COUNT_STEP_SLOTS`] slots from `first_id`, and returns the id at which to continue.
    pub fn count_timers(&self, first_id: SlotId, now: Millis) -> (Stats, Option<SlotId>) {
        let (mut stats, set) = (Stats::default(), &self.timers.set);
        let end_id = set.ids().end.min(first_id.saturating_add(COUNT_STEP_SLOTS));
        (first_id..end_id)
            .filter_map(|id| set.get_by_id(id))
            .for_each(|(_, record)| record.add_to_stats(&mut stats, now));
        (stats, (end_id < set.ids().end).then_some(end_id))
    }

    /// Whether the oldest due timer came due after the last barrier, so that it cannot be claimed yet.
    pub fn needs_barrier(&mut self, now: Millis) -> bool {
        self.find_due_timer(now).is_some_and(|(_, due_time)| due_time > self.timers.barrier_time)
    }

    /// Records that every command that was acknowledged before `time` has been applied.
    pub fn record_barrier(&mut self, time: Millis) {
        self.timers.barrier_time = time;
    }

    /// Leases timers that were due at the last barrier, until their payloads reach `max_bytes`.
    pub fn claim_timers(&mut self, request: ClaimRequest, max_bytes: usize, token: Token, now: Millis) -> Vec<Claim> {
        let (mut claims, mut total_bytes) = (Vec::new(), 0);
        while claims.len() < request.limit
            && total_bytes < max_bytes
            && let Some((id, due_time)) = self.find_due_timer(now)
            && due_time <= self.timers.barrier_time
            && let Some(key) = self.timers.set.get_by_id(id).map(|(key, _)| key.clone())
        {
            // The claim is made as of the barrier, but its lease is measured from `now`.
            let barrier_time = self.timers.barrier_time;
            let lease = request.lease + Duration::from_millis(now.0 - barrier_time.0);
            self.timers.update_timer(key.clone(), |slot, batch| {
                let claim = transition::claim_record(slot, &key, token, lease, barrier_time);
                total_bytes += claim.as_ref().map_or(0, |claim| claim.payload.len());
                claims.extend(claim);
                batch.push_update(&key, slot.as_ref());
            });
            self.timers.close_batch_if_full(&self.header);
        }
        claims
    }

    /// Applies an [`Op::Settle`] of this process.
    pub fn apply_settlement(&mut self, key: Key, op: Op, now: SystemTime) -> expiry_core::Result<Settled> {
        self.timers.apply_op(key, op, now, &self.header).try_into()
    }

    /// Closes the open batch if a timer has changed.
    pub fn flush_changes(&mut self) {
        if !self.timers.open_batch.is_empty() {
            self.close_batch();
        }
    }

    /// Closes the open batch if a timer or the position in the command topic has changed.
    pub fn flush_checkpoint(&mut self) {
        if self.header == self.stored_header { self.flush_changes() } else { self.close_batch() }
    }

    /// Closes the open batch, even if it is empty.
    pub fn close_batch(&mut self) {
        self.timers.close_batch(&self.header);
    }

    /// Removes the oldest closed batch. The caller must commit it, and then call [`Self::record_commit`].
    pub fn pop_batch(&mut self) -> Option<Batch> {
        self.timers.closed_batches.pop_front()
    }

    /// Records that `batch` is stored at `offset` and is not void. It may close another batch.
    pub fn record_commit(&mut self, batch: &Batch, offset: i64) {
        let previous_bytes = self.log_bytes;
        (self.stored_header, self.log_bytes) = (batch.header, previous_bytes + batch.value.len() as u64);
        let Some(compaction) = &mut self.timers.compaction else { return };
        let (base, obsolete_bytes) = *compaction.start.get_or_insert((offset, previous_bytes));
        // The new base is written only after the whole pass is known to be valid.
        if compaction.next_id.is_none() && self.timers.closed_batches.is_empty() {
            (self.header.base, self.timers.compaction) = (base, None);
            self.log_bytes -= obsolete_bytes;
            self.close_batch();
        }
    }

    /// Makes the next [`Self::start_compaction_if_needed`] start one, to remove an invalid record from the log.
    pub fn request_compaction(&mut self) {
        self.timers.is_compaction_requested = true;
    }

    /// Starts a compaction if most of the log is obsolete. Every closed batch must have been committed.
    pub fn start_compaction_if_needed(&mut self) {
        let is_mostly_obsolete = self.log_bytes > 2 * self.timers.live_bytes + COMPACTION_SLACK_BYTES;
        if !self.is_compacting() && (std::mem::take(&mut self.timers.is_compaction_requested) || is_mostly_obsolete) {
            self.timers.compaction = Some(Compaction { next_id: Some(0), start: None });
        }
    }

    pub fn is_compacting(&self) -> bool {
        self.timers.compaction.is_some()
    }

    /// Closes the compaction's next batch, if any. A timer that is scheduled meanwhile is in a batch of the pass too.
    pub fn advance_compaction(&mut self) {
        let OwnedTimers { set, open_batch, compaction: Some(Compaction { next_id, .. }), .. } = &mut self.timers else {
            return;
        };
        while !open_batch.is_full()
            && let Some(id) = *next_id
        {
            if let Some((key, record)) = set.get_by_id(id) {
                open_batch.push_put(key, &record);
            }
            *next_id = Some(id + 1).filter(|id| *id < set.ids().end);
        }
        self.close_batch();
    }

    fn find_due_timer(&mut self, now: Millis) -> Option<(SlotId, Millis)> {
        loop {
            match self.get_head(now) {
                Head::Due(id, due_time) => return Some((id, due_time)),
                Head::Busy => {}
                Head::NotBefore(_) | Head::Empty => return None,
            }
        }
    }
}
