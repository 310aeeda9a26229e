use std::fmt;

use expiry_core::ExpiryScheduler;
use expiry_core::backend::QueueHandle;

/// One queue of timers on RocketMQ.
///
/// It is not [keyed](expiry_core::Capabilities::keyed): a second `schedule` of a key adds a second timer, and a call
/// that looks up a timer returns [`Unsupported`](expiry_core::ErrorKind::Unsupported).
pub struct RocketMqScheduler(pub(crate) QueueHandle);

impl ExpiryScheduler for RocketMqScheduler {
    fn backend(&self) -> &QueueHandle {
        &self.0
    }
}

impl fmt::Debug for RocketMqScheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
