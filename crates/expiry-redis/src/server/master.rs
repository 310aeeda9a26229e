//! A master and its replicas.

use std::sync::Arc;
use std::time::Duration;

use redis::ConnectionInfo;

use super::Node;
use super::replica_set::ReplicaSet;

/// A node that serves slots.
pub struct Master {
    pub node: Arc<Node>,
    /// Empty unless the master is under Sentinel or in a cluster.
    pub replicas: ReplicaSet,
}

impl Master {
    pub fn new(info: ConnectionInfo, call_timeout: Duration) -> Arc<Self> {
        Arc::new(Self { node: Node::new(info, call_timeout), replicas: ReplicaSet::new(call_timeout) })
    }
}
