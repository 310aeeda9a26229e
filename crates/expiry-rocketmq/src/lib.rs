//! Timers on Apache RocketMQ 5: the broker holds each one as a delayed message, and the handler checks the order.
//!
//! RocketMQ cannot find a message by its key. So a second `schedule` of a key adds a second timer, and `cancel`,
//! `reschedule`, `keep_existing`, `get`, `list`, `stats` and `retry` return
//! [`Unsupported`](expiry_core::ErrorKind::Unsupported).
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use expiry_core::{ExpiryScheduler, Timer};
//! use expiry_rocketmq::RocketMqScheduler;
//!
//! # async fn example() -> expiry_core::Result<()> {
//! let orders = RocketMqScheduler::builder(["127.0.0.1:9876"]).queue("unpaid-orders").connect().await?;
//! orders.schedule(Timer::after("order:42", Duration::from_mins(30))).await?;
//! orders.close().await
//! # }
//! ```

mod backend;
mod builder;
#[cfg(test)]
mod comparison;
mod consumer;
mod delay_policy;
mod diagnose;
mod envelope;
mod probes;
mod queue;
mod remoting;
mod scheduler;
#[cfg(test)]
mod testing;

use std::sync::Arc;

pub use builder::Builder;
pub use delay_policy::DelayMode;
use expiry_core::backend::StoreUrl;
use expiry_core::{Capabilities, ExpiryScheduler, Result};
pub use scheduler::RocketMqScheduler;

/// Connects to the queue that a `rocketmq://` URL names; see [`Builder::from_url`].
pub async fn connect(url: StoreUrl) -> Result<Arc<dyn ExpiryScheduler>> {
    Ok(Arc::new(Builder::from_url(url)?.connect().await?))
}

/// Validates `url` as [`connect`] does, without contacting a server, and returns the capabilities that hold before
/// connecting. `durable` is false, because it depends on the brokers' settings.
pub fn check_url(url: StoreUrl) -> Result<Capabilities> {
    Builder::from_url(url)?.build_context().map(|_| backend::build_capabilities(false))
}
