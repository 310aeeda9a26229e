//! Waits until every replica that a failover could promote has a master's writes.
//!
//! In the usual case that is one `WAIT`. `WAIT` returns only a count, so after a shortfall each replica is probed: a
//! promoted one means that the write will be discarded, and an unreachable one is excluded until it is back.
//!
//! A master whose replicas are all unreachable may be on the minority side of a partition. `min-replicas-to-write`
//! makes it refuse writes, but only once it has noticed, so with that setting at least one replica must acknowledge.

use std::sync::Arc;
use std::time::Duration;

use expiry_core::backend::ceil_millis;
use expiry_core::{Error, ErrorReason, Finding, Result};
use futures_util::future::join_all;
use parking_lot::Mutex;
use redis::ConnectionInfo;
use tokio::time::Instant;

use super::replica::Replica;
use super::replication_info::{ReplicaState, ReplicationInfo};
use super::{Connection, ConnectionRole, Node};
use crate::scripts::{Request, create_command};

/// How long one `WAIT` blocks before the replicas are probed.
const WAIT_TIMEOUT: Duration = Duration::from_millis(100);
/// How long the master's `INFO replication` is reused.
const MASTER_INFO_INTERVAL: Duration = Duration::from_secs(1);

/// The replicas of one master.
pub struct ReplicaSet {
    call_timeout: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    replicas: Vec<Arc<Replica>>,
    /// Whether `replicas` came from Sentinel or the cluster. Until then it holds those that the master has reported.
    is_listed: bool,
    /// Replicas that the master reports as online and the list lacks, as when a cluster node has an outdated view.
    /// They are only probed, because one server can appear under two addresses.
    unlisted_replicas: Vec<Arc<Replica>>,
    master_info: Option<(Arc<ReplicationInfo>, Instant)>,
    /// How many replicas are acknowledging. It includes unlisted ones, which could otherwise satisfy a `WAIT` in
    /// place of a promoted one.
    online_count: usize,
    /// The most replicas that the master has reported as connected.
    max_connected_count: usize,
}

impl ReplicaSet {
    pub fn new(call_timeout: Duration) -> Self {
        Self { call_timeout, state: Mutex::default() }
    }

    /// Stores the replicas that Sentinel or the cluster lists as up.
    pub fn set_listed_replicas(&self, listed: Vec<ConnectionInfo>) {
        let mut state = self.state.lock();
        let reuse_replica = |info| state.find_replica(&info).unwrap_or_else(|| Replica::new(info, self.call_timeout));
        (state.replicas, state.is_listed) = (listed.into_iter().map(reuse_replica).collect(), true);
    }

    /// Waits for the replicas of `master` to acknowledge what was written on `connection`. If the caller's request
    /// wrote nothing, `marker` is a write that makes `WAIT` cover the data that the request read.
    pub async fn confirm_writes(
        &self,
        master: &Node,
        connection: &Connection,
        marker: Option<&Request>,
        timeout: Duration,
    ) -> Result<()> {
        let deadline = Instant::now() + timeout;
        let cached_info = self.state.lock().master_info.clone();
        let mut info = match cached_info {
            Some((info, fetched_at)) if fetched_at.elapsed() < MASTER_INFO_INTERVAL => info,
            _ => self.fetch_master_info(master, connection).await?,
        };
        let (replicas, unlisted_replicas, online_count) = {
            let state = self.state.lock();
            (state.replicas.clone(), state.unlisted_replicas.clone(), state.online_count)
        };
        let mut following_count = 0;
        let excluded: Vec<_> = replicas.iter().filter(|replica| replica.is_excluded(&info)).collect();
        for state in join_all(excluded.iter().map(|replica| replica.get_recent_state(&info))).await {
            self.check_not_promoted(state, &info)?;
            following_count += usize::from(matches!(state, ReplicaState::Following { .. }));
        }
        let min_count = usize::from(info.requires_replica);
        let required_count = online_count.max(replicas.len() - excluded.len() + following_count).max(min_count);
        if required_count == 0 {
            return Ok(());
        }
        if let Some(marker) = marker {
            connection.send_request::<()>(marker).await?;
        }
        let wait = create_command("WAIT").arg((required_count, ceil_millis(WAIT_TIMEOUT)));
        let mut required_offset = None;
        loop {
            let acknowledged_count: usize = connection.send_request(&wait).await?;
            if acknowledged_count >= required_count {
                return Ok(());
            }
            if required_offset.is_none() {
                info = self.fetch_master_info(master, connection).await?;
            }
            let required_offset = *required_offset.get_or_insert(info.offset);
            let fetch_state = async |replica: &Arc<Replica>| match replica.is_excluded(&info) {
                true => replica.get_recent_state(&info).await,
                false => replica.fetch_state(&info).await,
            };
            let mut probes = Vec::new();
            for replica in replicas.iter().chain(&unlisted_replicas) {
                probes.push(fetch_state(replica));
            }
            let mut lagging_count = 0;
            for state in join_all(probes).await {
                self.check_not_promoted(state, &info)?;
                lagging_count +=
                    usize::from(matches!(state, ReplicaState::Following { offset } if offset < required_offset));
            }
            if lagging_count == 0 && acknowledged_count >= min_count {
                self.state.lock().online_count = acknowledged_count;
                return Ok(());
            }
            if Instant::now() >= deadline {
                let count = replicas.len() + unlisted_replicas.len();
                return Err(Error::unavailable(match lagging_count {
                    0 => format!("`min-replicas-to-write` is set, and no replica acknowledged it within {timeout:?}"),
                    _ => format!("{lagging_count} of {count} replicas did not acknowledge it within {timeout:?}"),
                })
                .with_reason(ErrorReason::TimedOut));
            }
        }
    }

    /// Reports whether a failover of `master` could lose acknowledged writes.
    pub async fn check_replicas(&self, master: &Node) -> Result<Finding> {
        const CHECK: &str = "replicas";
        let info = self.fetch_master_info(master, &master.get_connection(ConnectionRole::Read).await?).await?;
        let replicas = self.state.lock().replicas.clone();
        let states = join_all(replicas.iter().map(|replica| replica.fetch_state(&info))).await;
        let missing = replicas.iter().zip(states).filter(|(_, state)| !matches!(state, ReplicaState::Following { .. }));
        let addresses: Vec<_> = missing.map(|(replica, _)| replica.node.info().addr().to_string()).collect();
        Ok(if !addresses.is_empty() {
            let message =
                format!("writes are not confirmed by {}: unreachable or not replicating", addresses.join(", "));
            Finding::warning(CHECK, message, "restore the replica, and let this client log in to it")
        } else if replicas.is_empty() {
            Finding::warning(CHECK, "no replica is listed as up, so only the master has new writes", "start a replica")
        } else {
            Finding::ok(CHECK, format!("writes wait for every replica that is up: {}", replicas.len()))
        })
    }

    fn check_not_promoted(&self, replica_state: ReplicaState, master: &ReplicationInfo) -> Result<()> {
        let state = self.state.lock();
        // A frozen former master is listed as a replica, but has never connected.
        let expected_count =
            state.replicas.len().min(if master.was_promoted() { state.max_connected_count } else { usize::MAX });
        match replica_state {
            ReplicaState::Promoted => Err(Error::unavailable("a replica has been promoted to master")),
            // A frozen replica keeps its connection to the master. One that is being promoted closes it first, and then
            // blocks while it syncs its configuration file.
            ReplicaState::Stalled if master.connected_count < expected_count => {
                Err(Error::unavailable("a replica has disconnected and does not respond, so it may have been promoted"))
            }
            _ => Ok(()),
        }
    }

    async fn fetch_master_info(&self, master: &Node, connection: &Connection) -> Result<Arc<ReplicationInfo>> {
        let info = Arc::new(ReplicationInfo::parse(
            &connection.send_request::<String>(&create_command("INFO").arg("replication")).await?,
        ));
        if !info.is_master {
            return Err(Error::unavailable(format_args!("{} has become a replica", master.info().addr())));
        }
        let mut state = self.state.lock();
        (state.master_info, state.online_count) = (Some((info.clone(), Instant::now())), info.online_replicas.len());
        state.max_connected_count = state.max_connected_count.max(info.connected_count);
        let mut unlisted_replicas = Vec::new();
        for (host, port) in &info.online_replicas {
            let replica_info = master.create_peer_info(host.clone(), *port);
            if !state.replicas.iter().any(|replica| replica.node.info().addr() == replica_info.addr()) {
                let known_replica = state.find_replica(&replica_info);
                unlisted_replicas.push(known_replica.unwrap_or_else(|| Replica::new(replica_info, self.call_timeout)));
            }
        }
        match state.is_listed {
            true => state.unlisted_replicas = unlisted_replicas,
            false => state.replicas.extend(unlisted_replicas),
        }
        Ok(info)
    }
}

impl State {
    fn find_replica(&self, info: &ConnectionInfo) -> Option<Arc<Replica>> {
        self.replicas
            .iter()
            .chain(&self.unlisted_replicas)
            .find(|replica| replica.node.info().addr() == info.addr())
            .cloned()
    }
}
