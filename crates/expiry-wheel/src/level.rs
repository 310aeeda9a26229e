//! One level of the wheel: a circular array of slots, each a list of the timers due in one time range.

use expiry_core::backend::{Millis, SlotId};

use crate::nodes::Nodes;

/// A slot is `1 << BITS` times as wide as those of the level below.
pub(crate) const LEVEL_BITS: usize = 6;
/// Covers two slots of the level above: the current one, and the next, which is cascaded before it starts.
const SLOT_COUNT: usize = 2 << LEVEL_BITS;

#[derive(Debug)]
pub(crate) struct Level {
    /// A slot is `1 << shift` milliseconds wide.
    shift: usize,
    occupied: u128,
    first_ids: [SlotId; SLOT_COUNT],
}

/// An occupied slot.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub start: u64,
    pub first: SlotId,
}

impl Level {
    pub fn new(level_index: usize) -> Self {
        Self { shift: level_index * LEVEL_BITS, occupied: 0, first_ids: [0; SLOT_COUNT] }
    }

    pub fn width(&self) -> u64 {
        1 << self.shift
    }

    #[inline]
    fn get_slot_index(&self, time: u64) -> usize {
        (time >> self.shift) as usize % SLOT_COUNT
    }

    #[inline]
    pub fn push(&mut self, nodes: &mut Nodes, id: SlotId, due: Millis) {
        let slot_index = self.get_slot_index(due.0);
        if self.occupied & 1 << slot_index == 0 {
            self.occupied |= 1 << slot_index;
            self.first_ids[slot_index] = id;
        } else {
            nodes.push_back(self.first_ids[slot_index], id);
        }
    }

    #[inline]
    pub fn remove(&mut self, nodes: &mut Nodes, id: SlotId) {
        let slot_index = self.get_slot_index(nodes.get_deadline(id).0);
        match nodes.unlink_node(id) {
            None => self.occupied &= !(1 << slot_index),
            Some(next) if self.first_ids[slot_index] == id => self.first_ids[slot_index] = next,
            Some(_) => {}
        }
    }

    /// The earliest occupied slot. No timer in this level may be due before `cursor`.
    #[inline]
    pub fn find_earliest_slot(&self, cursor: u64) -> Option<Slot> {
        if self.occupied == 0 {
            return None;
        }
        let distance = self.occupied.rotate_right(self.get_slot_index(cursor) as u32).trailing_zeros();
        let start = ((cursor >> self.shift) + u64::from(distance)) << self.shift;
        Some(Slot { start, first: self.first_ids[self.get_slot_index(start)] })
    }
}
