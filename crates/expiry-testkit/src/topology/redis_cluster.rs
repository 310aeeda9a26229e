//! A Redis Cluster of three masters with two replicas each.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::redis_admin::{fetch_text, has_response, send_command};
use super::redis_bus::BusRelay;
use super::redis_group::{REPLICA_COUNT, ReplicationGroup, ServerFault, configure_server, select_replica};
use super::{Availability, Topology, wait_until};
use crate::{Server, ServerBuilder};

const MASTER_COUNT: usize = 3;
const GROUP_SIZE: usize = 1 + REPLICA_COUNT;
const SLOT_COUNT: usize = 16_384;
/// The length of the consecutive slot ranges that [`create_cluster`] assigns.
pub const SLOTS_PER_MASTER: usize = SLOT_COUNT.div_ceil(MASTER_COUNT);
/// Long enough that a loaded machine causes no failover by itself.
const NODE_TIMEOUT: Duration = Duration::from_secs(4);
/// The pause before each key of a migration, so that requests find the slot partly moved.
const KEY_MIGRATION_INTERVAL: Duration = Duration::from_millis(30);

/// A Redis Cluster with the settings of `docs/redis.md`.
pub struct RedisCluster {
    groups: Vec<ReplicationGroup>,
    bus: BusRelay,
    /// The slot, and the indexes of the source and target groups.
    unfinished_migration: Option<(usize, usize, usize)>,
}

impl RedisCluster {
    /// Starts the nine nodes, and blocks until a failover is possible.
    pub fn start() -> Result<Self> {
        let (mut bus, mut groups) = (BusRelay::default(), Vec::new());
        let builder = enable_cluster(configure_server(), NODE_TIMEOUT).set("cluster-allow-replica-migration", "no");
        for _ in 0..MASTER_COUNT {
            let servers = (0..GROUP_SIZE).map(|_| bus.start_node(builder.clone())).collect::<Result<_>>()?;
            groups.push(ReplicationGroup::new(servers));
        }
        let nodes = (0..GROUP_SIZE).flat_map(|index| groups.iter().map(move |group| &group.servers[index]));
        create_cluster(nodes)?;
        for group in &groups {
            let command = format!("CLUSTER REPLICATE {}", fetch_node_id(&group.servers[0])?);
            group.servers[1..].iter().try_for_each(|replica| send_command(replica, &command).map(drop))?;
        }
        let mut topology = Self { groups, bus, unfinished_migration: None };
        topology.clear_faults()?;
        Ok(topology)
    }

    fn find_master(&self, group_index: usize) -> Result<&Server> {
        Ok(&self.groups[group_index].servers[self.groups[group_index].find_master()?])
    }

    /// The first group that has keys, counting from the one that `seed` selects, and the slots of its keys.
    fn select_group(&self, seed: u64) -> Result<(usize, BTreeSet<usize>)> {
        for group_index in (0..MASTER_COUNT).map(|offset| (seed as usize % MASTER_COUNT + offset) % MASTER_COUNT) {
            let master = self.find_master(group_index)?;
            let fetch_slot = |key| Ok(fetch_text(master, &format!("CLUSTER KEYSLOT {key}"))?.parse()?);
            let slots = send_command(master, "KEYS *")?.into_iter().map(fetch_slot).collect::<Result<BTreeSet<_>>>()?;
            if !slots.is_empty() {
                return Ok((group_index, slots));
            }
        }
        bail!("the cluster has no keys, so a fault would affect no queue")
    }

    /// Waits until every healthy node lists the current masters, and `replica_count` replicas as up.
    fn wait_for_agreement(&self, replica_count: usize) -> Result<()> {
        let masters =
            (0..MASTER_COUNT).map(|index| fetch_node_id(self.find_master(index)?)).collect::<Result<Vec<_>>>()?;
        let is_up_to_date = |node: &Server| {
            let text = fetch_text(node, "CLUSTER NODES").unwrap_or_default();
            let lines = text.lines().filter(|line| !line.contains("fail"));
            lines.clone().filter(|line| line.contains("slave ")).count() >= replica_count
                && masters.iter().all(|id| lines.clone().any(|line| line.starts_with(id) && line.contains("master ")))
                && has_response(node, "CLUSTER INFO", "cluster_state:ok")
        };
        wait_until("the nodes agree on the masters", || {
            Ok(self.groups.iter().flat_map(ReplicationGroup::list_healthy_servers).all(|(_, node)| is_up_to_date(node)))
        })
    }
}

impl Topology for RedisCluster {
    fn url(&self) -> String {
        let addresses: Vec<_> = self.groups.iter().map(|group| group.servers[0].address()).collect();
        format!("redis+cluster://{}", addresses.join(","))
    }

    fn fault_names(&self) -> &'static [&'static str] {
        &[
            "planned-failover",
            "master-killed",
            "master-frozen",
            "master-partitioned",
            "slots-migrated",
            "slot-migration-paused",
        ]
    }

    fn inject_fault(&mut self, name: &str, seed: u64) -> Result<Availability> {
        let (group_index, slots) = self.select_group(seed)?;
        let (master_index, target_index) = (self.groups[group_index].find_master()?, (group_index + 1) % MASTER_COUNT);
        match name {
            "planned-failover" => {
                let replica = &self.groups[group_index].servers[select_replica(master_index, seed)];
                send_command(replica, "CLUSTER FAILOVER")?;
            }
            "master-killed" => self.groups[group_index].inject_fault(master_index, ServerFault::Killed)?,
            "master-frozen" => self.groups[group_index].inject_fault(master_index, ServerFault::Frozen)?,
            "master-partitioned" => {
                self.bus.set_isolated_node(Some(group_index * GROUP_SIZE + master_index));
                self.groups[group_index].inject_fault(master_index, ServerFault::Partitioned)?;
            }
            "slots-migrated" => {
                let (source, target) = (self.find_master(group_index)?, self.find_master(target_index)?);
                slots.iter().step_by(2).try_for_each(|slot| migrate_slot(*slot, source, target))?;
                return Ok(Availability::Serving);
            }
            "slot-migration-paused" => {
                let (source, target) = (self.find_master(group_index)?, self.find_master(target_index)?);
                let slot = *slots.iter().nth(seed as usize % slots.len()).context("the group has no slot")?;
                begin_migration(slot, source, target)?;
                migrate_next_key(slot, source, target)?;
                self.unfinished_migration = Some((slot, group_index, target_index));
                return Ok(Availability::Interrupted);
            }
            _ => bail!("unknown fault {name:?}; expected one of {:?}", self.fault_names()),
        }
        self.groups[group_index].wait_for_promotion(master_index)?;
        self.wait_for_agreement(MASTER_COUNT * REPLICA_COUNT - 1)?;
        Ok(Availability::Serving)
    }

    fn clear_faults(&mut self) -> Result<()> {
        if let Some((slot, source_index, target_index)) = self.unfinished_migration.take() {
            migrate_slot(slot, self.find_master(source_index)?, self.find_master(target_index)?)?;
        }
        self.bus.set_isolated_node(None);
        self.groups.iter_mut().try_for_each(ReplicationGroup::clear_faults)?;
        self.wait_for_agreement(MASTER_COUNT * REPLICA_COUNT)
    }
}

/// Makes `builder` start a cluster node, which keeps serving its own slots while others are down.
pub fn enable_cluster(builder: ServerBuilder, node_timeout: Duration) -> ServerBuilder {
    let builder = builder.set("cluster-enabled", "yes").set("cluster-node-timeout", node_timeout.as_millis());
    builder.set("cluster-require-full-coverage", "no")
}

/// Joins `nodes` into a cluster in which the first three have the slots, and blocks until each knows all the others.
pub fn create_cluster<'a>(nodes: impl IntoIterator<Item = &'a Server>) -> Result<()> {
    let nodes: Vec<_> = nodes.into_iter().collect();
    for (index, node) in nodes.iter().enumerate() {
        send_command(node, &format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1))?;
        let slots = (0..SLOT_COUNT).filter(|slot| slot / SLOTS_PER_MASTER == index);
        let arguments: String = slots.map(|slot| format!(" {slot}")).collect();
        if !arguments.is_empty() {
            send_command(node, &format!("CLUSTER ADDSLOTS{arguments}"))?;
        }
    }
    for (index, node) in nodes.iter().enumerate() {
        // `ID IP:PORT@BUS_PORT[,…] myself,master …`
        let text = fetch_text(node, "CLUSTER NODES")?;
        let own_line = text.lines().find(|line| line.contains("myself"));
        let bus_port = own_line.and_then(|line| line.split(['@', ',', ' ']).nth(2)).context("no bus port is listed")?;
        let command = format!("CLUSTER MEET 127.0.0.1 {} {bus_port}", node.port());
        nodes[index + 1..].iter().try_for_each(|other| send_command(other, &command).map(drop))?;
    }
    let ids = nodes.iter().map(|node| fetch_node_id(node)).collect::<Result<Vec<_>>>()?;
    let is_ready = |node: &&Server| {
        ["cluster_state:ok", "cluster_slots_ok:16384"].iter().all(|line| has_response(node, "CLUSTER INFO", line))
            && fetch_text(node, "CLUSTER NODES").is_ok_and(|text| ids.iter().all(|id| text.contains(id)))
    };
    wait_until("the cluster has formed", || Ok(nodes.iter().all(is_ready)))
}

/// The id by which the other nodes know `node`.
pub fn fetch_node_id(node: &Server) -> Result<String> {
    fetch_text(node, "CLUSTER MYID")
}

/// Moves `slot` between two masters one key at a time, or completes such a migration.
pub fn migrate_slot(slot: usize, source: &Server, target: &Server) -> Result<()> {
    begin_migration(slot, source, target)?;
    while migrate_next_key(slot, source, target)? {}
    let command = format!("CLUSTER SETSLOT {slot} NODE {}", fetch_node_id(target)?);
    [target, source].into_iter().try_for_each(|node| send_command(node, &command).map(drop))
}

fn begin_migration(slot: usize, source: &Server, target: &Server) -> Result<()> {
    send_command(target, &format!("CLUSTER SETSLOT {slot} IMPORTING {}", fetch_node_id(source)?))?;
    send_command(source, &format!("CLUSTER SETSLOT {slot} MIGRATING {}", fetch_node_id(target)?)).map(drop)
}

/// Returns whether `source` had a key in `slot`.
fn migrate_next_key(slot: usize, source: &Server, target: &Server) -> Result<bool> {
    let Some(key) = send_command(source, &format!("CLUSTER GETKEYSINSLOT {slot} 1"))?.pop() else { return Ok(false) };
    sleep(KEY_MIGRATION_INTERVAL);
    send_command(source, &format!("MIGRATE 127.0.0.1 {} {key} 0 10000", target.port()))?;
    Ok(true)
}
