//! A backend that forwards each call to another handle.

use std::fmt::Debug;
use std::marker::PhantomData;

use async_trait::async_trait;

use super::call_deadline::CallDeadline;
use super::interface::Backend;
use super::options::CommonOptions;
use super::queue_handle::{QueueHandle, WorkerRegistration};
use super::transition::{Op, Write, WriteResult};
use crate::{
    Capabilities, ClaimRequest, Claims, Finding, ListQuery, Page, Result, Settled, Settlement, Stats, TimerInfo,
};

/// A kind of call on a scheduler.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// `schedule` and `schedule_many`.
    Schedule,
    /// `cancel` and `cancel_many`.
    Cancel,
    /// `reschedule`.
    Reschedule,
    /// `retry`.
    Retry,
    /// `get`, `list`, `stats` and `diagnose`.
    Read,
    /// A worker's claim.
    Claim,
    /// A worker's outcome or lease renewal.
    Settle,
}

/// Intercepts one queue's calls on their way to another handle, to connect it, to inject errors or to record them.
#[async_trait]
pub trait Proxy: Debug + Send + Sync + Sized + 'static {
    /// The handle that receives the calls, if there is one yet.
    fn target(&self) -> Option<&QueueHandle>;

    /// The capabilities of the target.
    fn capabilities(&self) -> Capabilities;

    /// Returns the target for one call, or the error with which that call fails before it is sent.
    async fn resolve_target(&self, operation: Operation, deadline: CallDeadline) -> Result<&QueueHandle>;

    /// Returns the proxy of the queue `name`.
    async fn open_queue(&self, name: &str) -> Result<Self>;

    /// Called once, after the target is closed.
    async fn release_resources(&self) {}

    /// Forwards writes.
    async fn forward_writes(
        &self,
        target: &QueueHandle,
        writes: Vec<Write>,
        deadline: CallDeadline,
    ) -> Vec<Result<WriteResult>> {
        target.send_writes(writes, deadline).await
    }

    /// Forwards a claim.
    async fn forward_claim(&self, target: &QueueHandle, request: ClaimRequest) -> Result<Claims> {
        target.claim_timers(request).await
    }

    /// Forwards settlements.
    async fn forward_settlements(
        &self,
        target: &QueueHandle,
        settlements: Vec<Settlement>,
    ) -> Result<Vec<Result<Settled>>> {
        target.settle_claims(settlements).await
    }
}

/// Creates a handle whose calls pass through `proxy`. Closing it closes the target.
pub fn create_proxy_handle<P: Proxy>(proxy: P, options: CommonOptions) -> QueueHandle {
    // The target checks the required capabilities, which are unknown until there is one.
    QueueHandle::new(
        ProxyBackend::<P>(PhantomData),
        proxy,
        CommonOptions { required_capabilities: Vec::new(), ..options },
    )
}

struct ProxyBackend<P>(PhantomData<P>);

#[async_trait]
impl<P: Proxy> Backend for ProxyBackend<P> {
    type Queue = P;

    fn capabilities(&self, proxy: &P) -> Capabilities {
        proxy.capabilities()
    }

    fn has_own_read_timeout(&self) -> bool {
        true
    }

    async fn open_queue(&self, parent: &P, name: &str, _: CallDeadline) -> Result<P> {
        parent.open_queue(name).await
    }

    async fn close_queue(&self, proxy: &P, _: CallDeadline) {
        if let Some(target) = proxy.target() {
            target.close_queue().await;
        }
        proxy.release_resources().await;
    }

    async fn write_timers(&self, proxy: &P, writes: Vec<Write>, deadline: CallDeadline) -> Vec<Result<WriteResult>> {
        // The writes of one call are all of one kind.
        let operation = match writes.first().map(|write| &write.op) {
            None => return Vec::new(),
            Some(Op::Schedule { .. }) => Operation::Schedule,
            Some(Op::Cancel) => Operation::Cancel,
            Some(Op::Reschedule(_)) => Operation::Reschedule,
            Some(Op::Retry) => Operation::Retry,
            Some(Op::Settle(..)) => Operation::Settle,
        };
        match proxy.resolve_target(operation, deadline).await {
            Ok(target) => proxy.forward_writes(target, writes, deadline).await,
            Err(error) => vec![Err(error); writes.len()],
        }
    }

    async fn wait_until_due(&self, proxy: &P) -> Result<()> {
        // Without a target, the claim that follows creates it or reports why it cannot.
        let Some(target) = proxy.target() else { return Ok(()) };
        // Not in `start_consuming`, when there may be no target yet.
        target.start_consuming();
        target.wait_until_due().await
    }

    async fn claim_timers(&self, proxy: &P, request: ClaimRequest, deadline: CallDeadline) -> Result<Claims> {
        proxy.forward_claim(proxy.resolve_target(Operation::Claim, deadline).await?, request).await
    }

    async fn settle_claims(
        &self,
        proxy: &P,
        settlements: Vec<Settlement>,
        deadline: CallDeadline,
    ) -> Vec<Result<Settled>> {
        let settlement_count = settlements.len();
        let results = match proxy.resolve_target(Operation::Settle, deadline).await {
            Ok(target) => proxy.forward_settlements(target, settlements).await,
            Err(error) => Err(error),
        };
        results.unwrap_or_else(|error| vec![Err(error); settlement_count])
    }

    fn stop_consuming(&self, proxy: &P) {
        // The end of a registration stops consuming unless the target has workers of its own.
        drop(proxy.target().map(|target| WorkerRegistration::new(std::slice::from_ref(target), Default::default())));
    }

    async fn get_timer(&self, proxy: &P, key: &str, deadline: CallDeadline) -> Result<Option<TimerInfo>> {
        proxy.resolve_target(Operation::Read, deadline).await?.get_timer(key).await
    }

    async fn list_timers(&self, proxy: &P, query: ListQuery, deadline: CallDeadline) -> Result<Page> {
        proxy.resolve_target(Operation::Read, deadline).await?.list_timers(query).await
    }

    async fn count_timers(&self, proxy: &P, deadline: CallDeadline) -> Result<Stats> {
        proxy.resolve_target(Operation::Read, deadline).await?.count_timers().await
    }

    async fn count_backlog(&self, proxy: &P, deadline: CallDeadline) -> Result<Stats> {
        proxy.resolve_target(Operation::Read, deadline).await?.count_backlog().await
    }

    async fn diagnose_queue(&self, proxy: &P, deadline: CallDeadline) -> Result<Vec<Finding>> {
        proxy.resolve_target(Operation::Read, deadline).await?.diagnose_queue().await
    }
}
