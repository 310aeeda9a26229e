//! A Redis master, two replicas and three sentinels.

use anyhow::{Result, bail};

use super::redis_admin::{fetch_text, has_response, send_command};
use super::redis_group::{PEER_USER, REPLICA_COUNT, ReplicationGroup, ServerFault, configure_server, select_replica};
use super::{Availability, Topology, wait_until};
use crate::{Kind, Server};

const SENTINEL_COUNT: usize = 3;

/// Redis under Sentinel, with the settings of `docs/redis.md`. The master's name is `main`.
pub struct RedisSentinel {
    sentinels: Vec<Server>,
    frozen_sentinel_index: Option<usize>,
    group: ReplicationGroup,
}

impl RedisSentinel {
    /// Starts the servers, and blocks until a failover is possible.
    pub fn start() -> Result<Self> {
        let mut servers = vec![configure_server().start()?];
        for _ in 0..REPLICA_COUNT {
            servers.push(configure_server().set("replicaof", format!("127.0.0.1 {}", servers[0].port())).start()?);
        }
        let mut group = ReplicationGroup::new(servers);
        group.clear_faults()?;
        let sentinels = start_sentinels(&group.servers[0], REPLICA_COUNT)?;
        for sentinel in &sentinels {
            // The timeouts are long enough that a loaded machine causes no failover by itself.
            let timeouts = "down-after-milliseconds 4000 failover-timeout 8000";
            send_command(
                sentinel,
                &format!("SENTINEL SET main {timeouts} auth-user {PEER_USER} auth-pass {PEER_USER}"),
            )?;
        }
        let mut topology = Self { sentinels, frozen_sentinel_index: None, group };
        topology.clear_faults()?;
        Ok(topology)
    }

    fn request_failover(&self) -> Result<()> {
        // For 30 s after a freeze, a sentinel is in TILT mode and performs no failover.
        wait_until("a sentinel accepts the failover", || {
            let active_sentinel =
                self.sentinels.iter().find(|sentinel| has_response(sentinel, "INFO", "sentinel_tilt:0"));
            Ok(active_sentinel.is_some_and(|sentinel| send_command(sentinel, "SENTINEL FAILOVER main").is_ok()))
        })
    }

    fn wait_for_sentinels(&self, master_index: usize) -> Result<()> {
        let expected_address = format!("port {} ", self.group.servers[master_index].port());
        let sentinels =
            self.sentinels.iter().enumerate().filter(|(index, _)| Some(*index) != self.frozen_sentinel_index);
        wait_until("the sentinels agree on the master", || {
            Ok(sentinels.clone().all(|(_, sentinel)| has_response(sentinel, "SENTINEL MASTER main", &expected_address)))
        })
    }
}

impl Topology for RedisSentinel {
    fn url(&self) -> String {
        format_url(&self.sentinels)
    }

    fn fault_names(&self) -> &'static [&'static str] {
        &[
            "planned-failover",
            "master-killed",
            "master-frozen",
            "master-and-sentinel-frozen",
            "master-partitioned",
            "replica-frozen",
        ]
    }

    fn inject_fault(&mut self, name: &str, seed: u64) -> Result<Availability> {
        let master_index = self.group.find_master()?;
        match name {
            "planned-failover" => self.request_failover()?,
            "master-killed" => self.group.inject_fault(master_index, ServerFault::Killed)?,
            "master-frozen" => self.group.inject_fault(master_index, ServerFault::Frozen)?,
            "master-and-sentinel-frozen" => {
                self.sentinels[*self.frozen_sentinel_index.insert(seed as usize % SENTINEL_COUNT)].pause();
                self.group.inject_fault(master_index, ServerFault::Frozen)?;
            }
            "master-partitioned" => self.group.inject_fault(master_index, ServerFault::Partitioned)?,
            "replica-frozen" => {
                self.group.inject_fault(select_replica(master_index, seed), ServerFault::Frozen)?;
                return Ok(Availability::Serving);
            }
            _ => bail!("unknown fault {name:?}; expected one of {:?}", self.fault_names()),
        }
        self.wait_for_sentinels(self.group.wait_for_promotion(master_index)?)?;
        Ok(Availability::Serving)
    }

    fn clear_faults(&mut self) -> Result<()> {
        if let Some(index) = self.frozen_sentinel_index.take() {
            self.sentinels[index].resume();
        }
        self.group.clear_faults()?;
        self.wait_for_sentinels(self.group.find_master()?)?;
        self.sentinels.iter().try_for_each(|sentinel| wait_for_discovery(sentinel, REPLICA_COUNT))
    }
}

/// Starts three sentinels that monitor `master` as `main`, and blocks until each knows the others and the replicas.
pub fn start_sentinels(master: &Server, replica_count: usize) -> Result<Vec<Server>> {
    let builder = Server::builder(Kind::RedisSentinel)
        .set("sentinel monitor", format!("main 127.0.0.1 {} 2", master.port()))
        .set("sentinel down-after-milliseconds", "main 2000")
        .set("sentinel failover-timeout", "main 4000");
    let sentinels = (0..SENTINEL_COUNT).map(|_| builder.clone().start()).collect::<Result<Vec<_>>>()?;
    sentinels.iter().try_for_each(|sentinel| wait_for_discovery(sentinel, replica_count))?;
    Ok(sentinels)
}

/// The URL of the master that [`start_sentinels`] made `sentinels` monitor.
pub fn format_url(sentinels: &[Server]) -> String {
    let addresses: Vec<_> = sentinels.iter().map(Server::address).collect();
    format!("redis+sentinel://{}/main", addresses.join(","))
}

fn wait_for_discovery(sentinel: &Server, replica_count: usize) -> Result<()> {
    let count_matches = |command, flags| fetch_text(sentinel, command).map_or(0, |text| text.matches(flags).count());
    wait_until("a sentinel lists the other sentinels and the replicas as up", || {
        Ok(count_matches("SENTINEL SENTINELS main", "flags sentinel ") == SENTINEL_COUNT - 1
            && count_matches("SENTINEL REPLICAS main", "flags slave ") == replica_count)
    })
}
