//! Finds the masters.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use expiry_core::{Error, Result};
use futures_util::future::select_ok;
use redis::sentinel::SentinelClient;
use redis::{Client, ConnectionAddr, ConnectionInfo, Value, from_redis_value_ref};

use super::failure::{Failure, run_with_timeout};
use super::node::replace_address;
use super::{ConnectionRole, Master, Node, Sentinels, remove_duplicates};
use crate::layout::CLUSTER_SLOT_COUNT;
use crate::scripts::create_command;

pub enum Topology {
    Standalone(Box<Client>),
    Sentinel(Box<tokio::sync::Mutex<Sentinels>>),
    Cluster(Vec<Client>),
}

/// Which node serves which slots. Outside a cluster, one node serves them all.
#[derive(Clone, Default)]
pub struct Masters(Vec<(RangeInclusive<u16>, Arc<Master>)>);

/// Slots, their master, and its replicas if they are known.
type SlotRange = (RangeInclusive<u16>, ConnectionInfo, Option<Vec<ConnectionInfo>>);

/// How long the available masters have to respond before the unavailable ones and the other seeds are queried.
const SEED_DELAY: Duration = Duration::from_millis(100);

impl Topology {
    /// Queries the current masters. Those in `known_masters` keep their connections.
    pub async fn discover_masters(
        &self,
        known_masters: &Masters,
        timeout: Duration,
        list_replicas: bool,
    ) -> Result<Masters> {
        let assign_all_slots = |master: ConnectionInfo, replicas| vec![(0..=CLUSTER_SLOT_COUNT - 1, master, replicas)];
        let slot_ranges = match self {
            Self::Standalone(client) => assign_all_slots(client.get_connection_info().clone(), None),
            Self::Sentinel(sentinels) => {
                let mut sentinels = sentinels.lock().await;
                let mut master = query_sentinels(&mut sentinels.client, timeout).await?.get_connection_info().clone();
                let mut replicas = None;
                if list_replicas {
                    let lookup = async {
                        let replicas = sentinels.list_replicas(&master, timeout).await;
                        let Some(newer_master) = sentinels.find_newer_master(&master).await else { return replicas };
                        master = newer_master;
                        sentinels.list_replicas(&master, timeout).await
                    };
                    replicas = tokio::time::timeout(timeout / 4, lookup).await.ok().flatten();
                }
                assign_all_slots(master, replicas)
            }
            Self::Cluster(seeds) => query_cluster(seeds, known_masters, timeout).await?,
        };
        let mut masters = Masters::default();
        for (slots, info, replicas) in slot_ranges {
            let master = known_masters.find_by_address(info.addr()).or_else(|| masters.find_by_address(info.addr()));
            let master = master.unwrap_or_else(|| Master::new(info, timeout));
            if let Some(replicas) = replicas {
                master.replicas.set_listed_replicas(replicas);
            }
            masters.0.push((slots, master));
        }
        Ok(masters)
    }
}

impl Masters {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn find_by_slot(&self, slot: u16) -> Option<Arc<Master>> {
        self.0.iter().find(|(slots, _)| slots.contains(&slot)).map(|(_, master)| master.clone())
    }

    /// The masters, without duplicates.
    pub fn list_distinct(&self) -> Vec<Arc<Master>> {
        remove_duplicates(self.0.iter().map(|(_, master)| master.clone()).collect())
    }

    pub fn find_by_address(&self, address: &ConnectionAddr) -> Option<Arc<Master>> {
        self.0.iter().find(|(_, master)| master.node.info().addr() == address).map(|(_, master)| master.clone())
    }
}

async fn query_sentinels(sentinels: &mut SentinelClient, timeout: Duration) -> Result<Client> {
    let query =
        async { Ok(sentinels.async_get_client().await.map_err(|error| Failure::from_connection_error(&error))?) };
    let result = run_with_timeout(timeout / 2, query).await;
    result.map_err(|error| {
        error.with_context("no sentinel named a working master; check their addresses and the master's name")
    })
}

/// Queries the seeds and up to three known masters concurrently, so that an unresponsive node causes no delay.
async fn query_cluster(seeds: &[Client], known_masters: &Masters, timeout: Duration) -> Result<Vec<SlotRange>> {
    let Some(first_seed) = seeds.first().map(Client::get_connection_info) else {
        return Err(Error::invalid_input("a cluster needs the address of at least one node"));
    };
    let mut nodes: Vec<_> = known_masters.list_distinct().iter().map(|master| master.node.clone()).collect();
    fastrand::shuffle(&mut nodes);
    nodes.truncate(3);
    let seeds = seeds.iter().map(Client::get_connection_info);
    nodes.extend(seeds.map(|seed| match known_masters.find_by_address(seed.addr()) {
        Some(master) => master.node.clone(),
        None => Node::new(seed.clone(), timeout),
    }));

    let fetch_ranges = async |node: Arc<Node>| {
        // A partitioned master still lists itself, and would win every time if it were the nearest node.
        let is_unavailable = node.is_unavailable.load(Ordering::Relaxed);
        if is_unavailable || !known_masters.is_empty() && known_masters.find_by_address(node.info().addr()).is_none() {
            tokio::time::sleep(SEED_DELAY).await;
        }
        let request = create_command("CLUSTER").arg("SLOTS");
        let ranges: Vec<Vec<Value>> =
            run_with_timeout(timeout / 2, node.send_request(ConnectionRole::Read, &request)).await?;
        let slot_ranges: Vec<SlotRange> =
            ranges.iter().filter_map(|range| parse_range(range, node.info(), first_seed)).collect();
        match slot_ranges.is_empty() {
            true => Err(Error::unavailable("no slots are assigned; the cluster is not set up yet")),
            false => Ok(slot_ranges),
        }
    };
    Ok(select_ok(remove_duplicates(nodes).into_iter().map(|node| Box::pin(fetch_ranges(node)))).await?.0)
}

/// `[first slot, last slot, [host, port, …], replicas…]`, where an empty host means that of `queried_node`.
fn parse_range(range: &[Value], queried_node: &ConnectionInfo, settings: &ConnectionInfo) -> Option<SlotRange> {
    let [first, last, master, replicas @ ..] = range else { return None };
    let (ConnectionAddr::Tcp(queried_host, _) | ConnectionAddr::TcpTls { host: queried_host, .. }) =
        queried_node.addr()
    else {
        return None;
    };
    let parse_node = |node: &Value| {
        let [host, port, ..] = node.as_sequence()? else { return None };
        let host = from_redis_value_ref::<String>(host).ok().filter(|host| !host.is_empty());
        Some(replace_address(settings, host.unwrap_or_else(|| queried_host.clone()), from_redis_value_ref(port).ok()?))
    };
    let slots = from_redis_value_ref(first).ok()?..=from_redis_value_ref(last).ok()?;
    Some((slots, parse_node(master)?, Some(replicas.iter().filter_map(parse_node).collect())))
}

#[cfg(test)]
mod tests {
    use redis::IntoConnectionInfo;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    /// A connected master whose `CLUSTER SLOTS` names the master at `master_port`, after `delay`.
    async fn start_mock_master(master_port: u16, delay: Duration) -> Arc<Master> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let info = format!("redis://{}", listener.local_addr().unwrap()).into_connection_info().unwrap();
        tokio::spawn(async move {
            let (mut stream, _) = listener.accept().await.unwrap();
            let slots = format!("*1\r\n*3\r\n:0\r\n:16383\r\n*2\r\n+127.0.0.1\r\n:{master_port}\r\n");
            for response in ["%0\r\n", &slots] {
                assert!(stream.read(&mut [0; 1024]).await.unwrap() > 0);
                tokio::time::sleep(delay).await;
                stream.write_all(response.as_bytes()).await.unwrap();
            }
            std::future::pending::<()>().await;
        });
        let settings = info.redis_settings().clone().set_skip_set_lib_name();
        let master = Master::new(info.set_redis_settings(settings), Duration::from_mins(1));
        assert!(master.node.get_connection(ConnectionRole::Read).await.is_ok());
        master
    }

    #[tokio::test]
    async fn cluster_discovery_prefers_available_node_to_nearer_partitioned_master() {
        let partitioned_master = start_mock_master(1, Duration::ZERO).await;
        let available_master = start_mock_master(2, SEED_DELAY / 20).await;
        partitioned_master.node.is_unavailable.store(true, Ordering::Relaxed);
        let topology = Topology::Cluster(vec![Client::open(partitioned_master.node.info().clone()).unwrap()]);
        let known_masters = Masters(vec![(0..=0, partitioned_master), (1..=16383, available_master)]);
        let masters = topology.discover_masters(&known_masters, Duration::from_mins(1), false).await.unwrap();
        assert_eq!(masters.find_by_slot(0).unwrap().node.info().addr().to_string(), "127.0.0.1:2");
    }
}
