//! An in-process backend of `expiry` on an indexed heap: `delay-queue://`.
//!
//! Scheduling, cancelling and claiming cost O(log n), and nothing happens between deadlines. Timers do not survive
//! the process.

mod heap;

use expiry_core::MemoryScheduler;
pub use heap::Heap;

/// A scheduler on a [`Heap`]. Create one with `DelayQueueScheduler::new()`.
pub type DelayQueueScheduler = MemoryScheduler<Heap>;
