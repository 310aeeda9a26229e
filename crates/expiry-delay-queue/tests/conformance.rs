//! Runs the conformance suite on the delay queue.

use expiry_core::ExpiryScheduler;
use expiry_delay_queue::DelayQueueScheduler;

expiry_conformance::conformance_tests!(delay_queue, async |queue| DelayQueueScheduler::new().queue(queue).await);
