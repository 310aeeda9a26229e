//! Circular lists of ids, linked through one array, so that a cancel unlinks its timer in O(1).

use expiry_core::backend::{Millis, SlotId};

/// 16 bytes for each timer.
#[derive(Clone, Copy, Debug, Default)]
struct Node {
    /// The deadline, which fits in 48 bits, with the timer's level in the low byte.
    due_and_level: u64,
    previous: SlotId,
    next: SlotId,
}

#[derive(Debug, Default)]
pub(crate) struct Nodes(Vec<Node>);

impl Nodes {
    /// The largest id stored so far, plus one.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    fn node_mut(&mut self, id: SlotId) -> &mut Node {
        &mut self.0[id as usize]
    }

    #[inline]
    pub fn get_deadline(&self, id: SlotId) -> Millis {
        Millis(self.0[id as usize].due_and_level >> 8)
    }

    #[inline]
    pub fn get_level(&self, id: SlotId) -> usize {
        self.0[id as usize].due_and_level as u8 as usize
    }

    /// Initializes `id` as a list with one element.
    #[inline]
    pub fn init_node(&mut self, id: SlotId, due: Millis, level: usize) {
        if self.0.len() <= id as usize {
            self.0.resize(id as usize + 1, Node::default());
        }
        *self.node_mut(id) = Node { due_and_level: due.0 << 8 | level as u64, previous: id, next: id };
    }

    /// Adds `id` at the end of the list that begins with `first`.
    #[inline]
    pub fn push_back(&mut self, first: SlotId, id: SlotId) {
        let last = std::mem::replace(&mut self.node_mut(first).previous, id);
        self.node_mut(last).next = id;
        let node = self.node_mut(id);
        (node.previous, node.next) = (last, first);
    }

    /// Removes `id` from its list, and returns the next id unless the list is now empty.
    #[inline]
    pub fn unlink_node(&mut self, id: SlotId) -> Option<SlotId> {
        let Node { previous, next, .. } = *self.node_mut(id);
        self.node_mut(previous).next = next;
        self.node_mut(next).previous = previous;
        (next != id).then_some(next)
    }
}
