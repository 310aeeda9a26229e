//! Queries Sentinel for a master and its replicas.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use expiry_core::{Error, Result};
use futures_util::future::join_all;
use redis::sentinel::SentinelClient;
use redis::{ConnectionAddr, ConnectionInfo};
use tokio::time::timeout;

use super::node::replace_address;
use super::{ConnectionRole, Node};
use crate::scripts::create_command;

const RESPONSE_TIMEOUT: Duration = Duration::from_millis(500);

/// The fields of a master, replica or sentinel in a `SENTINEL` response.
type Instance = HashMap<String, String>;

pub struct Sentinels {
    pub client: SentinelClient,
    /// The sentinels found so far, with the last one that responded first. `client` has no call that lists a promoted
    /// replica, and its `async_get_sentinel_client` can return a dead sentinel once it has failed over to another.
    nodes: VecDeque<Arc<Node>>,
}

impl Sentinels {
    pub fn new(client: SentinelClient) -> Self {
        Self { client, nodes: VecDeque::new() }
    }

    /// The master that has replaced `master`, if a known sentinel has a later configuration than all that name it.
    /// `client` trusts the first sentinel that responds, which may be partitioned together with the old master.
    pub async fn find_newer_master(&mut self, master: &ConnectionInfo) -> Option<ConnectionInfo> {
        let requests = self.nodes.iter().map(|node| timeout(RESPONSE_TIMEOUT, fetch_instances(node, "MASTERS")));
        let responses = join_all(requests.collect::<Vec<_>>()).await;
        let groups = responses.iter().enumerate().flat_map(|(index, response)| {
            response.iter().flatten().flatten().map(move |group: &Instance| (index, group))
        });
        let name = groups.clone().find(|(_, group)| has_address(group, master.addr()))?.1.get("name");
        // The leader of a failover has the new epoch before it lists the new address, so `master` wins a tie.
        let (index, newest) = groups.filter(|(_, group)| group.get("name") == name).max_by_key(|(_, group)| {
            (group.get("config-epoch").and_then(|epoch| epoch.parse::<u64>().ok()), has_address(group, master.addr()))
        })?;
        if has_address(newest, master.addr()) {
            return None;
        }
        self.nodes.swap(0, index);
        parse_address(newest, master)
    }

    /// The other servers of `master`'s group that are listed as up, or `None` if no sentinel lists them. The first
    /// call also finds the sentinels.
    pub async fn list_replicas(
        &mut self,
        master: &ConnectionInfo,
        call_timeout: Duration,
    ) -> Option<Vec<ConnectionInfo>> {
        for _ in 0..self.nodes.len() {
            let node = self.nodes[0].clone();
            self.nodes.rotate_left(1);
            if let Ok(Ok((_, replicas))) = timeout(RESPONSE_TIMEOUT, fetch_group(&node, master)).await {
                self.nodes.rotate_right(1);
                return Some(replicas);
            }
        }
        let client = self.client.async_get_sentinel_client().await.ok()?;
        let node = Node::new(client.get_connection_info().clone(), call_timeout);
        self.nodes.retain(|known| known.info().addr() != node.info().addr());
        self.nodes.push_front(node.clone());
        let (name, replicas) = fetch_group(&node, master).await.ok()?;
        if let Ok(peers) = fetch_instances(&node, ("SENTINELS", &name)).await {
            let peers = peers.iter().filter_map(|peer| parse_address(peer, node.info()));
            self.nodes.truncate(1);
            self.nodes.extend(peers.map(|info| Node::new(info, call_timeout)));
        }
        Some(replicas)
    }
}

/// The name of the group that contains `master`, and its other members that are up. During a failover the sentinels
/// disagree, so this one may list `master` as a replica.
async fn fetch_group(sentinel: &Node, master: &ConnectionInfo) -> Result<(String, Vec<ConnectionInfo>)> {
    let is_master = |instance: &Instance| has_address(instance, master.addr());
    let mut groups = fetch_instances(sentinel, "MASTERS").await?;
    if groups.iter().any(is_master) {
        groups.retain(is_master);
    }
    for mut group in groups {
        let name = group.get("name").cloned().unwrap_or_default();
        let mut members = fetch_instances(sentinel, ("REPLICAS", &name)).await?;
        // If the sentinel switched masters between the two requests, it lists the previous one as a replica.
        if members.iter().any(|member| ["ip", "port"].iter().all(|field| member.get(*field) == group.get(*field))) {
            let groups = fetch_instances(sentinel, "MASTERS").await?;
            group = groups.into_iter().find(|group| group.get("name") == Some(&name)).unwrap_or(group);
        }
        members.push(group);
        if members.iter().any(is_master) {
            members.retain(|member| {
                !is_master(member) && member.get("flags").is_some_and(|flags| !flags.contains("_down"))
            });
            return Ok((name, members.iter().filter_map(|member| parse_address(member, master)).collect()));
        }
    }
    Err(Error::unavailable(format_args!("the sentinel does not monitor {}", master.addr())))
}

async fn fetch_instances(sentinel: &Node, arguments: impl redis::ToRedisArgs) -> Result<Vec<Instance>> {
    let request = create_command("SENTINEL").arg(arguments);
    sentinel.send_request(ConnectionRole::Read, &request).await
}

fn has_address(instance: &Instance, address: &ConnectionAddr) -> bool {
    let (ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. }) = address else { return false };
    instance.get("ip") == Some(host) && instance.get("port") == Some(&port.to_string())
}

fn parse_address(instance: &Instance, settings: &ConnectionInfo) -> Option<ConnectionInfo> {
    Some(replace_address(settings, instance.get("ip")?.clone(), instance.get("port")?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use redis::IntoConnectionInfo;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    fn encode_instance_list(port: u16) -> String {
        format!("*1\r\n%4\r\n+name\r\n+main\r\n+ip\r\n+127.0.0.1\r\n+port\r\n+{port}\r\n+flags\r\n+master\r\n")
    }

    #[tokio::test]
    async fn fetch_group_lists_new_master_when_sentinel_switches_between_requests() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let info = format!("redis://{}", listener.local_addr().unwrap()).into_connection_info().unwrap();
        let settings = info.redis_settings().clone().set_skip_set_lib_name();
        let sentinel = Node::new(info.set_redis_settings(settings), Duration::from_mins(1));
        tokio::spawn(async move {
            let (mut stream, _) = listener.accept().await.unwrap();
            // The responses to `HELLO`, then `MASTERS` before the switch, and `REPLICAS` and `MASTERS` after it.
            for response in std::iter::once("%0\r\n".to_owned()).chain([1, 1, 2].map(encode_instance_list)) {
                if stream.read(&mut [0; 1024]).await.is_ok() {
                    stream.write_all(response.as_bytes()).await.unwrap();
                }
            }
        });
        let old_master = sentinel.create_peer_info("127.0.0.1".into(), 1);
        let (_, replicas) = fetch_group(&sentinel, &old_master).await.unwrap();
        assert_eq!(replicas.iter().map(|info| info.addr().to_string()).collect::<Vec<_>>(), ["127.0.0.1:2"]);
    }
}
