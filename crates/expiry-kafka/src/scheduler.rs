use expiry_core::ExpiryScheduler;
use expiry_core::backend::QueueHandle;

/// One queue of timers in Kafka. [`KafkaScheduler::builder`] creates one.
#[derive(Debug)]
pub struct KafkaScheduler(pub(crate) QueueHandle);

impl ExpiryScheduler for KafkaScheduler {
    fn backend(&self) -> &QueueHandle {
        &self.0
    }
}
