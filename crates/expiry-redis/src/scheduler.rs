//! The handle that a builder returns.

use expiry_core::ExpiryScheduler;
use expiry_core::backend::QueueHandle;

/// A queue on Redis. A clone is the same handle: closing one closes both.
#[derive(Clone, Debug)]
pub struct RedisScheduler(pub(crate) QueueHandle);

impl ExpiryScheduler for RedisScheduler {
    fn backend(&self) -> &QueueHandle {
        &self.0
    }
}
