//! The library through its public API, on the backends that need no server.

mod batch_errors;
mod closing;
mod conveniences;
mod fixture;
mod indexes;
mod lazy;
mod log_capture;
mod many_queues;
mod memory;
mod sweep;
mod telemetry;
mod time;
mod urls;
mod worker;
mod worker_errors;
mod write_filter;
