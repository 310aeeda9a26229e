//! A TCP proxy that injects network faults.

mod network;

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};
use network::Network;
use parking_lot::Mutex;
use xtask::Ports;

/// Forwards a loopback port to a server, and injects network faults.
///
/// A fault is active when its method returns, and lasts until [`heal`](Self::clear_faults). The proxy runs on threads of its
/// own, so a busy or paused async runtime does not affect it, and delays are finer than a runtime's timer.
///
/// Kafka, RocketMQ and Redis Cluster redirect their clients to other addresses, and that traffic passes the proxy only
/// if the server advertises the proxy's address.
pub struct Proxy {
    url: String,
    port: u16,
    reservation: Option<Ports>,
    network: Arc<Network>,
    acceptor: Mutex<Option<Acceptor>>,
}

impl Proxy {
    /// Starts a proxy for `target`: a URL with one host and a port, or a bare `host:port`.
    pub fn start(target: &str) -> Result<Self> {
        let ports = Ports::reserve()?;
        let mut proxy = Self::start_on(ports.main, target)?;
        proxy.reservation = Some(ports);
        Ok(proxy)
    }

    /// Like [`start`](Self::start), on a port of `127.0.0.1` that the caller keeps free, such as one that a broker
    /// advertises.
    pub fn start_on(port: u16, target: &str) -> Result<Self> {
        let (before, server, after) = split_address(target).context("the proxy's target needs a host and a port")?;
        let network = Arc::new(Network::new(server));
        let acceptor = Mutex::new(Some(Acceptor::start_listening(port, network.clone())?));
        Ok(Self { url: format!("{before}127.0.0.1:{port}{after}"), port, reservation: None, network, acceptor })
    }

    /// The target, with the proxy's address instead of the server's.
    pub fn url(&self) -> String {
        self.url.clone()
    }

    /// The port that the proxy listens on.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Forwards later connections to another `host:port`, as a failover behind one address does.
    pub fn redirect(&self, server: &str) {
        self.network.update_conditions(|conditions| conditions.server = server.to_owned());
    }

    /// Closes every open connection, once. New ones work.
    pub fn close_connections(&self) {
        self.network.close(|_| true);
    }

    /// Closes every open connection and refuses new ones.
    pub fn refuse(&self) {
        *self.acceptor.lock() = None;
        self.close_connections();
    }

    /// Holds all traffic, in both directions, and loses none of it.
    pub fn stall(&self) {
        self.network.update_conditions(|conditions| conditions.stalled = true);
    }

    /// Passes requests to the server and discards its replies.
    pub fn lose_replies(&self) {
        self.network.update_conditions(|conditions| conditions.drops_responses = true);
    }

    /// Adds `round_trip` to every exchange, half in each direction, without limiting throughput.
    pub fn delay(&self, round_trip: Duration) {
        self.network.update_conditions(|conditions| conditions.one_way_delay = round_trip / 2);
    }

    /// Ends every fault. Connections that lost a reply are closed, since TCP never delivers a stream with a gap.
    ///
    /// # Panics
    /// If another program took the proxy's port while it was refusing connections.
    pub fn clear_faults(&self) {
        self.network.update_conditions(|conditions| {
            conditions.stalled = false;
            conditions.drops_responses = false;
            conditions.one_way_delay = Duration::ZERO;
        });
        self.network.close(network::Connection::has_lost_bytes);
        let listen =
            || Acceptor::start_listening(self.port(), self.network.clone()).expect("the proxy's port is reserved");
        self.acceptor.lock().get_or_insert_with(listen);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.refuse();
        // Lets stalled threads see that their sockets are closed.
        self.network.update_conditions(|conditions| conditions.stalled = false);
    }
}

/// Listens until dropped.
struct Acceptor {
    port: u16,
    stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Acceptor {
    fn start_listening(port: u16, network: Arc<Network>) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
        let stopping = Arc::new(AtomicBool::new(false));
        let stop = stopping.clone();
        let thread = thread::spawn(move || {
            for client in listener.incoming().take_while(|_| !stop.load(Ordering::SeqCst)).flatten() {
                // If the server is down, the client sees its connection close.
                let _ = network.connect(client);
            }
        });
        Ok(Self { port, stopping, thread: Some(thread) })
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.stopping.store(true, Ordering::SeqCst);
        // Only a connection wakes a thread that is blocked in `accept`.
        let is_listening = || TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).is_ok();
        is_listening();
        self.thread.take().map(JoinHandle::join);
        // A process that another thread is starting holds a copy of the socket until its program is loaded.
        for _ in (0..2000).take_while(|_| is_listening()) {
            thread::sleep(Duration::from_millis(5));
        }
    }
}

/// Splits `target` into what precedes `host:port`, that address, and what follows it.
fn split_address(target: &str) -> Option<(&str, &str, &str)> {
    let authority = target.find("://").map_or(0, |scheme_end| scheme_end + 3);
    let end = target[authority..].find(['/', '?']).map_or(target.len(), |length| authority + length);
    let start = target[..end].rfind('@').map_or(authority, |at| at + 1);
    let address = &target[start..end];
    address.rsplit_once(':')?.1.parse::<u16>().ok()?;
    Some((&target[..start], address, &target[end..]))
}
