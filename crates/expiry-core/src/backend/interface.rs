use std::fmt::Debug;

use async_trait::async_trait;
use futures_util::stream::{BoxStream, FuturesUnordered};
use futures_util::{FutureExt, StreamExt};

use super::call_deadline::CallDeadline;
use super::transition::{Write, WriteResult};
use crate::{
    Capabilities, ClaimRequest, Claims, Error, Finding, ListQuery, Page, Result, Settled, Settlement, Stats, TimerInfo,
};

/// One set of connections to a store, and the queues that are open on it.
///
/// [`QueueHandle`](super::QueueHandle) calls it with valid input only, and starts no call on a queue after it has begun
/// to close that queue. Any call's future may be dropped.
///
/// # Timeouts
/// A write, a claim and a settlement must return by their `deadline`, because only the backend knows whether they were
/// sent. The caller drops a read or `open_queue` at its deadline.
#[async_trait]
pub trait Backend: Send + Sync + 'static {
    /// The state of one open queue. Its `Debug` output must contain no password.
    type Queue: Debug + Send + Sync + 'static;

    /// What this queue, as deployed, can promise.
    fn capabilities(&self, queue: &Self::Queue) -> Capabilities;

    /// Whether the backend limits the duration of its reads and of `open_queue` itself, so that the caller must not.
    fn has_own_read_timeout(&self) -> bool {
        false
    }

    /// Opens the queue `name` on the connections of `parent`.
    async fn open_queue(&self, parent: &Self::Queue, name: &str, deadline: CallDeadline) -> Result<Self::Queue>;

    /// Called once, after the queue's last write has returned or timed out. Connections that another queue uses must
    /// stay open.
    async fn close_queue(&self, _queue: &Self::Queue, _deadline: CallDeadline) {}

    /// Applies each write as [`apply_op`](super::transition::apply_op) would, and returns their results in order.
    ///
    /// Writes to one key take effect in order. A backend that sends many writes in parts can
    /// [renew](CallDeadline::renew_for_next_part) the deadline for each part.
    async fn write_timers(
        &self,
        queue: &Self::Queue,
        writes: Vec<Write>,
        deadline: CallDeadline,
    ) -> Vec<Result<WriteResult>>;

    /// Applies one write without waiting, or returns it. This saves an in-process backend a clock reading and three
    /// allocations for each call.
    fn try_write_timer(&self, _queue: &Self::Queue, write: Write) -> Result<WriteResult, Write> {
        Err(write)
    }

    /// Waits until a claim may find a timer, which a write, a settlement, a deadline or a lease expiry can cause.
    ///
    /// It leases nothing. If a timer is due it must return without waiting, because a worker drops it and calls it
    /// again whenever another queue has a due timer.
    async fn wait_until_due(&self, queue: &Self::Queue) -> Result<()>;

    /// Applies [`claim_record`](super::transition::claim_record) to due timers, oldest first within a shard. It does not
    /// wait for a timer to become due. If it is dropped, its timers are claimable again when their leases expire.
    async fn claim_timers(&self, queue: &Self::Queue, request: ClaimRequest, deadline: CallDeadline) -> Result<Claims>;

    /// Ends or extends claims, and returns the results in order. A stale token changes nothing.
    async fn settle_claims(
        &self,
        queue: &Self::Queue,
        settlements: Vec<Settlement>,
        deadline: CallDeadline,
    ) -> Vec<Result<Settled>> {
        let results = self.write_timers(queue, settlements.into_iter().map(Write::from).collect(), deadline).await;
        results.into_iter().map(|result| result?.try_into()).collect()
    }

    /// [`wait_until_due`](Self::wait_until_due) for any of `queues`. Returns the index and result of each wait that ended.
    ///
    /// A worker calls this and [`claim_from_queues`](Self::claim_from_queues). Override them to serve all its queues in
    /// one request.
    async fn wait_for_queues(&self, queues: &[&Self::Queue]) -> Vec<(usize, Result<()>)> {
        let wait = |index: usize| async move { (index, self.wait_until_due(queues[index]).await) };
        let waits: FuturesUnordered<_> = (0..queues.len()).map(wait).collect();
        waits.ready_chunks(queues.len().max(1)).next().await.unwrap_or_default()
    }

    /// [`claim_timers`](Self::claim_timers) for each request. Yields each request's index and result when it is known,
    /// so that a slow queue does not delay the timers that were leased from the others.
    fn claim_from_queues<'a>(
        &'a self,
        requests: Vec<(&'a Self::Queue, ClaimRequest)>,
        deadline: CallDeadline,
    ) -> BoxStream<'a, (usize, Result<Claims>)> {
        let claim =
            |(index, (queue, request))| self.claim_timers(queue, request, deadline).map(move |result| (index, result));
        requests.into_iter().enumerate().map(claim).collect::<FuturesUnordered<_>>().boxed()
    }

    /// Called when a worker starts on `queue`, perhaps more than once. It must not block.
    fn start_consuming(&self, _queue: &Self::Queue) {}

    /// Called when the last worker on `queue` has stopped. A backend that assigns timers to this process, as a consumer
    /// group does, releases them until the next claim. It must not block.
    fn stop_consuming(&self, _queue: &Self::Queue) {}

    /// See [`ExpiryScheduler::get`](crate::ExpiryScheduler::get). A keyed backend must implement this and the next two.
    async fn get_timer(&self, _queue: &Self::Queue, _key: &str, _deadline: CallDeadline) -> Result<Option<TimerInfo>> {
        Err(create_unkeyed_error("get"))
    }

    /// See [`ExpiryScheduler::list`](crate::ExpiryScheduler::list).
    async fn list_timers(&self, _queue: &Self::Queue, _query: ListQuery, _deadline: CallDeadline) -> Result<Page> {
        Err(create_unkeyed_error("list"))
    }

    /// See [`ExpiryScheduler::stats`](crate::ExpiryScheduler::stats).
    async fn count_timers(&self, _queue: &Self::Queue, _deadline: CallDeadline) -> Result<Stats> {
        Err(create_unkeyed_error("stats"))
    }

    /// The counts that a worker publishes: those of the queue, or this process's share if workers partition it.
    async fn count_backlog(&self, queue: &Self::Queue, deadline: CallDeadline) -> Result<Stats> {
        self.count_timers(queue, deadline).await
    }

    /// See [`ExpiryScheduler::diagnose`](crate::ExpiryScheduler::diagnose).
    async fn diagnose_queue(&self, _queue: &Self::Queue, _deadline: CallDeadline) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }
}

pub(super) fn create_unkeyed_error(call_name: &str) -> Error {
    Error::unsupported(format_args!(
        "this backend cannot look up timers, so it has no `{call_name}`; check the order in the handler, or use a keyed \
         backend such as SQL, Redis or Kafka"
    ))
}
