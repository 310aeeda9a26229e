//! The [`Backend`] over timers in this process. It has no task of its own.

use std::collections::HashMap;
use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::task::coop::consume_budget;
use tokio::task::yield_now;

use super::DeadlineIndex;
use super::shards::{NextAction, Position, Shards};
use crate::backend::{Backend, CallDeadline, CommonOptions, QueueHandle, Write, WriteResult};
use crate::clock::sleep_at_most;
use crate::time::Millis;
use crate::{
    Capabilities, Capability, ClaimRequest, Claims, Error, ListQuery, Page, Result, Settled, Settlement, Stats,
    TimerInfo, Token,
};

/// A large call yields to other tasks after this many writes.
const WRITES_PER_YIELD: usize = 4096;

pub(crate) struct MemoryBackend<I> {
    clock: Box<dyn Fn() -> SystemTime + Send + Sync>,
    registry: Arc<QueueRegistry<I>>,
}

/// Each queue's timers, and its number of handles. A queue with neither is removed.
type QueueRegistry<I> = Mutex<HashMap<String, (Arc<Shards<I>>, usize)>>;

pub(crate) struct MemoryQueue<I: DeadlineIndex> {
    name: String,
    timers: Arc<Shards<I>>,
    registry: Arc<QueueRegistry<I>>,
}

/// Creates an empty store on `clock`, and opens a queue in it.
pub(crate) fn open_memory_queue<I: DeadlineIndex>(
    clock: impl Fn() -> SystemTime + Send + Sync + 'static,
    options: CommonOptions,
) -> QueueHandle {
    let backend = MemoryBackend::<I> { clock: Box::new(clock), registry: Arc::default() };
    let queue = backend.register_queue(&options.queue);
    QueueHandle::new(backend, queue, options)
}

impl<I: DeadlineIndex> MemoryBackend<I> {
    pub fn static_capabilities() -> Capabilities {
        Capabilities::with_all_flags(Duration::from_millis(1))
            .with_flag(Capability::Durable, false)
            .with_flag(Capability::Shared, false)
    }

    fn register_queue(&self, name: &str) -> MemoryQueue<I> {
        let (now, mut queues) = (Millis::floor(self.read_clock()), self.registry.lock());
        let (timers, handle_count) = queues.entry(name.to_owned()).or_insert_with(|| (Arc::new(Shards::new(now)), 0));
        *handle_count += 1;
        let (name, timers, registry) = (name.to_owned(), timers.clone(), self.registry.clone());
        MemoryQueue { name, timers, registry }
    }

    fn read_clock(&self) -> SystemTime {
        (self.clock)()
    }

    async fn apply_writes<T>(
        &self,
        queue: &MemoryQueue<I>,
        mut writes: impl ExactSizeIterator<Item = Write>,
        convert_result: impl Fn(WriteResult) -> T,
    ) -> Vec<T> {
        consume_budget().await;
        let mut results = Vec::with_capacity(writes.len());
        while writes.len() > 0 {
            queue
                .timers
                .apply_next_writes(&mut writes, self.read_clock(), |result| results.push(convert_result(result)));
            if results.len() % WRITES_PER_YIELD == 0 {
                yield_now().await;
            }
        }
        results
    }
}

/// Not done at `close`, because a concurrent write could then add a timer to a queue that was just removed.
impl<I: DeadlineIndex> Drop for MemoryQueue<I> {
    fn drop(&mut self) {
        let mut queues = self.registry.lock();
        if let Some((timers, handle_count)) = queues.get_mut(&self.name) {
            *handle_count -= 1;
            if *handle_count == 0 && timers.is_empty() {
                queues.remove(&self.name);
                let capacity = 4 * queues.len();
                queues.shrink_to(capacity);
            }
        }
    }
}

#[async_trait]
impl<I: DeadlineIndex> Backend for MemoryBackend<I> {
    type Queue = MemoryQueue<I>;

    fn capabilities(&self, _: &Self::Queue) -> Capabilities {
        Self::static_capabilities()
    }

    /// No read waits, so none needs tokio's timer.
    fn has_own_read_timeout(&self) -> bool {
        true
    }

    async fn open_queue(&self, _: &Self::Queue, name: &str, _: CallDeadline) -> Result<Self::Queue> {
        Ok(self.register_queue(name))
    }

    async fn write_timers(&self, queue: &Self::Queue, writes: Vec<Write>, _: CallDeadline) -> Vec<Result<WriteResult>> {
        self.apply_writes(queue, writes.into_iter(), Ok).await
    }

    #[inline]
    fn try_write_timer(&self, queue: &Self::Queue, write: Write) -> Result<WriteResult, Write> {
        Ok(queue.timers.apply_write(write, || self.read_clock()))
    }

    async fn wait_until_due(&self, queue: &Self::Queue) -> Result<()> {
        loop {
            let wakeup_moved_earlier = queue.timers.wakeup_moved_earlier.notified();
            consume_budget().await;
            let NextAction::CheckAt(time) = queue.timers.plan_wakeup(Millis::floor(self.read_clock())) else {
                return Ok(());
            };
            let delay = time.duration_since(self.read_clock());
            if delay.is_zero() {
                yield_now().await;
            } else if time > Millis::MAX {
                wakeup_moved_earlier.await;
            } else {
                tokio::select! {
                    () = wakeup_moved_earlier => {}
                    () = sleep_at_most(delay) => {}
                }
            }
        }
    }

    async fn claim_timers(&self, queue: &Self::Queue, request: ClaimRequest, _: CallDeadline) -> Result<Claims> {
        consume_budget().await;
        let (token, mut timers) = (Token::random(), Vec::new());
        loop {
            let store_time = self.read_clock();
            if queue.timers.claim_due(request, token, Millis::floor(store_time), &mut timers).is_break() {
                return Ok(Claims { timers, store_time, is_catching_up: false });
            }
            yield_now().await;
        }
    }

    async fn settle_claims(
        &self,
        queue: &Self::Queue,
        settlements: Vec<Settlement>,
        _: CallDeadline,
    ) -> Vec<Result<Settled>> {
        self.apply_writes(queue, settlements.into_iter().map(Write::from), Settled::try_from).await
    }

    async fn get_timer(&self, queue: &Self::Queue, key: &str, _: CallDeadline) -> Result<Option<TimerInfo>> {
        consume_budget().await;
        Ok(queue.timers.get(key).and_then(|record| record.to_timer_info(key.into(), Millis::floor(self.read_clock()))))
    }

    async fn list_timers(&self, queue: &Self::Queue, query: ListQuery, _: CallDeadline) -> Result<Page> {
        let now = Millis::floor(self.read_clock());
        let mut position = Some(query.cursor.as_deref().map(parse_cursor).transpose()?.unwrap_or_default());
        let mut timers = Vec::new();
        while let Some(from) = position.filter(|_| timers.len() < query.limit) {
            position = queue.timers.scan_records(from, |key, record| {
                if record.state(now).is_some_and(|state| query.is_match(key, state)) {
                    timers.extend(record.to_timer_info(key.clone(), now));
                }
                if timers.len() < query.limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            });
            consume_budget().await;
        }
        Ok(Page::new(timers, position.map(|Position { shard, id }| format!("{shard}:{id}"))))
    }

    async fn count_timers(&self, queue: &Self::Queue, _: CallDeadline) -> Result<Stats> {
        let now = Millis::floor(self.read_clock());
        let (mut stats, mut position) = (Stats::default(), Some(Position::default()));
        while let Some(from) = position {
            position = queue.timers.scan_records(from, |_, record| {
                record.add_to_stats(&mut stats, now);
                ControlFlow::Continue(())
            });
            consume_budget().await;
        }
        Ok(stats)
    }
}

fn parse_cursor(cursor: &str) -> Result<Position> {
    let parse = |(shard, id): (&str, &str)| Some(Position { shard: shard.parse().ok()?, id: id.parse().ok()? });
    cursor.split_once(':').and_then(parse).ok_or_else(|| Error::invalid_input("the cursor is not from this backend"))
}

impl<I: DeadlineIndex> fmt::Debug for MemoryQueue<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryScheduler").field("queue", &self.name).finish_non_exhaustive()
    }
}
