//! The benchmarks of expiry; `docs/benchmarks.md` describes the method.
//!
//! A [`Series`] gives each run an empty store and a process of its own, so that no run inherits another's heap. That
//! process is another instance of the program, in which [`run_main_or_job`] runs one [`Workload`] on one [`System`].

mod heap;
mod job;
mod options;
mod orders;
#[cfg(feature = "report")]
pub mod report;
mod runner;
mod series;
mod stores;
mod systems;
mod workloads;

pub use options::{Options, System, Workload};
pub use orders::{Order, OrderFactory};
pub use runner::run_main_or_job;
pub use series::{ResultRecord, Series};
pub use stores::{EmptyStore, get_server_kind, start_private_server, supports_proxy};
