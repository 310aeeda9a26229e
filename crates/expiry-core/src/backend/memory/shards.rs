//! One queue's timers, spread over several locks to reduce contention between threads.

use std::hash::BuildHasher;
use std::ops::ControlFlow;
use std::time::SystemTime;

use foldhash::quality::RandomState;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::{DeadlineIndex, Head, SlotId, TimerSet};
use crate::backend::transition::{Op, Record, Write, WriteResult};
use crate::time::Millis;
use crate::{Claim, ClaimRequest, Key, Token};

const SHARD_COUNT: usize = 16;
/// The maximum number of records that a call changes while it holds a lock.
const MAX_STEP_RECORDS: usize = 256;

pub(super) struct Shards<I> {
    shards: Box<[Padded<I>; SHARD_COUNT]>,
    hasher: RandomState,
    /// Notified when a timer becomes due before a shard's `next_wakeup`.
    pub wakeup_moved_earlier: Notify,
}

/// Keeps two shards' locks off one cache line.
#[repr(align(128))]
struct Padded<I>(Mutex<Shard<I>>);

struct Shard<I> {
    timers: TimerSet<I>,
    /// Sleeping workers wake by this time. Zero once they have been woken, so they are woken only once.
    next_wakeup: Millis,
}

/// What a worker should do next.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum NextAction {
    Claim,
    /// A time that has passed means: let other tasks run, then check again.
    CheckAt(Millis),
}

/// Where a scan continues.
#[derive(Clone, Copy, Default)]
pub(super) struct Position {
    pub shard: usize,
    pub id: SlotId,
}

impl<I: DeadlineIndex> Shards<I> {
    pub fn new(now: Millis) -> Self {
        let shard = |_| Padded(Mutex::new(Shard { timers: TimerSet::new(now), next_wakeup: Millis(0) }));
        Self {
            shards: Box::new(std::array::from_fn(shard)),
            hasher: RandomState::default(),
            wakeup_moved_earlier: Notify::new(),
        }
    }

    #[inline]
    fn find_shard(&self, key: &str) -> &Mutex<Shard<I>> {
        &self.shards[self.hasher.hash_one(key) as usize % SHARD_COUNT].0
    }

    #[inline]
    pub fn apply_write(&self, Write { key, op }: Write, now: impl FnOnce() -> SystemTime) -> WriteResult {
        let mut shard = self.find_shard(&key).lock();
        self.apply_in_shard(&mut shard, key, op, now)
    }

    /// Applies up to [`MAX_STEP_RECORDS`] of `writes`. Consecutive ones in a shard, such as a claim's settlements, share
    /// one lock acquisition.
    pub fn apply_next_writes(
        &self,
        writes: impl Iterator<Item = Write>,
        now: SystemTime,
        mut on_result: impl FnMut(WriteResult),
    ) {
        let mut guard: Option<MutexGuard<'_, Shard<I>>> = None;
        for Write { key, op } in writes.take(MAX_STEP_RECORDS) {
            let lock = self.find_shard(&key);
            guard.take_if(|shard| !std::ptr::eq(MutexGuard::mutex(shard), lock));
            on_result(self.apply_in_shard(guard.get_or_insert_with(|| lock.lock()), key, op, || now));
        }
    }

    #[inline]
    fn apply_in_shard(&self, shard: &mut Shard<I>, key: Key, op: Op, now: impl FnOnce() -> SystemTime) -> WriteResult {
        let (result, due) = shard.timers.apply_op(key, op, now);
        if due.is_some_and(|due| due < shard.next_wakeup) {
            shard.next_wakeup = Millis(0);
            self.wakeup_moved_earlier.notify_waiters();
        }
        result
    }

    pub fn is_empty(&self) -> bool {
        self.shards.iter().all(|Padded(shard)| shard.lock().timers.is_empty())
    }

    pub fn get(&self, key: &str) -> Option<Record> {
        self.find_shard(key).lock().timers.get(key)
    }

    /// Checks every shard. [`Self::wakeup_moved_earlier`] is notified if the result becomes outdated.
    pub fn plan_wakeup(&self, now: Millis) -> NextAction {
        let plan_shard_wakeup = |Padded(shard): &Padded<I>| {
            let mut shard = shard.lock();
            shard.next_wakeup = match shard.timers.find_head(now) {
                Head::Due(..) => return NextAction::Claim,
                Head::Busy => now,
                Head::NotBefore(time) => time,
                Head::Empty => Millis(u64::MAX),
            };
            NextAction::CheckAt(shard.next_wakeup)
        };
        self.shards.iter().map(plan_shard_wakeup).min().unwrap_or(NextAction::Claim)
    }

    /// Adds due timers to `claims`, oldest first over all shards. After `Continue`, call it again.
    pub fn claim_due(
        &self,
        request: ClaimRequest,
        token: Token,
        now: Millis,
        claims: &mut Vec<Claim>,
    ) -> ControlFlow<()> {
        const NONE_DUE: Millis = Millis(u64::MAX);
        let mut heads = [NONE_DUE; SHARD_COUNT];
        let mut is_busy = false;
        for (head, Padded(shard)) in heads.iter_mut().zip(&*self.shards) {
            match shard.lock().timers.find_head(now) {
                Head::Due(_, due) => *head = due,
                Head::Busy => is_busy = true,
                Head::NotBefore(_) | Head::Empty => {}
            }
        }
        let mut budget = 8 * MAX_STEP_RECORDS;
        while !is_busy && budget > 0 {
            let (index, oldest) = heads.into_iter().enumerate().min_by_key(|&(_, due)| due).unwrap_or((0, NONE_DUE));
            if oldest == NONE_DUE || claims.len() == request.limit {
                return ControlFlow::Break(());
            }
            heads[index] = NONE_DUE;
            let second_oldest = heads.into_iter().min().unwrap_or(NONE_DUE);
            let timers = &mut self.shards[index].0.lock().timers;
            for step in 0.. {
                match timers.find_head(now) {
                    Head::Due(_, due)
                        if due > second_oldest || step == MAX_STEP_RECORDS || claims.len() == request.limit =>
                    {
                        heads[index] = due;
                        break;
                    }
                    Head::Due(id, _) => claims.extend(timers.claim_record(id, token, request.lease, now)),
                    head => {
                        is_busy = head == Head::Busy;
                        break;
                    }
                }
                budget = budget.saturating_sub(1);
            }
        }
        if claims.len() == request.limit { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    /// Calls `visit` for some records, until it breaks. Returns where to continue, or `None` at the end.
    pub fn scan_records(
        &self,
        from: Position,
        mut visit: impl FnMut(&Key, Record) -> ControlFlow<()>,
    ) -> Option<Position> {
        let timers = &self.shards.get(from.shard)?.0.lock().timers;
        let end = if timers.is_empty() { 0 } else { timers.ids().end };
        for id in from.id..end {
            let stop = timers.get_by_id(id).is_some_and(|(key, record)| visit(key, record).is_break());
            if stop || (id - from.id) as usize == 4 * MAX_STEP_RECORDS {
                return Some(Position { id: id + 1, ..from });
            }
        }
        (from.shard + 1 < SHARD_COUNT).then_some(Position { shard: from.shard + 1, id: 0 })
    }
}
