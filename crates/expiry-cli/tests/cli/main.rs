//! Runs the `expiry` binary against real servers.

#![cfg(all(unix, feature = "sqlite", feature = "postgres", feature = "mysql", feature = "redis"))]

#[cfg(any(feature = "kafka", feature = "rocketmq"))]
mod brokers;
mod doctor;
mod errors;
mod fixture;
#[cfg(target_os = "linux")]
mod host_faults;
mod import;
mod metrics;
mod migrate;
mod missing_queue;
mod store_faults;
mod test_database;
mod timers;
mod upgrade;
mod work;
