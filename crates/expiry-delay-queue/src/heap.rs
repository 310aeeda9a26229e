use expiry_core::backend::{DeadlineIndex, Head, Millis, SlotId};

/// Four children are contiguous in memory, and make the tree half as deep as a binary heap.
const ARITY: usize = 4;

/// A min-heap that stores the index of each id, so that a cancel removes its entry immediately.
#[derive(Debug, Default)]
pub struct Heap {
    entries: Vec<Entry>,
    /// The index in `entries` of each id that is in the heap.
    indexes: Vec<u32>,
}

/// Packed to 12 bytes; with padding it would take 16.
#[derive(Clone, Copy, Debug)]
#[repr(Rust, packed(4))]
struct Entry {
    due: Millis,
    id: SlotId,
}

impl Heap {
    #[inline]
    fn get_deadline(&self, index: usize) -> Millis {
        self.entries[index].due
    }

    #[inline]
    fn set_entry(&mut self, index: usize, entry: Entry) {
        self.entries[index] = entry;
        self.indexes[entry.id as usize] = index as u32;
    }

    /// Moves the hole at `index` towards the root while its parent is later than `due`.
    #[inline]
    fn sift_up(&mut self, mut index: usize, due: Millis) -> usize {
        while index > 0 && self.get_deadline((index - 1) / ARITY) > due {
            let parent = (index - 1) / ARITY;
            self.set_entry(index, self.entries[parent]);
            index = parent;
        }
        index
    }

    /// Moves the hole at `index` towards the leaves while a child is earlier than `due`.
    #[inline]
    fn sift_down(&mut self, mut index: usize, due: Millis) -> usize {
        loop {
            let children = index * ARITY + 1..self.entries.len().min((index + 1) * ARITY + 1);
            match children.min_by_key(|&child| self.get_deadline(child)) {
                Some(child) if self.get_deadline(child) < due => {
                    self.set_entry(index, self.entries[child]);
                    index = child;
                }
                _ => return index,
            }
        }
    }
}

impl DeadlineIndex for Heap {
    fn new(_now: Millis) -> Self {
        Self::default()
    }

    #[inline]
    fn insert(&mut self, id: SlotId, due: Millis) {
        if self.indexes.len() <= id as usize {
            self.indexes.resize(id as usize + 1, 0);
        }
        self.entries.push(Entry { due, id });
        let index = self.sift_up(self.entries.len() - 1, due);
        self.set_entry(index, Entry { due, id });
    }

    #[inline]
    fn remove(&mut self, id: SlotId) {
        let hole_index = self.indexes[id as usize] as usize;
        if let Some(last) = self.entries.pop().filter(|_| hole_index < self.entries.len()) {
            let sifted_index = self.sift_up(hole_index, last.due);
            let index = if sifted_index == hole_index { self.sift_down(hole_index, last.due) } else { sifted_index };
            self.set_entry(index, last);
        } else if self.entries.is_empty() && self.indexes.len() > 1024 {
            *self = Self::default();
        }
    }

    #[inline]
    fn due_time(&self, id: SlotId) -> Millis {
        self.get_deadline(self.indexes[id as usize] as usize)
    }

    #[inline]
    fn find_head(&mut self, now: Millis) -> Head {
        let Some(&Entry { due, id }) = self.entries.first() else { return Head::Empty };
        if due <= now { Head::Due(id, due) } else { Head::NotBefore(due) }
    }
}
