//! An in-process backend of `expiry` on a hierarchical timing wheel: `wheel://`.
//!
//! Scheduling, cancelling and claiming cost O(1), to the millisecond and at any horizon. Timers do not survive the
//! process.

mod level;
mod nodes;
mod wheel;

use expiry_core::MemoryScheduler;
pub use wheel::Wheel;

/// A scheduler on a [`Wheel`]. Create one with `WheelScheduler::new()`.
pub type WheelScheduler = MemoryScheduler<Wheel>;
