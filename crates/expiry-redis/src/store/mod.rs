//! One queue, as a [`Store`].

mod claim;
mod cursor;
mod description;
mod inspect;
mod leases;
mod operation;
mod response_limit;
mod shard_health;
mod watch;
mod write;
mod write_check;

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use expiry_core::backend::transition::WriteResult;
use expiry_core::backend::{
    Batching, CallDeadline, Caller, CommonOptions, LeaseSearch, Millis, Store, StoreClaims, StoreConfig, WakeupTimer,
    Write, WriteError, async_trait,
};
use expiry_core::{
    Capabilities, ClaimRequest, Error, Finding, ListQuery, Page, Result, Severity, Stats, TimerInfo, Token,
};
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use redis::FromRedisValue;
use response_limit::{MAX_RESPONSE_BYTES, ResponseLimit};
use shard_health::ShardHealth;
use tokio::sync::broadcast;

use crate::layout::{self, Shard};
use crate::options::Options;
use crate::scripts::{Request, create_command};
use crate::server::{ConnectionRole, Node, Router, Settings, Topology};

/// The default shard count on a cluster. It is enough for a few nodes; every claim queries every shard, so more shards
/// make an idle worker more expensive.
const DEFAULT_CLUSTER_SHARD_COUNT: u16 = 8;

/// `maxmemory-clients` counts requests as well as responses.
const MAX_BATCH_BYTES: usize = MAX_RESPONSE_BYTES;

/// The [`Store`] behind a [`RedisScheduler`](crate::RedisScheduler).
pub struct RedisStore {
    name: Arc<str>,
    shards: Vec<Shard>,
    is_cluster: bool,
    /// The value of the `queue` key when this handle was opened.
    description: String,
    /// Set once the queue is found to have another description.
    replacement_error: OnceLock<Error>,
    /// Held while a missing `queue` key is restored.
    restore_lock: tokio::sync::Mutex<()>,
    shard_health: ShardHealth,
    response_limit: ResponseLimit,
    /// `None` after `close`. The connections close when the last queue that shares the router drops it.
    router: Mutex<Option<Arc<Router>>>,
    shared: SharedState,
}

/// The state that a queue shares with the queues opened from it.
#[derive(Clone)]
struct SharedState {
    options: Options,
    timeout: Duration,
    /// Whether to create a queue that does not exist.
    create: bool,
    is_durable: bool,
    /// The address of a master that had neither an append-only file nor a replica at `connect`.
    volatile_master: Option<String>,
    /// The queue name and due time of each signal that this process sends. Its own workers receive them without
    /// pub/sub.
    signals: broadcast::Sender<(Arc<str>, Millis)>,
}

impl RedisStore {
    pub async fn connect(
        topology: Topology,
        options: Options,
        common: &CommonOptions,
        deadline: CallDeadline,
    ) -> Result<Self> {
        let router = Router::new(topology, &options, common.timeout);
        let nodes: Vec<_> = router.fetch_masters().await?.iter().map(|master| master.node.clone()).collect();
        let masters = try_join_all(nodes.iter().map(|node| Settings::read(node))).await?;
        masters.iter().try_for_each(|master| master.check_compatibility(&options, router.is_cluster()))?;
        let is_durable = masters.iter().all(|master| {
            master.is_durable(&options)
                && master.check_failover(&options, &router).is_none_or(|finding| finding.severity == Severity::Ok)
        });
        let volatile_master = masters.iter().find(|master| master.is_volatile()).map(|master| master.address.clone());
        if router.waits_for_replicas {
            try_join_all(nodes.iter().map(|node| check_wait_command(node))).await?;
        }
        let (timeout, create, signals) = (common.timeout, common.create, broadcast::Sender::new(256));
        let shared = SharedState { options, timeout, create, is_durable, volatile_master, signals };
        Self::open(router, shared, &common.queue, deadline).await
    }

    async fn open(router: Arc<Router>, shared: SharedState, queue: &str, deadline: CallDeadline) -> Result<Self> {
        let shard_count = description::open_queue(&router, &shared, queue, deadline).await?;
        Ok(Self {
            name: queue.into(),
            shards: (0..shard_count).map(|index| Shard::new(queue, index)).collect(),
            is_cluster: router.is_cluster(),
            description: layout::format_description(shard_count),
            replacement_error: OnceLock::new(),
            restore_lock: Default::default(),
            shard_health: ShardHealth::new(shard_count.into()),
            response_limit: ResponseLimit::default(),
            router: Mutex::new(Some(router)),
            shared,
        })
    }

    fn get_router(&self) -> Result<Arc<Router>> {
        self.router.lock().clone().ok_or_else(Error::closed)
    }

    async fn send_request<T: FromRedisValue>(
        &self,
        shard: &Shard,
        request: Request,
        deadline: CallDeadline,
    ) -> Result<T> {
        self.get_router()?.send_request(shard.slot, &request, deadline).await
    }

    /// One of several shards times out early enough for the call to keep the other shards' results and to continue.
    fn compute_shard_deadline(&self, deadline: CallDeadline) -> CallDeadline {
        if self.shards.len() == 1 { deadline } else { deadline.shorten_for_step().shorten_for_step() }
    }

    /// Limits `write` to `shard_deadline`. With one shard that is the call's deadline, which the core enforces.
    async fn limit_shard_write<T>(
        &self,
        shard_deadline: CallDeadline,
        write: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        if self.shards.len() == 1 {
            write.await
        } else {
            shard_deadline.limit_write("a response from a shard", write).await
        }
    }

    fn log_quarantined_records(&self, shard: &Shard, record_count: u64) {
        if record_count > 0 {
            tracing::error!(
                queue = &*self.name,
                records = record_count,
                hash = shard.quarantine,
                "quarantined unreadable records"
            );
        }
    }
}

/// Fails unless the user may run `WAIT`. Otherwise every write would be stored and then fail.
async fn check_wait_command(node: &Node) -> Result<()> {
    let response = node.send_request::<usize>(ConnectionRole::Read, &create_command("WAIT").arg((0, 1))).await;
    response.map(drop).map_err(|error| match error.is_permanent() {
        true => error.with_context("waiting for replicas needs the WAIT command; grant +wait, or set wait_replicas=0"),
        false => error,
    })
}

/// Converts the response to `TIME`.
fn decode_server_time((seconds, micros): (u64, u64)) -> SystemTime {
    SystemTime::from(Millis(seconds.saturating_mul(1000))) + Duration::from_micros(micros % 1_000_000)
}

#[async_trait]
impl Store for RedisStore {
    fn capabilities(&self) -> Capabilities {
        self.shared.options.to_capabilities(self.shared.is_durable)
    }

    fn config(&self) -> StoreConfig {
        // A script blocks the whole server, so batches are small. They overlap to keep both client and server busy.
        let batching = Batching { max_writes: 256, max_bytes: MAX_BATCH_BYTES, max_in_flight: 4, overlap_at: 32 };
        StoreConfig { poll_interval: self.shared.options.poll_interval(), batching }
    }

    fn partition_count(&self) -> usize {
        if self.is_cluster { self.shards.len() } else { 1 }
    }

    fn find_partition(&self, key: &str) -> usize {
        layout::get_shard_index(key, self.partition_count())
    }

    async fn write_batch(
        &self,
        batch: &[Write],
        caller: Caller,
        deadline: CallDeadline,
    ) -> Vec<Result<WriteResult, WriteError>> {
        self.write_to_shards(batch, caller, deadline).await
    }

    async fn claim_timers(&self, request: ClaimRequest, token: Token, deadline: CallDeadline) -> Result<StoreClaims> {
        self.claim_from_shards(request, token, deadline).await
    }

    async fn find_leases(&self, tokens: &[Token], deadline: CallDeadline) -> Result<LeaseSearch> {
        self.find_leases_in_shards(tokens, deadline).await
    }

    async fn watch_queue(&self, wakeup_timer: WakeupTimer) {
        tokio::join!(self.watch_local_signals(&wakeup_timer), self.watch_server_signals(&wakeup_timer));
    }

    async fn get_timer(&self, key: &str, deadline: CallDeadline) -> Result<Option<TimerInfo>> {
        self.read_timer(key, deadline).await
    }

    async fn list_timers(&self, query: &ListQuery, deadline: CallDeadline) -> Result<Page> {
        self.list_page(query, deadline).await
    }

    async fn count_timers(&self, deadline: CallDeadline) -> Result<Stats> {
        self.fetch_stats(deadline).await
    }

    async fn diagnose_queue(&self, deadline: CallDeadline) -> Result<Vec<Finding>> {
        self.collect_findings(deadline).await
    }

    async fn open_queue(&self, name: &str, deadline: CallDeadline) -> Result<Self> {
        Self::open(self.get_router()?, self.shared.clone(), name, deadline).await
    }

    async fn close_queue(&self) {
        self.router.lock().take();
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore")
            .field("queue", &self.name)
            .field("shards", &self.shards.len())
            .field("wake", &self.shared.options.wake)
            .finish_non_exhaustive()
    }
}
