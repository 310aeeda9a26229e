//! The [`Backend`] over a [`Store`].

use std::collections::HashSet;
use std::fmt;
use std::marker::PhantomData;
use std::mem::DropGuard;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout, timeout_at};

use super::partitioned_writer::PartitionedWriter;
use super::unconfirmed_claims::UnconfirmedClaims;
use super::wakeup_timer::WakeupTimer;
use super::{Caller, LeaseSearch, Store, StoreClaims, StoreConfig};
use crate::backend::{Backend, CallDeadline, CommonOptions, QueueHandle, Write, WriteResult};
use crate::{
    Capabilities, ClaimRequest, Claims, Deadline, ErrorKind, Finding, ListQuery, Outcome, Page, Result, Settled,
    Settlement, Stats, TimerInfo, Token,
};

/// Creates the handle of a `store` that was opened with `options`. No task starts until there is work for it.
///
/// # Errors
/// As [`QueueHandle::open`].
pub async fn open_store<S: Store>(store: S, options: CommonOptions) -> Result<QueueHandle> {
    QueueHandle::open(StoreBackend::<S>(PhantomData), StoreQueue::new(store, &options.queue), options).await
}

/// Returns the store of `handle`, if that is an `S`, for calls that only its backend has.
pub fn get_store<S: Store>(handle: &QueueHandle) -> Option<&S> {
    handle.downcast_queue::<StoreQueue<S>>().map(|queue| &*queue.store)
}

struct StoreBackend<S>(PhantomData<S>);

struct StoreQueue<S> {
    name: String,
    store: Arc<S>,
    application_writer: PartitionedWriter<S>,
    worker_writer: PartitionedWriter<S>,
    wakeup_timer: WakeupTimer,
    /// Runs [`Store::watch_queue`] from the first wait on. `None` once the queue is closed.
    watcher: Mutex<Option<JoinSet<()>>>,
    unconfirmed_claims: UnconfirmedClaims,
}

impl<S: Store> StoreQueue<S> {
    fn new(store: S, name: &str) -> Self {
        let (StoreConfig { poll_interval, batching }, store) = (store.config(), Arc::new(store));
        let wakeup_timer = WakeupTimer::new(poll_interval);
        let create_writer = |caller| PartitionedWriter::new(store.clone(), caller, batching, wakeup_timer.clone());
        Self {
            name: name.to_owned(),
            application_writer: create_writer(Caller::Application),
            worker_writer: create_writer(Caller::Worker),
            watcher: Mutex::new(Some(JoinSet::new())),
            unconfirmed_claims: UnconfirmedClaims::default(),
            wakeup_timer,
            store,
        }
    }

    /// Releases the timers that claims leased without the caller receiving them.
    async fn release_unconfirmed_claims(&self, deadline: CallDeadline) -> Result<()> {
        let claims = self.unconfirmed_claims.list_claims();
        if claims.is_empty() {
            return Ok(());
        }
        let started_at = Instant::now();
        let tokens: Vec<_> = claims.iter().map(|claim| claim.token).collect();
        let LeaseSearch { mut leases, is_complete } =
            deadline.limit_read("a response from the store", self.store.find_leases(&tokens, deadline)).await?;
        leases.retain(|(key, token)| {
            !claims.iter().any(|claim| claim.token == *token && claim.delivered_keys.contains(key))
        });
        if leases.is_empty() {
            if is_complete {
                self.unconfirmed_claims.remove_expired_claims(started_at);
            }
            return Ok(());
        }
        let timer_count = leases.len();
        tracing::warn!(queue = self.name, timer_count, "a claim's response was lost; releasing its timers");
        self.unconfirmed_claims.reduce_limit(timer_count);
        let writes = leases.into_iter().map(|(key, token)| Settlement { key, token, outcome: Outcome::RELEASE }.into());
        // A locked row or a failing shard must not stop the claims of other timers. The writes continue without this call.
        let release = self.worker_writer.write_timers(writes, deadline.renew_for_next_part());
        if !timeout(deadline.timeout() / 8, release).await.is_ok_and(|results| results.iter().all(Result::is_ok)) {
            self.unconfirmed_claims.defer_releases(Instant::now() + deadline.timeout());
        }
        Ok(())
    }

    /// Claims from the store, and records the token if the store may have leased timers that it did not return.
    async fn claim_from_store(&self, request: ClaimRequest, deadline: CallDeadline) -> Result<StoreClaims> {
        let token = Token::random();
        // The guard also runs if this future is dropped.
        let mut lost_response = DropGuard::new(Some(HashSet::new()), |delivered_keys| {
            if let Some(delivered_keys) = delivered_keys {
                self.unconfirmed_claims.record_lost_response(token, delivered_keys, request.lease);
            }
        });
        let claim = self.store.claim_timers(request, token, deadline);
        let result = deadline.limit_write("a response from the store", claim).await;
        *lost_response = match &result {
            Ok(claims) if claims.is_partial => Some(claims.timers.iter().map(|claim| claim.key.clone()).collect()),
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => Some(HashSet::new()),
            Ok(_) | Err(_) => None,
        };
        result
    }
}

#[async_trait]
impl<S: Store> Backend for StoreBackend<S> {
    type Queue = StoreQueue<S>;

    fn capabilities(&self, queue: &Self::Queue) -> Capabilities {
        queue.store.capabilities()
    }

    async fn open_queue(&self, parent: &Self::Queue, name: &str, deadline: CallDeadline) -> Result<Self::Queue> {
        Ok(StoreQueue::new(parent.store.open_queue(name, deadline).await?, name))
    }

    async fn close_queue(&self, queue: &Self::Queue, deadline: CallDeadline) {
        if let Err(error) = queue.release_unconfirmed_claims(deadline).await {
            tracing::warn!(queue = queue.name, %error, "cannot release the timers of a claim whose response was lost");
        }
        tokio::join!(queue.application_writer.close_and_wait(), queue.worker_writer.close_and_wait());
        let watcher = queue.watcher.lock().take();
        watcher.unwrap_or_default().shutdown().await;
        if timeout_at(deadline.renew_for_next_part().expires_at(), queue.store.close_queue()).await.is_err() {
            tracing::warn!(queue = queue.name, timeout = ?deadline.timeout(), "timed out closing the store's connections");
        }
    }

    async fn write_timers(
        &self,
        queue: &Self::Queue,
        writes: Vec<Write>,
        deadline: CallDeadline,
    ) -> Vec<Result<WriteResult>> {
        queue.application_writer.write_timers(writes.into_iter(), deadline).await
    }

    async fn wait_until_due(&self, queue: &Self::Queue) -> Result<()> {
        if let Some(watcher) = queue.watcher.lock().as_mut().filter(|watcher| watcher.is_empty()) {
            let (store, wakeup_timer) = (queue.store.clone(), queue.wakeup_timer.clone());
            watcher.spawn(async move { store.watch_queue(wakeup_timer).await });
        }
        queue.wakeup_timer.wait_for_wakeup().await;
        Ok(())
    }

    async fn claim_timers(
        &self,
        queue: &Self::Queue,
        request: ClaimRequest,
        mut deadline: CallDeadline,
    ) -> Result<Claims> {
        let StoreQueue { wakeup_timer, unconfirmed_claims, .. } = queue;
        wakeup_timer.reset_to_next_poll();
        if unconfirmed_claims.is_release_due() {
            queue.release_unconfirmed_claims(deadline).await.inspect_err(|_| wakeup_timer.wake_now())?;
            // A claim that starts with little time left would lose its own response.
            deadline = deadline.renew_for_next_part();
        }
        let request = ClaimRequest { limit: unconfirmed_claims.clamp_limit(request.limit), ..request };
        let sent_at = Instant::now();
        let result = queue.claim_from_store(request, deadline).await;
        let StoreClaims { timers, store_time, next_due, .. } = result.inspect_err(|_| wakeup_timer.wake_now())?;
        unconfirmed_claims.record_response(timers.len());
        wakeup_timer.record_store_time(sent_at, store_time);
        if timers.len() >= request.limit {
            wakeup_timer.wake_now();
        } else if let Some(due_time) = next_due {
            wakeup_timer.schedule_wakeup(Deadline::At(due_time));
        }
        if !timers.is_empty() {
            wakeup_timer.schedule_wakeup(Deadline::After(request.lease));
        }
        Ok(Claims { timers, store_time, is_catching_up: false })
    }

    async fn settle_claims(
        &self,
        queue: &Self::Queue,
        settlements: Vec<Settlement>,
        deadline: CallDeadline,
    ) -> Vec<Result<Settled>> {
        let results = queue.worker_writer.write_timers(settlements.into_iter().map(Write::from), deadline).await;
        results.into_iter().map(|result| result?.try_into()).collect()
    }

    async fn get_timer(&self, queue: &Self::Queue, key: &str, deadline: CallDeadline) -> Result<Option<TimerInfo>> {
        queue.store.get_timer(key, deadline).await
    }

    async fn list_timers(&self, queue: &Self::Queue, query: ListQuery, deadline: CallDeadline) -> Result<Page> {
        queue.store.list_timers(&query, deadline).await
    }

    async fn count_timers(&self, queue: &Self::Queue, deadline: CallDeadline) -> Result<Stats> {
        queue.store.count_timers(deadline).await
    }

    async fn diagnose_queue(&self, queue: &Self::Queue, deadline: CallDeadline) -> Result<Vec<Finding>> {
        queue.store.diagnose_queue(deadline).await
    }
}

impl<S: fmt::Debug> fmt::Debug for StoreQueue<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store.fmt(f)
    }
}
