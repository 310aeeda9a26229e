//! A queue's options.

use std::str::FromStr;
use std::time::Duration;

use expiry_core::backend::check_duration;
use expiry_core::{Capabilities, Capability, Error, Result};

use crate::layout::MAX_SHARD_COUNT;

/// How an idle worker is notified of a timer that another process schedules. Use the same mode in every process of a
/// queue.
///
/// In every mode, the worker sleeps until the next known deadline, and polls for timers whose signal it missed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Wake {
    /// A message is published when a timer becomes the first entry of the sorted set.
    #[default]
    SortedSet,
    /// A shadow key expires when the first entry of the sorted set is due. The server must have
    /// `notify-keyspace-events` on, and sends the event when it finds the key, usually within 100 ms.
    Keyspace,
    /// No pub/sub. The worker waits locally for the next deadline, which it takes from this process's writes and
    /// from Redis at start, at each claim and at each poll.
    DelayQueue,
}

impl Wake {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::SortedSet => "sorted-set",
            Self::Keyspace => "keyspace",
            Self::DelayQueue => "delay-queue",
        }
    }
}

impl FromStr for Wake {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = [Self::SortedSet, Self::Keyspace, Self::DelayQueue].into_iter().find(|wake| wake.as_str() == name);
        found.ok_or_else(|| Error::invalid_input("expected sorted-set, keyspace or delay-queue"))
    }
}

/// The Redis-specific options, which all queues of one `Builder` share.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Options {
    pub wake: Wake,
    pub poll_interval: Option<Duration>,
    pub shards: Option<u16>,
    /// `None` unless the application set it.
    pub wait_for_replicas: Option<u16>,
    pub wait_for_aof: bool,
    pub allow_data_loss: bool,
}

impl Options {
    pub fn poll_interval(&self) -> Duration {
        // Without pub/sub, only polling finds the timers of other processes, so it is more frequent.
        let default_millis = if self.wake == Wake::DelayQueue { 250 } else { 1000 };
        self.poll_interval.unwrap_or(Duration::from_millis(default_millis))
    }

    pub fn to_capabilities(self, is_durable: bool) -> Capabilities {
        let resolution = match self.wake {
            Wake::SortedSet => Duration::from_millis(1),
            // Redis puts no bound on how late it finds an expired key, so only the poll interval is guaranteed.
            Wake::Keyspace | Wake::DelayQueue => self.poll_interval(),
        };
        Capabilities::with_all_flags(resolution).with_flag(Capability::Durable, is_durable)
    }

    pub fn check_limits(&self) -> Result<()> {
        if let Some(shards) = self.shards
            && !(1..=MAX_SHARD_COUNT).contains(&shards)
        {
            return Err(Error::invalid_input(format_args!("`shards` must be 1 to {MAX_SHARD_COUNT}, got {shards}")));
        }
        check_duration("poll interval", self.poll_interval())
    }
}
