//! For backend authors. `docs/writing-a-backend.md` is the guide.
//!
//! | the backend keeps timers | it implements | and gets a scheduler from |
//! |---|---|---|
//! | in this process | [`DeadlineIndex`] | [`MemoryScheduler`](crate::MemoryScheduler) |
//! | on a server that can change a record atomically | [`Store`] | [`open_store`] |
//! | anywhere else, such as a log | [`Backend`], perhaps over a [`TimerSet`] | [`QueueHandle::open`] |
//!
//! [`transition`] defines what each operation does to a timer.

mod backoff;
mod call_deadline;
mod check;
mod erased;
mod interface;
mod lifecycle;
mod location;
mod memory;
mod options;
mod proxy;
mod queue_handle;
mod store;
pub mod transition;
mod url;

pub use async_trait::async_trait;
pub use backoff::Backoff;
pub use call_deadline::CallDeadline;
pub use check::{check_duration, check_queue_name};
pub use interface::Backend;
pub use location::{Location, Login, decode_url_part, parse_address, parse_host_list};
pub use memory::{DeadlineIndex, Head, SlotId, TimerSet};
pub(crate) use memory::{MemoryBackend, open_memory_queue};
pub use options::{CommonOptions, DEFAULT_QUEUE, DEFAULT_TIMEOUT};
pub use proxy::{Operation, Proxy, create_proxy_handle};
pub use queue_handle::QueueHandle;
pub(crate) use queue_handle::WorkerRegistration;
pub use store::{
    Batching, Caller, LeaseSearch, Store, StoreClaims, StoreConfig, WakeupTimer, WriteError, get_store, open_store,
};
pub use transition::{Write, WriteResult};
pub use url::{StoreUrl, parse_duration};

pub use crate::clock::sleep_at_most;
pub use crate::error::format_error_chain;
pub use crate::time::{Millis, ceil_millis};
