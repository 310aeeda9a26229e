//! Tests against real servers. With `EXPIRY_TEST_REDIS_KIND=6.2` or `valkey` they all run on that server instead.

mod cluster;
mod conformance;
mod connecting;
mod diagnosis;
mod failover;
mod faults;
mod format;
mod limits;
mod listing;
mod queue_lifecycle;
mod response_size;
mod sentinel;
mod settings;
mod support;
#[cfg(feature = "tls")]
mod tls;
mod wake_modes;
