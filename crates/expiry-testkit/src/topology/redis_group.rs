//! A Redis master and its two replicas, as both Sentinel and a cluster have them.

use anyhow::{Context, Result};

use super::redis_admin::{fetch_text, has_response, send_command};
use super::wait_until;
use crate::{Kind, Server, ServerBuilder};

/// The name and password of the user as which replicas and sentinels log in. Clients use the default user.
pub const PEER_USER: &str = "peer";
pub const REPLICA_COUNT: usize = 2;

/// The settings that `docs/redis.md` requires for a failover without loss, and those that the faults need.
pub fn configure_server() -> ServerBuilder {
    Server::builder(Kind::Redis)
        .set("appendfsync", "always")
        .set("min-replicas-to-write", 1)
        .set("repl-diskless-sync-delay", 0)
        .set("user", format!("{PEER_USER} on >{PEER_USER} ~* &* +@all"))
        .set("masteruser", PEER_USER)
        .set("masterauth", PEER_USER)
}

/// What is done to one server.
#[derive(Clone, Copy, PartialEq)]
pub enum ServerFault {
    Killed,
    Frozen,
    /// Replicas and sentinels lose their connections and can use no new one, while clients still reach the server.
    Partitioned,
}

pub struct ReplicationGroup {
    pub servers: Vec<Server>,
    fault: Option<(usize, ServerFault)>,
}

impl ReplicationGroup {
    pub fn new(servers: Vec<Server>) -> Self {
        Self { servers, fault: None }
    }

    /// The servers that have no fault, with their indexes.
    pub fn list_healthy_servers(&self) -> impl Iterator<Item = (usize, &Server)> {
        self.servers.iter().enumerate().filter(|(index, _)| self.fault.is_none_or(|(faulty, _)| faulty != *index))
    }

    /// The index of a healthy master that accepts writes, which needs a replica.
    pub fn find_master(&self) -> Result<usize> {
        let is_writable = |server| has_response(server, "INFO replication", "state=online");
        let mut masters = self.list_healthy_servers().filter(|(_, server)| has_response(server, "ROLE", "master"));
        Ok(masters.find(|(_, server)| is_writable(server)).context("no master has a replica")?.0)
    }

    /// Waits until a server other than `old_index` is the master, and returns its index.
    pub fn wait_for_promotion(&self, old_index: usize) -> Result<usize> {
        let mut new_index = old_index;
        wait_until("a replica is promoted", || {
            new_index = self.find_master().unwrap_or(old_index);
            Ok(new_index != old_index)
        })?;
        Ok(new_index)
    }

    pub fn inject_fault(&mut self, index: usize, fault: ServerFault) -> Result<()> {
        self.fault = Some((index, fault));
        let server = &mut self.servers[index];
        match fault {
            ServerFault::Killed => server.kill(),
            ServerFault::Frozen => server.pause(),
            ServerFault::Partitioned => {
                send_command(server, &format!("ACL SETUSER {PEER_USER} -@all"))?;
                send_command(server, &format!("CLIENT KILL USER {PEER_USER}"))?;
            }
        }
        Ok(())
    }

    /// Ends the fault, and waits until both replicas follow one master.
    pub fn clear_faults(&mut self) -> Result<()> {
        match self.fault.take() {
            Some((index, ServerFault::Killed)) => self.servers[index].restart()?,
            Some((index, ServerFault::Frozen)) => self.servers[index].resume(),
            Some((index, ServerFault::Partitioned)) => {
                send_command(&self.servers[index], &format!("ACL SETUSER {PEER_USER} +@all"))?;
            }
            None => {}
        }
        wait_until("both replicas are in sync", || {
            let infos: Vec<_> = self.servers.iter().flat_map(|server| fetch_text(server, "INFO replication")).collect();
            Ok(infos.iter().filter(|info| info.contains("master_link_status:up")).count() == REPLICA_COUNT
                && infos.iter().any(|info| info.matches("state=online").count() == REPLICA_COUNT))
        })
    }
}

/// The index of the replica that `seed` selects in a group whose master has `master_index`.
pub fn select_replica(master_index: usize, seed: u64) -> usize {
    (master_index + 1 + seed as usize % REPLICA_COUNT) % (REPLICA_COUNT + 1)
}
