//! Runs the conformance suite on the wheel.

use expiry_core::ExpiryScheduler;
use expiry_wheel::WheelScheduler;

expiry_conformance::conformance_tests!(wheel, async |queue| WheelScheduler::new().queue(queue).await);
