//! Tests of the suite and the history checker, on correct backends and on backends with injected bugs.

mod backend_faults;
mod bug_detection;
mod checker;
mod latency;
mod map_backend;
mod simulation;
mod store;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use expiry_core::backend::Batching;
use expiry_core::{ExpiryScheduler, Result};
use parking_lot::Mutex;
use store::{Faults, Server};

const BATCHING: Batching = Batching { max_writes: 200, max_bytes: 1 << 20, max_in_flight: 2, overlap_at: 16 };

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Opens a store with faults that must not affect any result: slow replies and briefly locked rows.
async fn open_slow_store(queue: &str) -> Result<Arc<dyn ExpiryScheduler>> {
    static SERVER: LazyLock<Arc<Mutex<Server>>> = LazyLock::new(|| {
        Server::new(
            1,
            Faults { latency: ms(1), lock_probability: 0.05, max_lock_duration: ms(5), ..Faults::default() },
            None,
        )
    });
    Ok(Server::connect(&SERVER, queue, BATCHING))
}

expiry_conformance::conformance_tests!(slow_store, open_slow_store);
