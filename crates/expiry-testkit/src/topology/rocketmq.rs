//! Two RocketMQ brokers that share a queue's timers, and two name servers.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use xtask::{Kind, Server, ServerBuilder, is_rocketmq_broker_registered};

use super::{Availability, Topology};

const FAULT_NAMES: &[&str] = &[
    "broker killed",
    "broker frozen",
    "broker restarted",
    "name server killed",
    "name server frozen",
    "name server restarted",
];
const REGISTRATION_TIMEOUT: Duration = Duration::from_mins(2);

/// Two brokers with `SYNC_FLUSH`, each registered with both of two name servers.
///
/// The brokers are not replicas, so the timers of one wait while it is down. After the fault `name server restarted`,
/// that server responds to clients but lists no broker, and then one, until each has registered again.
#[derive(Debug)]
pub struct RocketMqCluster {
    brokers: [Server; 2],
    name_servers: [Server; 2],
}

impl RocketMqCluster {
    /// Starts the four servers, and blocks until both name servers list both brokers.
    pub fn start() -> Result<Self> {
        let start_name_server = || configure_server(Kind::RocketMqNameServer).start();
        let name_servers = [start_name_server()?, start_name_server()?];
        let broker = configure_server(Kind::RocketMq)
            .set("namesrvAddr", name_servers.each_ref().map(Server::address).join(";"))
            .set("flushDiskType", "SYNC_FLUSH")
            // The minimum. With the default, `heal` would wait up to 30 s for a restarted name server.
            .set("registerNameServerPeriod", 10_000)
            .java_option("-Xmx512m");
        let cluster = Self { brokers: [broker.clone().start()?, broker.start()?], name_servers };
        cluster.wait_for_registration()?;
        Ok(cluster)
    }

    fn wait_for_registration(&self) -> Result<()> {
        let deadline = Instant::now() + REGISTRATION_TIMEOUT;
        for name_server in self.name_servers.iter().map(Server::address) {
            for broker in self.brokers.iter().map(Server::address) {
                while !is_rocketmq_broker_registered(&name_server, "DefaultCluster", &broker) {
                    ensure!(
                        Instant::now() < deadline,
                        "broker {broker} did not register with name server {name_server} in {REGISTRATION_TIMEOUT:?}"
                    );
                    sleep(Duration::from_millis(100));
                }
            }
        }
        Ok(())
    }
}

/// Without the optimizing compiler and a parallel collector, four JVMs fit on two cores.
fn configure_server(kind: Kind) -> ServerBuilder {
    Server::builder(kind).java_option("-XX:TieredStopAtLevel=1").java_option("-XX:+UseSerialGC")
}

impl Topology for RocketMqCluster {
    fn url(&self) -> String {
        self.brokers[0].url()
    }

    fn fault_names(&self) -> &'static [&'static str] {
        FAULT_NAMES
    }

    fn inject_fault(&mut self, name: &str, seed: u64) -> Result<Availability> {
        let index = (seed % 2) as usize;
        let (server, action, availability) = match name.rsplit_once(' ') {
            Some(("broker", action)) => (&mut self.brokers[index], action, Availability::Interrupted),
            Some(("name server", action)) => (&mut self.name_servers[index], action, Availability::Serving),
            _ => bail!("unknown fault {name:?}; expected one of {FAULT_NAMES:?}"),
        };
        match action {
            "killed" => server.kill(),
            "frozen" => server.pause(),
            "restarted" => server.restart()?,
            _ => bail!("unknown fault {name:?}; expected one of {FAULT_NAMES:?}"),
        }
        Ok(availability)
    }

    fn clear_faults(&mut self) -> Result<()> {
        for server in self.name_servers.iter_mut().chain(&mut self.brokers) {
            if server.is_running() {
                server.resume();
            } else {
                server.restart()?;
            }
        }
        self.wait_for_registration()
    }
}
