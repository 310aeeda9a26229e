//! Loopback ports that stay reserved for a server while it is down.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::Range;

use anyhow::{Result, bail};
use socket2::{Domain, Socket, Type};

use super::install::create_cache_subdirectory;

/// Below the range from which the kernel numbers outgoing connections, one of which could take the port of a killed
/// server. That also holds for a Redis Cluster node's bus port.
const PORT_RANGE: Range<u16> = 10_000..20_000;
const CLUSTER_BUS_OFFSET: u16 = 10_000;
const BLOCK_SIZE: u16 = 5;

/// A port and the two on each side of it, reserved among all processes that share the cache directory.
#[derive(Debug)]
pub struct Ports {
    /// The port in the middle.
    pub main: u16,
    _lock: File,
}

impl Ports {
    /// Finds free ports and holds them until dropped.
    pub fn reserve() -> Result<Self> {
        let locks = create_cache_subdirectory("ports")?;
        let blocks = PORT_RANGE.len() / usize::from(BLOCK_SIZE);
        // A random start keeps a leftover client of a finished test from reaching the next test's server.
        for first in PORT_RANGE.step_by(BLOCK_SIZE.into()).cycle().skip(fastrand::usize(..blocks)).take(blocks) {
            let main = first + BLOCK_SIZE / 2;
            let lock = File::create(locks.join(main.to_string()))?;
            let is_free = |port| try_bind(port).is_ok();
            if lock.try_lock().is_ok() && (first..first + BLOCK_SIZE).chain([main + CLUSTER_BUS_OFFSET]).all(is_free) {
                return Ok(Self { main, _lock: lock });
            }
        }
        bail!("no free loopback ports in {PORT_RANGE:?}")
    }
}

/// Does not listen, so that a copy of the socket in a process that another thread is starting blocks no server.
fn try_bind(port: u16) -> io::Result<()> {
    let probe = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    probe.set_reuse_address(true)?;
    probe.bind(&SocketAddrV4::new(Ipv4Addr::LOCALHOST, port).into())
}
