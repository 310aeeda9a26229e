//! The cases, with one file per rule of the contract. A case that is missing from `catalogue!` causes a dead-code
//! warning.

pub mod blocking;
pub mod cancel;
pub mod delivery;
pub mod errors;
pub mod fencing;
pub mod input;
pub mod inspect;
pub mod model;
pub mod replace;
pub mod timing;
pub mod worker;

/// Imports and helpers that most cases use.
mod prelude {
    pub use std::future::ready;
    pub use std::time::{Duration, SystemTime, UNIX_EPOCH};

    pub use expiry_core::*;
    pub use futures_util::future::try_join_all;
    pub use tokio::time::sleep;

    pub use crate::fixture::*;
    pub use crate::running_workers::*;

    /// Zero-pads `number`, so that keys sort in numeric order.
    pub fn format_key(number: usize) -> String {
        format!("order:{number:05}")
    }

    /// Returns `count` timers, all due after `delay`.
    pub fn create_timers(count: usize, delay: Duration) -> impl Iterator<Item = Timer> {
        (0..count).map(move |number| Timer::after(format_key(number), delay))
    }

    /// Asserts that `actual_keys` contains the keys numbered `0..count`, each once, in any order.
    #[track_caller]
    pub fn assert_each_key_once<'a>(actual_keys: impl IntoIterator<Item = &'a Key>, count: usize) {
        let mut actual_keys: Vec<_> = actual_keys.into_iter().collect();
        actual_keys.sort_unstable();
        for (number, key) in actual_keys.iter().enumerate() {
            assert_eq!(key.as_str(), format_key(number), "the key at index {number} is missing or duplicated");
        }
        assert_eq!(actual_keys.len(), count);
    }

    pub fn create_handler_error() -> HandlerError {
        std::io::Error::other("card declined").into()
    }
}
