//! One Kafka controller and three brokers, each of which reaches the controller through a proxy of its own.

mod protocol;

use std::thread;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use protocol::{Metadata, elect_preferred_leaders, fetch_metadata, reassign_replicas};
use rustix::process::{Pid, Signal, kill_process};

use super::{Availability, Topology, wait_until};
use crate::{Kind, Ports, Proxy, Server, ServerBuilder};

const BROKER_COUNT: usize = 3;
const CONTROLLER_ID: usize = 100;
/// The controller's port for each broker, in the syntax of [`ServerBuilder`].
const CONTROLLER_PORTS: [&str; BROKER_COUNT] = ["{port-1}", "{port}", "{port+1}"];

/// A cluster with replication factor 3, `min.insync.replicas=2`, and Kafka's default failure detection (9 s).
///
/// A fault's `seed` selects the broker at index `seed % 3`.
pub struct KafkaCluster {
    brokers: Vec<Broker>,
    /// The index of the broker that the current fault affects.
    faulty_index: Option<usize>,
    _controller: Server,
    _proxy_ports: Ports,
}

/// A broker whose node id is its index.
struct Broker {
    server: Server,
    controller_proxy: Proxy,
}

impl KafkaCluster {
    /// Kills a broker, which stays down until [`Topology::clear_faults`].
    pub const KILL_BROKER: &str = "kill-broker";
    /// Stops a broker with SIGSTOP.
    pub const FREEZE_BROKER: &str = "freeze-broker";
    /// Partitions a broker from the controller only, so it still responds to clients as the leader that it was.
    pub const PARTITION_FROM_CONTROLLER: &str = "partition-from-controller";
    /// Restarts one broker at a time, with a controlled shutdown.
    pub const ROLLING_RESTART: &str = "rolling-restart";
    /// Moves the leader of every partition to another replica.
    pub const MOVE_LEADERS: &str = "move-leaders";

    /// Starts the four servers, and blocks until every broker lists all three.
    pub fn start() -> Result<Self> {
        let proxy_ports = Ports::reserve()?;
        let get_proxy_port = |index: usize| proxy_ports.main + index as u16;
        let controller = start_controller(get_proxy_port)?;
        let brokers = thread::scope(|scope| {
            let threads = [0, 1, 2].map(|index| {
                let controller_address = format!("127.0.0.1:{}", controller.port() - 1 + index as u16);
                scope.spawn(move || start_broker(index, Proxy::start_on(get_proxy_port(index), &controller_address)?))
            });
            threads.into_iter().map(|thread| thread.join().expect("a broker's start panicked")).collect::<Result<_>>()
        })?;
        let cluster = Self { brokers, faulty_index: None, _controller: controller, _proxy_ports: proxy_ports };
        cluster.wait_for_sync()?;
        Ok(cluster)
    }

    /// Like [`Topology::url`], without the broker that the current fault affects.
    pub fn healthy_url(&self) -> String {
        format!("kafka://{}", self.list_healthy_addresses().join(","))
    }

    fn list_healthy_addresses(&self) -> Vec<String> {
        let healthy = self.brokers.iter().enumerate().filter(|(index, _)| self.faulty_index != Some(*index));
        healthy.map(|(_, broker)| broker.server.address()).collect()
    }

    /// Waits until the metadata of every healthy broker satisfies `predicate`.
    fn wait_for_metadata(&self, condition: &str, predicate: impl Fn(&Metadata) -> bool) -> Result<()> {
        let addresses = self.list_healthy_addresses();
        let is_satisfied = |address: &String| fetch_metadata(address).is_ok_and(|metadata| predicate(&metadata));
        wait_until(condition, || Ok(addresses.iter().all(is_satisfied)))
    }

    fn wait_for_sync(&self) -> Result<()> {
        self.wait_for_metadata("every replica is in sync", |metadata| {
            metadata.broker_ids.len() == BROKER_COUNT
                && metadata.partitions.iter().all(|partition| partition.in_sync_count == partition.replicas.len())
        })
    }

    /// Makes each partition's first replica its leader, so that every broker leads some partitions.
    fn balance_leaders(&self) -> Result<()> {
        let address = self.brokers[0].server.address();
        wait_until("every partition has its preferred leader", || {
            Ok(elect_preferred_leaders(&address).and_then(|()| fetch_metadata(&address)).is_ok_and(|metadata| {
                metadata.partitions.iter().all(|partition| partition.replicas.first() == Some(&partition.leader))
            }))
        })
    }

    fn move_leaders(&self) -> Result<()> {
        let mut partitions = fetch_metadata(&self.brokers[0].server.address())?.partitions;
        partitions.iter_mut().for_each(|partition| partition.replicas.rotate_left(1));
        reassign_replicas(&self.brokers[0].server.address(), &partitions)?;
        self.wait_for_metadata("the replicas are reordered", |metadata| {
            metadata.partitions.iter().all(|actual| {
                let mut expected = partitions.iter();
                let expected = expected.find(|other| (&other.topic, other.index) == (&actual.topic, actual.index));
                expected.is_none_or(|expected| expected.replicas == actual.replicas)
            })
        })?;
        self.balance_leaders()
    }

    fn restart_gracefully(&mut self, index: usize) -> Result<()> {
        let server = &mut self.brokers[index].server;
        let pid = server.pid().and_then(|pid| Pid::from_raw(pid as i32));
        let pid = pid.with_context(|| format!("broker {index} is not running"))?;
        kill_process(pid, Signal::TERM).with_context(|| format!("cannot send SIGTERM to broker {index}"))?;
        wait_until("the broker has shut down", || Ok(!server.is_running()))?;
        server.restart()?;
        self.wait_for_sync()
    }
}

impl Topology for KafkaCluster {
    fn url(&self) -> String {
        format!("kafka://{}", Vec::from_iter(self.brokers.iter().map(|broker| broker.server.address())).join(","))
    }

    fn fault_names(&self) -> &'static [&'static str] {
        &[
            Self::KILL_BROKER,
            Self::FREEZE_BROKER,
            Self::PARTITION_FROM_CONTROLLER,
            Self::ROLLING_RESTART,
            Self::MOVE_LEADERS,
        ]
    }

    fn inject_fault(&mut self, name: &str, seed: u64) -> Result<Availability> {
        let index = (seed % BROKER_COUNT as u64) as usize;
        match name {
            Self::KILL_BROKER => self.brokers[index].server.kill(),
            Self::FREEZE_BROKER => self.brokers[index].server.pause(),
            Self::PARTITION_FROM_CONTROLLER => self.brokers[index].controller_proxy.stall(),
            Self::ROLLING_RESTART => {
                (0..BROKER_COUNT).try_for_each(|step| self.restart_gracefully((index + step) % BROKER_COUNT))?;
                return Ok(Availability::Serving);
            }
            Self::MOVE_LEADERS => return self.move_leaders().map(|()| Availability::Serving),
            _ => bail!("unknown fault {name:?}; expected one of {:?}", self.fault_names()),
        }
        self.faulty_index = Some(index);
        // The controller elects new leaders in the same metadata batch that fences the broker.
        self.wait_for_metadata("the broker is fenced", |metadata| !metadata.broker_ids.contains(&(index as i32)))?;
        Ok(Availability::Serving)
    }

    /// A broker's session timeout of 9 s, and an election. A rolling restart takes longer, and must keep serving.
    fn max_failover_duration(&self) -> Option<Duration> {
        Some(Duration::from_secs(10))
    }

    fn clear_faults(&mut self) -> Result<()> {
        if let Some(index) = self.faulty_index.take() {
            let Broker { server, controller_proxy } = &mut self.brokers[index];
            controller_proxy.clear_faults();
            if server.is_running() { server.resume() } else { server.restart()? }
        }
        self.wait_for_sync()?;
        self.balance_leaders()
    }
}

/// A broker connects to the address that the controller advertises for its listener, so each proxy needs a listener.
fn start_controller(get_proxy_port: impl Fn(usize) -> u16) -> Result<Server> {
    let join_listeners = |first: &str, format_listener: &dyn Fn(usize) -> String| {
        (0..BROKER_COUNT).fold(first.to_owned(), |list, index| format!("{list},PROXY{index}{}", format_listener(index)))
    };
    let own_listener = "CONTROLLER://127.0.0.1:{port+2}";
    let listeners = join_listeners(own_listener, &|index| format!("://127.0.0.1:{}", CONTROLLER_PORTS[index]));
    let advertised = join_listeners(own_listener, &|index| format!("://127.0.0.1:{}", get_proxy_port(index)));
    let protocols = join_listeners("CONTROLLER:PLAINTEXT,INTERNAL:PLAINTEXT", &|_| ":PLAINTEXT".into());
    configure_node("controller", CONTROLLER_ID)
        .set("listeners", listeners)
        .set("advertised.listeners", advertised)
        .set("controller.listener.names", join_listeners("CONTROLLER", &|_| String::new()))
        .set("listener.security.protocol.map", protocols)
        .start()
}

fn start_broker(index: usize, controller_proxy: Proxy) -> Result<Broker> {
    let server = configure_node("broker", index)
        .set("listeners", "CLIENT://127.0.0.1:{port},INTERNAL://127.0.0.1:{port+1}")
        .set("listener.security.protocol.map", format!("CLIENT:PLAINTEXT,INTERNAL:PLAINTEXT,PROXY{index}:PLAINTEXT"))
        .set("controller.listener.names", format!("PROXY{index}"))
        .set("controller.quorum.bootstrap.servers", format!("127.0.0.1:{}", controller_proxy.port()))
        .start()?;
    Ok(Broker { server, controller_proxy })
}

fn configure_node(role: &str, node_id: usize) -> ServerBuilder {
    Server::builder(Kind::Kafka)
        .java_option("-Xmx384m")
        .java_option("-XX:TieredStopAtLevel=1")
        .java_option("-XX:+UseSerialGC")
        .set("process.roles", role)
        .set("node.id", node_id)
        .set("default.replication.factor", BROKER_COUNT)
        .set("offsets.topic.replication.factor", BROKER_COUNT)
        .set("min.insync.replicas", 2)
        // The default buffer takes 128 MiB of the heap.
        .set("log.cleaner.dedupe.buffer.size", 4 << 20)
}
