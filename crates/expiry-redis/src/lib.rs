//! The Redis and Valkey backend of `expiry`: standalone, behind Sentinel, or on a cluster.
//!
//! Timers are stored in a sorted set and two hashes, which short scripts change in batches, using the server's clock. A
//! worker is notified of new timers in one of three ways, see [`Wake`]. No signal contains a timer, so a lost signal
//! loses no timer.
//!
//! Open a queue with `expiry::connect("redis://…")`, or on the application's own client:
//!
//! ```no_run
//! # async fn open() -> Result<(), Box<dyn std::error::Error>> {
//! use expiry_redis::{Builder, Wake, redis};
//!
//! let client = redis::Client::open("redis://127.0.0.1:6379")?;
//! let orders = Builder::new(client).queue("unpaid-orders").wake(Wake::DelayQueue).connect().await?;
//! # Ok(())
//! # }
//! ```

mod builder;
mod layout;
mod options;
mod record;
mod scheduler;
mod scripts;
mod server;
mod store;
mod url;

use std::sync::Arc;

pub use builder::Builder;
use expiry_core::backend::StoreUrl;
use expiry_core::{Capabilities, ExpiryScheduler, Result};
pub use options::Wake;
/// The client library, at the version that [`Builder`] takes.
pub use redis;
pub use scheduler::RedisScheduler;

/// Opens the queue that a URL names. The schemes are `redis`, `redis+cluster` and `redis+sentinel`, each also with
/// `rediss` for TLS, and `redis+unix`. `valkey`, `valkeys`, `valkey+unix` and `unix` are aliases.
///
/// # Errors
/// If the URL is invalid, and as [`Builder::connect`].
pub async fn connect(url: StoreUrl) -> Result<Arc<dyn ExpiryScheduler>> {
    let redacted_url = url.to_string();
    let scheduler = url::parse(url)?.connect().await.map_err(|error| error.with_context(redacted_url))?;
    Ok(Arc::new(scheduler))
}

/// Validates `url` as [`connect`] does, without contacting a server. Returns the capabilities that hold before
/// connecting: `durable` is false, and `require=durable` is checked only by `connect`.
///
/// # Errors
/// If the URL or one of its options is invalid.
pub fn check_url(url: StoreUrl) -> Result<Capabilities> {
    let redacted_url = url.to_string();
    let builder = url::parse(url)?;
    builder.check_limits().map_err(|error| error.with_context(redacted_url))?;
    Ok(builder.options.to_capabilities(false))
}
