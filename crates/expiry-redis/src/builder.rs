//! Configures and opens a queue.

use std::fmt;
use std::time::Duration;

use expiry_core::backend::{CallDeadline, CommonOptions, open_store};
use expiry_core::{Result, common_option_setters};
use redis::Client;
use redis::sentinel::SentinelClient;

use crate::options::{Options, Wake};
use crate::scheduler::RedisScheduler;
use crate::server::{Sentinels, Topology};
use crate::store::RedisStore;

/// Opens a queue with the address, login and TLS settings of the application's own client.
///
/// The queue makes its own connections, so that nothing the application sends can delay a lease renewal.
#[must_use]
pub struct Builder {
    topology: Topology,
    pub(crate) common: CommonOptions,
    pub(crate) options: Options,
}

impl Builder {
    /// A queue on a single server.
    pub fn new(client: Client) -> Self {
        Self::from_topology(Topology::Standalone(Box::new(client)))
    }

    /// A queue on the master that Sentinel names, followed through failovers.
    pub fn sentinel(client: SentinelClient) -> Self {
        Self::from_topology(Topology::Sentinel(Box::new(Sentinels::new(client).into())))
    }

    /// A queue on the cluster that these nodes belong to. Other nodes are reached with the settings of the first.
    ///
    /// It takes no `ClusterClient`, because that resends writes which may have run.
    pub fn cluster(nodes: impl IntoIterator<Item = Client>) -> Self {
        Self::from_topology(Topology::Cluster(nodes.into_iter().collect()))
    }

    fn from_topology(topology: Topology) -> Self {
        Self { topology, common: CommonOptions::default(), options: Options::default() }
    }

    common_option_setters!();

    /// The wake mode; [`Wake::SortedSet`] by default.
    pub fn wake(mut self, wake: Wake) -> Self {
        self.options.wake = wake;
        self
    }

    /// How often an idle worker polls for timers that it was not notified of: every second by default, and every 250 ms
    /// with [`Wake::DelayQueue`].
    pub fn poll_interval(mut self, interval: Duration) -> Self {
        self.options.poll_interval = Some(interval);
        self
    }

    /// How many shards the queue spreads over, 1 to 256. The count is stored when the queue is first opened, and a
    /// different one is then refused. By default it is the stored count, or else 8 on a cluster and 1 elsewhere.
    pub fn shards(mut self, shards: u16) -> Self {
        self.options.shards = Some(shards);
        self
    }

    /// Acknowledges an application's write only once this many replicas have it (`WAIT`).
    ///
    /// Under Sentinel and on a cluster, writes, claims and settlements also wait for every replica that is up, unless
    /// this is set to 0.
    pub fn wait_for_replicas(mut self, replicas: u16) -> Self {
        self.options.wait_for_replicas = Some(replicas);
        self
    }

    /// Acknowledges an application's write only once the append-only file is synced (`WAITAOF`, Redis 7.2), on the
    /// master and on the replicas of [`wait_for_replicas`](Self::wait_for_replicas).
    pub fn wait_for_aof(mut self, wait: bool) -> Self {
        self.options.wait_for_aof = wait;
        self
    }

    /// Allows creating a queue on a server that has neither an append-only file nor a replica, where a crash loses
    /// acknowledged timers. False by default.
    pub fn allow_data_loss(mut self, allow: bool) -> Self {
        self.options.allow_data_loss = allow;
        self
    }

    /// Connects, checks the server's settings and opens the queue.
    ///
    /// # Errors
    /// If the server cannot be reached within the timeout, may evict timers, lacks what an option needs, or holds
    /// the queue in another format or number of shards. Also if the queue is new and the server has neither an
    /// append-only file nor a replica, unless [`allow_data_loss`](Self::allow_data_loss) is set.
    pub async fn connect(self) -> Result<RedisScheduler> {
        self.check_limits()?;
        let Self { topology, common, options } = self;
        let deadline = CallDeadline::from_timeout(common.timeout);
        let connect = RedisStore::connect(topology, options, &common, deadline);
        let store = deadline.limit_read("a response from Redis", connect).await?;
        open_store(store, common).await.map(RedisScheduler)
    }

    pub(crate) fn check_limits(&self) -> Result<()> {
        self.common.check_limits().and_then(|()| self.options.check_limits())
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("common", &self.common).field("options", &self.options).finish_non_exhaustive()
    }
}
