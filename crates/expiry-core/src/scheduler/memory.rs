use std::fmt;
use std::marker::PhantomData;
use std::time::SystemTime;

use super::ExpiryScheduler;
use crate::backend::{CommonOptions, DeadlineIndex, MemoryBackend, QueueHandle, StoreUrl, open_memory_queue};
use crate::{Capabilities, Error, Result};

/// An [`ExpiryScheduler`] in this process, ordered by the index `I`. It has no task of its own.
///
/// Its timers exist until the last handle to any of its queues is dropped.
pub struct MemoryScheduler<I>(QueueHandle, PhantomData<fn() -> I>);

impl<I: DeadlineIndex> MemoryScheduler<I> {
    /// An empty queue named `default`, on the clock of [`now`](crate::now).
    pub fn new() -> Self {
        Self::with_clock(crate::now)
    }

    /// An empty queue named `default`, on a clock of your own.
    pub fn with_clock(clock: impl Fn() -> SystemTime + Send + Sync + 'static) -> Self {
        Self(open_memory_queue::<I>(clock, CommonOptions::default()), PhantomData)
    }

    /// An empty queue as `url` describes it.
    pub fn from_url(url: StoreUrl) -> Result<Self> {
        Ok(Self(open_memory_queue::<I>(crate::now, Self::parse_options(url)?), PhantomData))
    }

    /// Checks `url`, and returns the capabilities of its queue.
    pub fn check_url(url: StoreUrl) -> Result<Capabilities> {
        Self::parse_options(url).map(|_| MemoryBackend::<I>::static_capabilities())
    }

    fn parse_options(mut url: StoreUrl) -> Result<CommonOptions> {
        let options = url.take_common()?;
        url.reject_unknown_options()?;
        if !matches!(url.location(), "" | "/") {
            let scheme = url.scheme();
            return Err(Error::invalid_input(format_args!("{scheme}:// takes no address; name a queue with ?queue=")));
        }
        options.check_capabilities(MemoryBackend::<I>::static_capabilities()).map(|()| options)
    }
}

impl<I: DeadlineIndex> Default for MemoryScheduler<I> {
    fn default() -> Self {
        Self::new()
    }
}

impl<I> ExpiryScheduler for MemoryScheduler<I> {
    #[inline]
    fn backend(&self) -> &QueueHandle {
        &self.0
    }
}

impl<I> fmt::Debug for MemoryScheduler<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
