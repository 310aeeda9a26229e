//! One replica, and the result of its last probe.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use redis::{ConnectionAddr, ConnectionInfo};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use super::replication_info::{ReplicaState, ReplicationInfo};
use super::{ConnectionRole, Node};
use crate::scripts::create_command;

/// How long the result of a probe that did not time out is reused.
const PROBE_INTERVAL: Duration = Duration::from_millis(100);
/// A replica that has not responded after this time is unreachable.
const MAX_PROBE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Replica {
    pub node: Arc<Node>,
    probe_timeout: Duration,
    last_probe: Mutex<Option<Probe>>,
    /// Held during a probe, so that concurrent callers share its result.
    probe_lock: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Clone)]
struct Probe {
    /// `None` if the replica was unreachable.
    info: Option<Arc<ReplicationInfo>>,
    is_stalled: bool,
    started_at: Instant,
    finished_at: Instant,
}

impl Replica {
    pub fn new(info: ConnectionInfo, call_timeout: Duration) -> Arc<Self> {
        Arc::new(Self {
            node: Node::new(info, call_timeout),
            probe_timeout: MAX_PROBE_TIMEOUT.min(call_timeout / 4),
            last_probe: Mutex::default(),
            probe_lock: Arc::default(),
        })
    }

    /// Whether the replica is known not to follow `master`, so that waiting for it would only time out.
    pub fn is_excluded(&self, master: &ReplicationInfo) -> bool {
        let probe = self.last_probe.lock();
        probe.as_ref().is_some_and(|probe| !matches!(probe.classify_replica(master), ReplicaState::Following { .. }))
    }

    /// The replica's state according to a recent probe.
    pub async fn get_recent_state(self: &Arc<Self>, master: &ReplicationInfo) -> ReplicaState {
        let last_probe = self.last_probe.lock().clone();
        match last_probe {
            Some(probe) if probe.finished_at.elapsed() < PROBE_INTERVAL => probe.classify_replica(master),
            // An unresponsive replica is probed in the background, so that it delays only the first of many writes.
            Some(probe)
                if probe.finished_at - probe.started_at >= self.probe_timeout
                    && probe.finished_at.elapsed() < 3 * self.probe_timeout =>
            {
                if let Ok(guard) = self.probe_lock.clone().try_lock_owned() {
                    let replica = self.clone();
                    tokio::spawn(async move {
                        replica.send_probe().await;
                        drop(guard);
                    });
                }
                probe.classify_replica(master)
            }
            _ => self.fetch_state(master).await,
        }
    }

    /// The replica's state according to a probe that ends after this call begins.
    pub async fn fetch_state(&self, master: &ReplicationInfo) -> ReplicaState {
        let requested_at = Instant::now();
        let _guard = self.probe_lock.lock().await;
        let shared_probe = self.last_probe.lock().clone().filter(|probe| probe.finished_at > requested_at);
        match shared_probe {
            Some(probe) => probe.classify_replica(master),
            None => self.send_probe().await.classify_replica(master),
        }
    }

    /// Uses `INFO`, because `ROLE` does not distinguish a promoted replica from a former master.
    async fn send_probe(&self) -> Probe {
        let (started_at, request) = (Instant::now(), create_command("INFO").arg("replication"));
        let fetch_info = async {
            match self.node.send_request::<String>(ConnectionRole::Read, &request).await {
                // Sentinel closes a replica's connections when it promotes it, so one failure proves nothing.
                Err(_) => self.node.send_request(ConnectionRole::Read, &request).await,
                response => response,
            }
        };
        let response = timeout(self.probe_timeout, fetch_info).await;
        let is_stalled = response.is_err() && self.accepts_connection().await;
        let info = response.ok().and_then(Result::ok).map(|text| Arc::new(ReplicationInfo::parse(&text)));
        self.last_probe.lock().insert(Probe { info, is_stalled, started_at, finished_at: Instant::now() }).clone()
    }

    async fn accepts_connection(&self) -> bool {
        let (ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. }) = self.node.info().addr()
        else {
            return false;
        };
        matches!(timeout(self.probe_timeout / 4, TcpStream::connect((host.as_str(), *port))).await, Ok(Ok(_)))
    }
}

impl Probe {
    fn classify_replica(&self, master: &ReplicationInfo) -> ReplicaState {
        match &self.info {
            Some(info) => master.classify_replica(info),
            None if self.is_stalled => ReplicaState::Stalled,
            None => ReplicaState::Unavailable,
        }
    }
}
