//! Routes each request to the current master of its slot.
//!
//! The client library's reconnecting connections are unsuitable: one follows no failover and never times out on an
//! unresponsive server, and the other resends writes that may have run.

mod connection;
mod connection_role;
mod failure;
mod master;
mod node;
mod replica;
mod replica_set;
mod replication_info;
mod sentinels;
mod settings;
pub mod tls;
mod topology;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

pub use connection::Connection;
pub use connection_role::ConnectionRole;
use expiry_core::backend::{Backoff, CallDeadline};
use expiry_core::{Error, Result};
pub use failure::run_with_timeout;
use failure::{Failure, RetryAction};
pub use master::Master;
pub use node::Node;
use parking_lot::Mutex;
use redis::FromRedisValue;
pub use sentinels::Sentinels;
pub use settings::Settings;
use tokio::sync::OwnedMutexGuard;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout_at};
use topology::Masters;
pub use topology::Topology;

use crate::options::Options;
use crate::scripts::Request;

/// After a planned failover the old master accepts writes for about ten more seconds, and then drops them.
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// After this long without a refresh, as in an idle process, requests wait for the next one.
const MAX_TOPOLOGY_AGE: Duration = Duration::from_secs(2);
/// How often a pending request checks whether its master has been replaced.
const FAILOVER_CHECK_INTERVAL: Duration = Duration::from_millis(250);
const REDIRECT_BACKOFF: Backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(100));

/// Sends requests to the master of a slot, and rediscovers the master when it fails or the slot moves.
pub struct Router {
    topology: Topology,
    timeout: Duration,
    cache: Mutex<TopologyCache>,
    discovery_lock: Arc<tokio::sync::Mutex<()>>,
    /// Whether writes, claims and settlements wait for every replica that is up.
    pub waits_for_replicas: bool,
}

/// The master and the connection that served a request.
pub struct Origin {
    pub master: Arc<Master>,
    pub connection: Connection,
}

struct TopologyCache {
    masters: Masters,
    needs_refresh: bool,
    refreshed_at: Instant,
    /// Until this time, requests wait for the refresh that is in progress.
    refresh_deadline: Option<Instant>,
}

impl Router {
    pub fn new(topology: Topology, options: &Options, timeout: Duration) -> Arc<Self> {
        let waits_for_replicas = !matches!(topology, Topology::Standalone(_)) && options.wait_for_replicas != Some(0);
        let cache = TopologyCache {
            masters: Masters::default(),
            needs_refresh: true,
            refreshed_at: Instant::now(),
            refresh_deadline: None,
        };
        Arc::new(Self {
            topology,
            timeout,
            cache: Mutex::new(cache),
            discovery_lock: Default::default(),
            waits_for_replicas,
        })
    }

    pub fn is_cluster(&self) -> bool {
        matches!(self.topology, Topology::Cluster(_))
    }

    pub fn is_sentinel(&self) -> bool {
        matches!(self.topology, Topology::Sentinel(_))
    }

    /// Sends a `request` that is safe to repeat.
    pub async fn send_request<T: FromRedisValue>(
        self: &Arc<Self>,
        slot: u16,
        request: &Request,
        deadline: CallDeadline,
    ) -> Result<T> {
        Ok(self.send_with_origin(slot, ConnectionRole::Read, request, deadline).await?.0)
    }

    /// Also returns the connection that carried the request. A write is sent again only if it is known not to have run.
    ///
    /// Every wait before the request is sent ends before `deadline`, as `Unavailable`. The caller limits the response.
    pub async fn send_with_origin<T: FromRedisValue>(
        self: &Arc<Self>,
        slot: u16,
        role: ConnectionRole,
        request: &Request,
        deadline: CallDeadline,
    ) -> Result<(T, Origin)> {
        let send_deadline = deadline.shorten_for_step();
        let find_master = || send_deadline.limit_read("the address of the Redis master", self.find_master(slot));
        let (mut master, mut may_retry_read, mut redirect_count) =
            (find_master().await?, role == ConnectionRole::Read, 0);
        loop {
            let result = self.send_to_master(&master.node, role, request, send_deadline).await;
            let is_unavailable =
                result.as_ref().is_err_and(|failure| failure.retry_action == RetryAction::TryOtherNode);
            master.node.is_unavailable.store(is_unavailable, Ordering::Relaxed);
            let Failure { error, retry_action } = match result {
                Ok((response, connection)) => return Ok((response, Origin { master, connection })),
                Err(failure) => failure,
            };
            self.cache.lock().needs_refresh |= !matches!(retry_action, RetryAction::None | RetryAction::RetryLater);
            let may_retry = match retry_action {
                RetryAction::None | RetryAction::RetryLater => false,
                RetryAction::Reconnect => std::mem::take(&mut may_retry_read),
                RetryAction::TryOtherNode | RetryAction::FollowRedirect => true,
            };
            let mut retry_delay = Duration::ZERO;
            if retry_action == RetryAction::FollowRedirect {
                redirect_count += 1;
                retry_delay = REDIRECT_BACKOFF.compute_delay(redirect_count);
            }
            if !may_retry || send_deadline.remaining_time() <= retry_delay {
                return Err(error);
            }
            if !retry_delay.is_zero() {
                sleep(retry_delay).await;
            }
            let failed_master = std::mem::replace(&mut master, find_master().await?);
            if retry_action == RetryAction::TryOtherNode && Arc::ptr_eq(&failed_master, &master) {
                return Err(error);
            }
        }
    }

    async fn send_to_master<T: FromRedisValue>(
        self: &Arc<Self>,
        node: &Node,
        role: ConnectionRole,
        request: &Request,
        send_deadline: CallDeadline,
    ) -> Result<(T, Connection), Failure> {
        let awaited = std::fmt::from_fn(|f| write!(f, "a connection to Redis at {}", node.info().addr()));
        let connect = send_deadline.limit_read(awaited, node.get_connection(role));
        let connection =
            self.run_until_failover(node, connect).await.flatten().map_err(Failure::from_unsent_request)?;
        let response = self.run_until_failover(node, connection.send_request(request)).await;
        Ok((response.unwrap_or_else(|error| Err(Failure::from_lost_response(error, role)))?, connection))
    }

    /// Fails once `node` is no longer a master. A frozen or unreachable one closes no connection, so a request would
    /// otherwise wait for its whole timeout, and a worker would claim nothing from the new master meanwhile.
    pub async fn run_until_failover<T>(self: &Arc<Self>, node: &Node, request: impl Future<Output = T>) -> Result<T> {
        let mut request = std::pin::pin!(request);
        if matches!(self.topology, Topology::Standalone(_)) {
            return Ok(request.await);
        }
        loop {
            if let Ok(response) = tokio::time::timeout(FAILOVER_CHECK_INTERVAL, &mut request).await {
                return Ok(response);
            }
            let (mut cache, address) = (self.cache.lock(), node.info().addr());
            if cache.masters.find_by_address(address).is_none() {
                return Err(Error::unavailable(format_args!("{address} was replaced as master before it responded")));
            }
            self.start_background_refresh(&mut cache);
        }
    }

    /// Whether the master of `slot` serves the read-only `request` in time.
    pub async fn is_responsive(self: &Arc<Self>, slot: u16, request: &Request) -> bool {
        let probe = self.send_request::<redis::Value>(slot, request, CallDeadline::from_timeout(self.timeout));
        let response = tokio::time::timeout(self.timeout / 4, probe).await;
        self.cache.lock().needs_refresh |= response.is_err();
        matches!(response, Ok(Ok(_)))
    }

    /// Waits until a failover would keep what was written at `origin`, if [`Self::waits_for_replicas`]. See
    /// [`ReplicaSet::confirm_writes`](replica_set::ReplicaSet::confirm_writes) for `marker`.
    pub async fn wait_for_replicas(
        self: &Arc<Self>,
        slot: u16,
        origin: &Origin,
        marker: Option<&Request>,
        deadline: CallDeadline,
    ) -> Result<()> {
        if !self.waits_for_replicas {
            return Ok(());
        }
        let Master { node, replicas } = &*origin.master;
        // Boxed, so that it does not enlarge the future of every call to a single server.
        let confirmation =
            Box::pin(replicas.confirm_writes(node, &origin.connection, marker, compute_confirmation_timeout(deadline)));
        let result = self.run_until_failover(node, confirmation).await.flatten();
        let mut cache = self.cache.lock();
        let is_master =
            cache.masters.find_by_slot(slot).is_some_and(|master| master.node.info().addr() == node.info().addr());
        let result =
            result.and_then(|()| is_master.ok_or_else(|| Error::unavailable("another node is now the master")));
        cache.needs_refresh |= result.is_err();
        result.map_err(|error| {
            error.with_context("the master accepted the write, but a failover may lose it").into_outcome_unknown()
        })
    }

    /// The last known master of `slot`.
    pub async fn find_master(self: &Arc<Self>, slot: u16) -> Result<Arc<Master>> {
        self.refresh_if_needed().await?;
        let mut cache = self.cache.lock();
        cache.masters.find_by_slot(slot).ok_or_else(|| {
            cache.needs_refresh = true;
            Error::unavailable(format_args!("no node of the cluster serves slot {slot}"))
        })
    }

    /// Refreshes the topology, and returns every master.
    pub async fn fetch_masters(self: &Arc<Self>) -> Result<Vec<Arc<Master>>> {
        self.cache.lock().needs_refresh = true;
        self.refresh_if_needed().await?;
        Ok(self.cache.lock().masters.list_distinct())
    }

    async fn refresh_if_needed(self: &Arc<Self>) -> Result<()> {
        let (needs_refresh, deadline) = {
            let mut cache = self.cache.lock();
            if (self.waits_for_replicas || self.is_sentinel()) && !cache.needs_refresh {
                self.start_background_refresh(&mut cache);
            }
            (cache.needs_refresh, cache.refresh_deadline)
        };
        if !needs_refresh {
            if let Some(deadline) = deadline {
                // If the sentinels are unresponsive, the last known master is used.
                let _ = Box::pin(timeout_at(deadline, self.discovery_lock.lock())).await;
            }
            return Ok(());
        }
        let waiting_since = Instant::now();
        // Boxed, since it is large and rare, and would otherwise be part of every call's future.
        Box::pin(async {
            let guard = self.discovery_lock.clone().lock_owned().await;
            let is_refreshed = {
                let cache = self.cache.lock();
                cache.refreshed_at > waiting_since && !cache.masters.is_empty()
            };
            if is_refreshed {
                return Ok(());
            }
            self.spawn_refresh(guard)
                .await
                .unwrap_or_else(|error| Err(Error::unavailable(format_args!("the topology refresh stopped: {error}"))))
        })
        .await
    }

    /// Does nothing if a refresh is in progress or has just ended.
    fn start_background_refresh(self: &Arc<Self>, cache: &mut TopologyCache) {
        if cache.refreshed_at.elapsed() >= REFRESH_INTERVAL
            && let Ok(guard) = self.discovery_lock.clone().try_lock_owned()
        {
            if cache.refreshed_at.elapsed() >= MAX_TOPOLOGY_AGE {
                cache.refresh_deadline = Some(Instant::now() + self.timeout / 8);
            }
            self.spawn_refresh(guard);
        }
    }

    /// The refresh has its own task, so that it completes even if every call that waits for it times out first.
    fn spawn_refresh(self: &Arc<Self>, guard: OwnedMutexGuard<()>) -> JoinHandle<Result<()>> {
        let router = self.clone();
        tokio::spawn(async move {
            let _guard = guard;
            router.refresh_topology().await
        })
    }

    async fn refresh_topology(&self) -> Result<()> {
        let known_masters = self.cache.lock().masters.clone();
        let result = self.topology.discover_masters(&known_masters, self.timeout, self.waits_for_replicas).await;
        let mut cache = self.cache.lock();
        match result {
            Ok(masters) => cache.masters = masters,
            Err(error) if known_masters.is_empty() => return Err(error),
            // The masters may still be available while discovery fails.
            Err(error) => tracing::debug!(%error, "keeping the last known Redis masters"),
        }
        (cache.needs_refresh, cache.refreshed_at, cache.refresh_deadline) = (false, Instant::now(), None);
        Ok(())
    }
}

/// How long a write waits for replicas or the append-only file. It is at most a quarter of the timeout, because `WAIT`
/// blocks the later batches on its connection, and at least 1 ms, because `WAIT` treats 0 as no limit.
pub fn compute_confirmation_timeout(deadline: CallDeadline) -> Duration {
    deadline.shorten_for_step().remaining_time().min(deadline.timeout() / 4).max(Duration::from_millis(1))
}

/// Keeps one of each group of `items` that point to the same allocation. Does not preserve their order.
pub fn remove_duplicates<T>(mut items: Vec<Arc<T>>) -> Vec<Arc<T>> {
    items.sort_by_key(Arc::as_ptr);
    items.dedup_by(|a, b| Arc::ptr_eq(a, b));
    items
}
