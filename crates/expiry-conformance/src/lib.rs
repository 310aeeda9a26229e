//! The contract of `expiry` as tests that any backend can run.
//!
//! ```
//! use std::sync::Arc;
//!
//! use expiry_core::{ExpiryScheduler, Result};
//!
//! async fn open(queue: &str) -> Result<Arc<dyn ExpiryScheduler>> {
//!     expiry_wheel::WheelScheduler::new().queue(queue).await
//! }
//!
//! expiry_conformance::conformance_tests!(wheel, open);
//! # fn main() {}
//! ```
//!
//! This generates a module `wheel` with one test for each of [`CASES`]. Each case has its own runtime and a new queue,
//! and reads the backend's [`Capabilities`](expiry_core::Capabilities): an operation that the backend lacks must return
//! `Unsupported`. If the backend is `shared` or `durable`, a second `open` of the same name must access the same
//! timers.
//!
//! Cases run on real time and mostly wait, so use more test threads than cores. They compare the server's clock with
//! this process's, so run the server on the same machine.
//!
//! [`history`] checks a recorded fault-injection run against the same contract.

mod cases;
mod catalogue;
mod fixture;
pub mod history;
mod running_workers;

pub use catalogue::{CASES, Case};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/writing-a-backend.md")]
mod manual {}
