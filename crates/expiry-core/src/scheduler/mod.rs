//! The interface of applications and operators.

mod ext;
mod lazy;
mod memory;

use std::fmt::Debug;
use std::sync::Arc;

use async_trait::async_trait;
pub use ext::ExpirySchedulerExt;
pub use lazy::create_lazy_scheduler;
pub use memory::MemoryScheduler;

use crate::backend::transition::Op;
use crate::backend::{QueueHandle, Write};
use crate::{
    BatchResult, Cancelled, Capabilities, Deadline, Finding, Key, ListQuery, Page, Rescheduled, Result, Retried,
    Scheduled, Stats, Timer, TimerInfo,
};

/// One queue of timers, at most one per key.
///
/// Every backend keeps one contract, apart from what its [`Capabilities`] state: a timer is never early and never
/// lost, the result of `cancel` is accurate, `schedule` replaces atomically, and claims are fenced.
/// [`ExpirySchedulerExt`] adds calls that take iterators or return streams.
///
/// # Errors
/// Every call has a timeout. After [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown) a write may have taken
/// effect, or may take effect later; after any other kind it has not.
///
/// A `_many` call checks every item first, and writes nothing if one is invalid. After that it is not atomic. If any
/// item fails, it returns a [`BatchError`](crate::BatchError) with each item's result.
///
/// # Cancel safety
/// If the future of a write is dropped, the write may have taken effect, or may take effect later.
#[async_trait]
pub trait ExpiryScheduler: Debug + Send + Sync {
    /// The handle that implements every call. It is for backend authors and workers.
    #[doc(hidden)]
    fn backend(&self) -> &QueueHandle;

    /// Stores the timer, replacing any other with its key unless it has [`keep_existing`](Timer::keep_existing()).
    ///
    /// The replacement of a running timer is unaffected by that run's outcome, and waits for its lease to end.
    async fn schedule(&self, timer: Timer) -> Result<Scheduled> {
        self.backend().write_timer(|| timer.into()).await
    }

    /// [`schedule`](Self::schedule) for each timer. Timers with the same key take effect in order.
    async fn schedule_many(&self, timers: Vec<Timer>) -> BatchResult<Scheduled> {
        self.backend().write_timers(timers.into_iter().map(Write::from).collect()).await
    }

    /// Removes the timer, and returns whether that was before any worker claimed it.
    async fn cancel(&self, key: &str) -> Result<Cancelled> {
        self.backend().write_timer(|| Write { key: key.into(), op: Op::Cancel }).await
    }

    /// [`cancel`](Self::cancel) for each key.
    async fn cancel_many(&self, keys: Vec<Key>) -> BatchResult<Cancelled> {
        self.backend().write_timers(keys.into_iter().map(|key| Write { key, op: Op::Cancel }).collect()).await
    }

    /// Moves a timer that was never claimed, keeping its payload. It creates nothing.
    async fn reschedule(&self, key: &str, deadline: Deadline) -> Result<Rescheduled> {
        self.backend().write_timer(|| Write { key: key.into(), op: Op::Reschedule(deadline) }).await
    }

    /// Makes a dead timer due now, with no attempt consumed.
    async fn retry(&self, key: &str) -> Result<Retried> {
        self.backend().write_timer(|| Write { key: key.into(), op: Op::Retry }).await
    }

    /// The timer with this key.
    async fn get(&self, key: &str) -> Result<Option<TimerInfo>> {
        self.backend().get_timer(key).await
    }

    /// A page of timers. Following the cursor to the end returns every timer that matched throughout.
    async fn list(&self, query: ListQuery) -> Result<Page> {
        self.backend().list_timers(query).await
    }

    /// The queue's counts. The cost may grow with the queue, so call it at most every few seconds.
    async fn stats(&self) -> Result<Stats> {
        self.backend().count_timers().await
    }

    /// Checks the server for settings that lose or delay timers.
    async fn diagnose(&self) -> Result<Vec<Finding>> {
        self.backend().diagnose_queue().await
    }

    /// Opens a queue on the same connections. A name is 1 to 64 of `A-Z`, `a-z`, `0-9`, `_` and `-`.
    async fn queue(&self, name: &str) -> Result<Arc<dyn ExpiryScheduler>> {
        Ok(Arc::new(self.backend().open_queue(name).await?))
    }

    /// The name of this queue.
    fn queue_name(&self) -> &str {
        &self.backend().options().queue
    }

    /// What this backend, as deployed, can promise.
    fn capabilities(&self) -> Capabilities {
        self.backend().fetch_capabilities()
    }

    /// Shuts this handle's workers down within their [grace](crate::Worker::grace), finishes the calls already
    /// accepted, and stops the handle's tasks. Later calls on it fail with a permanent error. Handles from
    /// [`queue`](Self::queue) stay open.
    ///
    /// In a handler of one of those workers, it starts the shutdown and returns without waiting for it.
    async fn close(&self) -> Result<()> {
        self.backend().close_queue().await;
        Ok(())
    }
}

impl ExpiryScheduler for QueueHandle {
    fn backend(&self) -> &QueueHandle {
        self
    }
}
