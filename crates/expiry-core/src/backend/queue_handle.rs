//! The layer between callers and a [`Backend`]: input validation, timeouts, metrics, batch results and closing.

use std::any::Any;
use std::fmt;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::select_all;
use futures_util::stream::BoxStream;
use tokio::sync::OnceCell;
use tokio::task::JoinError;
use tokio::task::coop::consume_budget;

use super::call_deadline::CallDeadline;
use super::check::{check_items, check_queue_name};
use super::erased::{AnyQueue, DynBackend, ErasedBackend};
use super::interface::{Backend, create_unkeyed_error};
use super::lifecycle::Lifecycle;
use super::options::CommonOptions;
use super::transition::{Op, Write, WriteResult};
use crate::metrics::{Counter, register_counter};
use crate::{
    BatchError, BatchResult, Cancelled, Capabilities, ClaimRequest, Claims, Error, Finding, Key, ListQuery, Page,
    Result, Scheduled, Settled, Settlement, Stats, TimerInfo,
};

tokio::task_local! {
    /// The queues of the worker whose handler is running in this task.
    static HANDLER_QUEUES: Arc<[QueueHandle]>;
}

/// One open queue of a [`Backend`], and the only implementation of [`ExpiryScheduler`](crate::ExpiryScheduler)'s calls.
///
/// A clone is the same handle: closing one closes both.
#[derive(Clone)]
pub struct QueueHandle(Arc<HandleState>);

struct HandleState {
    backend: Arc<DynBackend>,
    queue: AnyQueue,
    options: CommonOptions,
    lifecycle: Lifecycle,
    backend_close: OnceCell<()>,
    scheduled_counter: Counter,
    cancelled_counter: Counter,
}

impl QueueHandle {
    /// Wraps a `queue` that `backend` has opened with `options`.
    ///
    /// # Errors
    /// `InvalidInput` for invalid `options`. `Unsupported` if the queue lacks a required capability. It is then closed.
    pub async fn open<B: Backend>(backend: B, queue: B::Queue, options: CommonOptions) -> Result<Self> {
        options.check_limits()?;
        Self::new(backend, queue, options).check_capabilities().await
    }

    pub(super) fn new<B: Backend>(backend: B, queue: B::Queue, options: CommonOptions) -> Self {
        Self::from_erased(Arc::new(ErasedBackend(backend)), AnyQueue(Box::new(queue)), options)
    }

    fn from_erased(backend: Arc<DynBackend>, queue: AnyQueue, options: CommonOptions) -> Self {
        Self(Arc::new(HandleState {
            scheduled_counter: register_counter("expiry_scheduled_total", &options.queue),
            cancelled_counter: register_counter("expiry_cancelled_total", &options.queue),
            lifecycle: Lifecycle::default(),
            backend_close: OnceCell::new(),
            backend,
            queue,
            options,
        }))
    }

    async fn check_capabilities(self) -> Result<Self> {
        if let Err(error) = self.0.options.check_capabilities(self.fetch_capabilities()) {
            self.close_queue().await;
            return Err(error);
        }
        Ok(self)
    }

    /// [`ExpiryScheduler::queue`](crate::ExpiryScheduler::queue), keeping the type.
    pub async fn open_queue(&self, name: &str) -> Result<Self> {
        check_queue_name(name)?;
        let HandleState { backend, queue, options, lifecycle, .. } = &*self.0;
        let _call = lifecycle.begin_call()?;
        let queue = self.run_read(|deadline| backend.open_queue(queue, name, deadline)).await?;
        let options = CommonOptions { queue: name.to_owned(), ..options.clone() };
        Self::from_erased(backend.clone(), queue, options).check_capabilities().await
    }

    /// The options that it was opened with.
    pub fn options(&self) -> &CommonOptions {
        &self.0.options
    }

    /// The backend's state of this queue, if that is a `Q`.
    pub fn downcast_queue<Q: Any>(&self) -> Option<&Q> {
        self.0.queue.downcast_ref()
    }

    /// The deadline of a call that starts now.
    pub fn create_deadline(&self) -> CallDeadline {
        CallDeadline::from_timeout(self.0.options.timeout)
    }

    /// Fails after the handle is closed.
    pub fn check_open(&self) -> Result<()> {
        self.0.lifecycle.check_open()
    }

    pub(crate) fn fetch_capabilities(&self) -> Capabilities {
        self.0.backend.capabilities(&self.0.queue)
    }

    pub(crate) fn shares_backend_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.backend, &other.0.backend)
    }
}

/// Writes.
impl QueueHandle {
    /// It takes a closure, so that an in-process write is never copied into a future's state.
    #[inline]
    pub(crate) async fn write_timer<T: TryFrom<WriteResult, Error = Error>>(
        &self,
        create_write: impl FnOnce() -> Write,
    ) -> Result<T> {
        // An in-process write never waits, so a caller's loop would otherwise never yield.
        consume_budget().await;
        let result = match self.try_write_timer(create_write())? {
            Ok(result) => result,
            Err(writes) => {
                let mut results = self.send_writes(writes, self.create_deadline()).await;
                results.pop().expect("`send_writes` returns one result for each write")?
            }
        };
        self.count_write(result).try_into()
    }

    /// Checks `write`, and applies it if that needs no waiting. Otherwise the inner error is the batch to send.
    #[inline]
    fn try_write_timer(&self, write: Write) -> Result<Result<WriteResult, Vec<Write>>> {
        write.check_limits()?;
        self.check_open()?;
        match self.0.backend.try_write_timer(&self.0.queue, write) {
            Ok(result) => Ok(Ok(result)),
            Err(write) => self.check_supported(&write).map(|()| Err(vec![write])),
        }
    }

    pub(crate) async fn write_timers<T: TryFrom<WriteResult, Error = Error>>(
        &self,
        writes: Vec<Write>,
    ) -> BatchResult<T> {
        let check = check_items(&writes, Write::check_limits).and_then(|()| self.check_open()).and_then(|()| {
            writes.iter().find(|write| write.op.needs_lookup()).map_or(Ok(()), |write| self.check_supported(write))
        });
        check.map_err(|error| BatchError::from_rejection(error, writes.len()))?;
        let results = self.send_writes(writes, self.create_deadline()).await;
        BatchError::collect_values(results.into_iter().map(|result| self.count_write(result?).try_into()).collect())
    }

    /// Passes valid `writes` to the backend, without counting them in the metrics. Returns one result for each.
    pub async fn send_writes(&self, writes: Vec<Write>, deadline: CallDeadline) -> Vec<Result<WriteResult>> {
        let write_count = writes.len();
        match self.0.lifecycle.begin_call() {
            Ok(_call) => {
                check_result_count(self.0.backend.write_timers(&self.0.queue, writes, deadline).await, write_count)
            }
            Err(error) => vec![Err(error); write_count],
        }
    }

    /// Counts a write in the metrics, and returns its `result`. It is public for writes that bypass the handle.
    #[inline]
    pub fn count_write(&self, result: WriteResult) -> WriteResult {
        match result {
            WriteResult::Scheduled(Scheduled::Kept) | WriteResult::Cancelled(Cancelled::NotFound) => {}
            WriteResult::Scheduled(_) => self.0.scheduled_counter.increment(1),
            WriteResult::Cancelled(_) => self.0.cancelled_counter.increment(1),
            _ => {}
        }
        result
    }

    fn check_supported(&self, write: &Write) -> Result<()> {
        let call_name = match write.op {
            _ if !write.op.needs_lookup() || self.fetch_capabilities().keyed => return Ok(()),
            Op::Cancel => "cancel",
            Op::Reschedule(_) => "reschedule",
            Op::Retry => "retry",
            Op::Schedule { .. } | Op::Settle(..) => "keep_existing",
        };
        Err(create_unkeyed_error(call_name))
    }
}

/// Reads.
impl QueueHandle {
    pub(crate) async fn get_timer(&self, key: &str) -> Result<Option<TimerInfo>> {
        Key::check_limits(key)?;
        self.run_read(|deadline| self.0.backend.get_timer(&self.0.queue, key, deadline)).await
    }

    pub(crate) async fn list_timers(&self, query: ListQuery) -> Result<Page> {
        query.check_limits()?;
        self.run_read(|deadline| self.0.backend.list_timers(&self.0.queue, query, deadline)).await
    }

    pub(crate) async fn count_timers(&self) -> Result<Stats> {
        self.run_read(|deadline| self.0.backend.count_timers(&self.0.queue, deadline)).await
    }

    /// See [`Backend::count_backlog`].
    pub async fn count_backlog(&self) -> Result<Stats> {
        self.run_read(|deadline| self.0.backend.count_backlog(&self.0.queue, deadline)).await
    }

    pub(crate) async fn diagnose_queue(&self) -> Result<Vec<Finding>> {
        self.run_read(|deadline| self.0.backend.diagnose_queue(&self.0.queue, deadline)).await
    }

    async fn run_read<T, F: Future<Output = Result<T>>>(&self, read: impl FnOnce(CallDeadline) -> F) -> Result<T> {
        self.check_open()?;
        let deadline = self.create_deadline();
        match self.0.backend.has_own_read_timeout() {
            true => read(deadline).await,
            false => deadline.limit_read("a response from the store", read(deadline)).await,
        }
    }
}

/// A worker's calls.
impl QueueHandle {
    /// See [`Backend::wait_until_due`].
    pub async fn wait_until_due(&self) -> Result<()> {
        self.0.lifecycle.run_until_closed(self.0.backend.wait_until_due(&self.0.queue)).await?
    }

    /// See [`Backend::claim_timers`].
    pub async fn claim_timers(&self, request: ClaimRequest) -> Result<Claims> {
        request.check_limits()?;
        let _call = self.0.lifecycle.begin_call()?;
        self.0.backend.claim_timers(&self.0.queue, request, self.create_deadline()).await
    }

    /// See [`Backend::settle_claims`]. After the outer error, no settlement was sent.
    pub async fn settle_claims(&self, mut settlements: Vec<Settlement>) -> Result<Vec<Result<Settled>>> {
        check_items(&mut settlements, Settlement::check_and_truncate)?;
        let (_call, settlement_count) = (self.0.lifecycle.begin_call()?, settlements.len());
        let results = self.0.backend.settle_claims(&self.0.queue, settlements, self.create_deadline()).await;
        Ok(check_result_count(results, settlement_count))
    }

    pub(super) fn start_consuming(&self) {
        self.0.backend.start_consuming(&self.0.queue);
    }

    /// See [`Backend::wait_for_queues`]. Every handle must share this one's backend.
    pub(crate) async fn wait_for_queues(
        &self,
        handles: impl Iterator<Item = &Self>,
    ) -> Result<Vec<(usize, Result<()>)>> {
        let queues = handles.map(|handle| handle.check_open().map(|()| &handle.0.queue)).collect::<Result<Vec<_>>>()?;
        Ok(self.0.backend.wait_for_queues(&queues).await)
    }

    /// See [`Backend::claim_from_queues`]. Every handle must share this one's backend.
    pub(crate) fn claim_from_queues<'a>(
        &'a self,
        requests: &[(&'a Self, ClaimRequest)],
    ) -> Result<BoxStream<'a, (usize, Result<Claims>)>> {
        let calls = requests.iter().map(|(handle, _)| handle.0.lifecycle.begin_call()).collect::<Result<Vec<_>>>()?;
        let requests = requests.iter().map(|&(handle, request)| (&handle.0.queue, request)).collect();
        // The closure keeps the calls registered for as long as the stream exists.
        Ok(self.0.backend.claim_from_queues(requests, self.create_deadline()).inspect(move |_| _ = calls.len()).boxed())
    }
}

/// Closing.
impl QueueHandle {
    /// See [`ExpiryScheduler::close`](crate::ExpiryScheduler::close).
    pub(crate) async fn close_queue(&self) {
        self.0.lifecycle.request_close();
        let is_own_handler =
            HANDLER_QUEUES.try_with(|queues| queues.iter().any(|queue| Arc::ptr_eq(&queue.0, &self.0)));
        let handle = self.clone();
        let finish_close = async move {
            let HandleState { backend, queue, lifecycle, backend_close, options, .. } = &*handle.0;
            if !lifecycle.wait_for_workers().await {
                tracing::warn!(queue = options.queue, "closing, although a worker did not stop within its grace");
            }
            lifecycle.reject_new_calls();
            lifecycle.wait_for_calls(options.timeout).await;
            backend_close.get_or_init(|| backend.close_queue(queue, handle.create_deadline())).await;
        };
        // In a task, it also finishes if this future is dropped, as when it is selected against a worker's `run`.
        let task = tokio::spawn(finish_close);
        if is_own_handler != Ok(true)
            && let Err(Ok(panic)) = task.await.map_err(JoinError::try_into_panic)
        {
            resume_unwind(panic);
        }
    }
}

/// Makes `close` on any of a worker's queues wait for that worker.
pub(crate) struct WorkerRegistration(Vec<QueueHandle>);

impl WorkerRegistration {
    /// `shutdown_timeout` is the longest that the worker can take to stop.
    pub fn new(handles: &[QueueHandle], shutdown_timeout: Duration) -> Result<Self> {
        let mut registration = Self(Vec::with_capacity(handles.len()));
        for handle in handles {
            handle.0.lifecycle.add_worker(shutdown_timeout)?;
            registration.0.push(handle.clone());
            handle.start_consuming();
        }
        Ok(registration)
    }

    pub async fn wait_for_close_request(&self) {
        select_all(self.0.iter().map(|handle| Box::pin(handle.0.lifecycle.wait_for_close_request()))).await;
    }

    /// Marks `task` as one that runs handlers for `handles`, so that `close` in it does not wait for itself.
    pub fn mark_handler_task<F: Future>(handles: Arc<[QueueHandle]>, task: F) -> impl Future<Output = F::Output> {
        HANDLER_QUEUES.scope(handles, task)
    }
}

impl Drop for WorkerRegistration {
    fn drop(&mut self) {
        for QueueHandle(state) in &self.0 {
            state.lifecycle.remove_worker(|| state.backend.stop_consuming(&state.queue));
        }
    }
}

fn check_result_count<T: Clone>(results: Vec<Result<T>>, expected: usize) -> Vec<Result<T>> {
    if results.len() == expected {
        return results;
    }
    let error =
        Error::outcome_unknown(format_args!("the backend returned {} results for {expected} items", results.len()));
    vec![Err(error); expected]
}

impl fmt::Debug for QueueHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.queue.0.fmt(f)
    }
}
