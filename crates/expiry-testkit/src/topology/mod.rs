//! Replicated deployments on loopback, and the faults that each supports.

pub mod kafka;
#[cfg(feature = "mysql")]
pub mod mysql;
pub mod postgres;
mod redis_admin;
mod redis_bus;
pub mod redis_cluster;
mod redis_group;
pub mod redis_sentinel;
pub mod rocketmq;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// Several private servers that together serve one URL. Its methods block, and dropping it ends the servers.
pub trait Topology: Send {
    /// The URL for `expiry::connect`. It stays valid through every fault.
    fn url(&self) -> String;

    /// The names that [`inject_fault`](Self::inject_fault) accepts.
    fn fault_names(&self) -> &'static [&'static str];

    /// Starts a fault, and returns when any failover that follows it has finished. `seed` selects the affected server.
    /// One fault is active at a time.
    fn inject_fault(&mut self, name: &str, seed: u64) -> Result<Availability>;

    /// The longest that a fault which leaves the store serving is exempt from the liveness rule, if
    /// [`inject_fault`](Self::inject_fault) can take longer than the failover.
    fn max_failover_duration(&self) -> Option<Duration> {
        None
    }

    /// Ends the fault, and returns when every server is running and every replica is in sync.
    fn clear_faults(&mut self) -> Result<()>;
}

/// Whether timers must be delivered while a fault is active.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Availability {
    /// The remaining servers hold every timer and accept writes, so the liveness rule applies.
    Serving,
    /// Some timers cannot be delivered before [`Topology::clear_faults`].
    Interrupted,
}

/// Polls `condition` until it returns true, for up to two minutes.
fn wait_until(description: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + Duration::from_mins(2);
    while !condition()? {
        ensure!(Instant::now() < deadline, "timed out waiting until {description}");
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}
