//! The Apache Kafka backend of `expiry`: durable, cancellable timers that scale out by partition.
//!
//! Kafka has no delay and no compare-and-set, so a queue is two logs with the same partitions:
//!
//! - Any process appends *commands* (schedule, cancel, …), whose result is `Recorded`.
//! - The worker that owns a partition applies them to timers in its memory, and appends their new state to the
//!   *state* log. It returns a timer only after reading every command acknowledged before the deadline, and after
//!   its claim is stored. A later owner fences it through that same log.
//!
//! `get`, `list` and `stats` replay both logs. Applications connect with `expiry::connect("kafka://…")`, or with
//! [`KafkaScheduler::builder`] on a client configuration of their own. The `tls` feature adds TLS and SCRAM through the
//! system's OpenSSL.

mod backend;
mod builder;
mod client;
mod commands;
mod format;
mod handover;
mod inspector;
mod owner;
mod partition_source;
mod partition_state;
mod probes;
mod scheduler;
mod topics;
mod url;

use std::sync::Arc;
use std::thread::{self, JoinHandle};

pub use builder::Builder;
use expiry_core::backend::StoreUrl;
use expiry_core::{Capabilities, Error, ExpiryScheduler, Result};
pub use rdkafka::ClientConfig;
pub use scheduler::KafkaScheduler;

/// A claim or a page of `list` takes no more timers once their payloads reach this size.
const MAX_RESPONSE_BYTES: usize = 16 << 20;

/// Opens the queue that a `kafka://` URL describes.
pub async fn connect(url: StoreUrl) -> Result<Arc<dyn ExpiryScheduler>> {
    Ok(Arc::new(Builder::from_url(url)?.connect().await?))
}

/// Validates `url` and its options as [`connect`] does, without contacting a broker.
///
/// Returns the capabilities that hold before connecting: `durable` depends on the topics' settings, so it is false.
pub fn check_url(url: StoreUrl) -> Result<Capabilities> {
    Builder::from_url(url)?.create_settings()?;
    Ok(backend::create_capabilities(false))
}

fn spawn_thread(name: String, run: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let result = thread::Builder::new().name(name.clone()).spawn(run);
    result.map_err(|error| Error::unavailable(format_args!("cannot spawn thread {name}: {error}")))
}
