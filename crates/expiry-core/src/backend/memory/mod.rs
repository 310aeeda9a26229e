//! Timers stored in this process.

mod key_index;
mod memory_backend;
mod shards;
mod slots;
mod timer_set;

pub(crate) use memory_backend::{MemoryBackend, open_memory_queue};
pub use timer_set::TimerSet;

use crate::time::Millis;

/// A timer's slot in a [`TimerSet`]. Ids are small and reused, so an index can keep its data in a `Vec`.
pub type SlotId = u32;

/// Orders a [`TimerSet`] by time. It reads no clock, and no call does more than a bounded amount of work.
pub trait DeadlineIndex: Send + 'static {
    /// An empty index. `now` is only a hint: any time may be inserted or queried later.
    fn new(now: Millis) -> Self;

    /// Adds an id that is not in the index. `due` is at most [`Millis::MAX`].
    fn insert(&mut self, id: SlotId, due: Millis);

    /// Removes an id that is in the index.
    fn remove(&mut self, id: SlotId);

    /// The time with which an id in the index was inserted.
    fn due_time(&self, id: SlotId) -> Millis;

    /// Finds the earliest entry, as of `now`.
    fn find_head(&mut self, now: Millis) -> Head;
}

/// The result of [`DeadlineIndex::find_head`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Head {
    /// This id is due, and none is older.
    Due(SlotId, Millis),
    /// The index did one step of maintenance, and needs more to find its earliest entry. Call again at once.
    Busy,
    /// Nothing is due before this time. Call again then; if it has passed, the index has maintenance to do.
    NotBefore(Millis),
    /// The index is empty.
    Empty,
}
