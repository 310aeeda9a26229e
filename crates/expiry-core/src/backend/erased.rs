//! Erases a backend's queue type, so that handles and workers need no type parameter.

use std::any::Any;
use std::fmt::Debug;

use async_trait::async_trait;
use futures_util::stream::BoxStream;

use super::call_deadline::CallDeadline;
use super::interface::Backend;
use super::transition::{Write, WriteResult};
use crate::{
    Capabilities, ClaimRequest, Claims, Finding, ListQuery, Page, Result, Settled, Settlement, Stats, TimerInfo,
};

pub(super) type DynBackend = dyn Backend<Queue = AnyQueue>;

#[derive(Debug)]
pub(super) struct AnyQueue(pub Box<dyn QueueState>);

pub(super) trait QueueState: Any + Debug + Send + Sync {}

impl<Q: Any + Debug + Send + Sync> QueueState for Q {}

impl AnyQueue {
    #[inline]
    pub fn downcast_ref<Q: Any>(&self) -> Option<&Q> {
        (&*self.0 as &dyn Any).downcast_ref()
    }

    #[inline]
    fn as_typed<Q: Any>(&self) -> &Q {
        self.downcast_ref().expect("a queue is passed only to the backend that opened it")
    }
}

pub(super) struct ErasedBackend<B>(pub B);

#[async_trait]
impl<B: Backend> Backend for ErasedBackend<B> {
    type Queue = AnyQueue;

    fn capabilities(&self, queue: &AnyQueue) -> Capabilities {
        self.0.capabilities(queue.as_typed())
    }

    fn has_own_read_timeout(&self) -> bool {
        self.0.has_own_read_timeout()
    }

    async fn open_queue(&self, parent: &AnyQueue, name: &str, deadline: CallDeadline) -> Result<AnyQueue> {
        Ok(AnyQueue(Box::new(self.0.open_queue(parent.as_typed(), name, deadline).await?)))
    }

    async fn close_queue(&self, queue: &AnyQueue, deadline: CallDeadline) {
        self.0.close_queue(queue.as_typed(), deadline).await;
    }

    async fn write_timers(
        &self,
        queue: &AnyQueue,
        writes: Vec<Write>,
        deadline: CallDeadline,
    ) -> Vec<Result<WriteResult>> {
        self.0.write_timers(queue.as_typed(), writes, deadline).await
    }

    fn try_write_timer(&self, queue: &AnyQueue, write: Write) -> Result<WriteResult, Write> {
        self.0.try_write_timer(queue.as_typed(), write)
    }

    async fn wait_until_due(&self, queue: &AnyQueue) -> Result<()> {
        self.0.wait_until_due(queue.as_typed()).await
    }

    async fn claim_timers(&self, queue: &AnyQueue, request: ClaimRequest, deadline: CallDeadline) -> Result<Claims> {
        self.0.claim_timers(queue.as_typed(), request, deadline).await
    }

    async fn settle_claims(
        &self,
        queue: &AnyQueue,
        settlements: Vec<Settlement>,
        deadline: CallDeadline,
    ) -> Vec<Result<Settled>> {
        self.0.settle_claims(queue.as_typed(), settlements, deadline).await
    }

    async fn wait_for_queues(&self, queues: &[&AnyQueue]) -> Vec<(usize, Result<()>)> {
        let queues: Vec<_> = queues.iter().map(|queue| queue.as_typed()).collect();
        self.0.wait_for_queues(&queues).await
    }

    fn claim_from_queues<'a>(
        &'a self,
        requests: Vec<(&'a AnyQueue, ClaimRequest)>,
        deadline: CallDeadline,
    ) -> BoxStream<'a, (usize, Result<Claims>)> {
        let requests = requests.into_iter().map(|(queue, request)| (queue.as_typed(), request));
        self.0.claim_from_queues(requests.collect(), deadline)
    }

    fn start_consuming(&self, queue: &AnyQueue) {
        self.0.start_consuming(queue.as_typed());
    }

    fn stop_consuming(&self, queue: &AnyQueue) {
        self.0.stop_consuming(queue.as_typed());
    }

    async fn get_timer(&self, queue: &AnyQueue, key: &str, deadline: CallDeadline) -> Result<Option<TimerInfo>> {
        self.0.get_timer(queue.as_typed(), key, deadline).await
    }

    async fn list_timers(&self, queue: &AnyQueue, query: ListQuery, deadline: CallDeadline) -> Result<Page> {
        self.0.list_timers(queue.as_typed(), query, deadline).await
    }

    async fn count_timers(&self, queue: &AnyQueue, deadline: CallDeadline) -> Result<Stats> {
        self.0.count_timers(queue.as_typed(), deadline).await
    }

    async fn count_backlog(&self, queue: &AnyQueue, deadline: CallDeadline) -> Result<Stats> {
        self.0.count_backlog(queue.as_typed(), deadline).await
    }

    async fn diagnose_queue(&self, queue: &AnyQueue, deadline: CallDeadline) -> Result<Vec<Finding>> {
        self.0.diagnose_queue(queue.as_typed(), deadline).await
    }
}
