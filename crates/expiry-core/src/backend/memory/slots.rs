//! A slab in chunks: growing never copies it, and an empty chunk is freed.

use std::ops::{Index, IndexMut};

use super::SlotId;

const CHUNK_LEN: usize = 1024;

pub(super) struct Slots<T> {
    /// Separate from `usage`, which every call writes: a lookup then finds this in its own core's cache.
    chunks: Vec<Box<[Entry<T>]>>,
    usage: Vec<Usage>,
    /// The chunks that are not full. The last one is filled first.
    non_full_chunks: Vec<usize>,
    len: usize,
}

enum Entry<T> {
    Occupied(T),
    Free { next_free: u16 },
}

#[derive(Clone, Copy, Default)]
struct Usage {
    occupied_count: u16,
    /// The chunk's length if it has no free entry.
    first_free: u16,
}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self { chunks: Vec::new(), usage: Vec::new(), non_full_chunks: Vec::new(), len: 0 }
    }
}

impl<T> Slots<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Every id is below this.
    pub fn end(&self) -> SlotId {
        (self.chunks.len() * CHUNK_LEN) as SlotId
    }

    #[inline]
    pub fn insert(&mut self, value: T) -> SlotId {
        let index = match self.non_full_chunks.last() {
            Some(&index) if usize::from(self.usage[index].first_free) < self.chunks[index].len() => index,
            _ => self.add_free_entries(),
        };
        let usage = &mut self.usage[index];
        let offset = usize::from(usage.first_free);
        let Entry::Free { next_free } = std::mem::replace(&mut self.chunks[index][offset], Entry::Occupied(value))
        else {
            unreachable!("the free list holds only free entries")
        };
        *usage = Usage { occupied_count: usage.occupied_count + 1, first_free: next_free };
        if usize::from(usage.occupied_count) == CHUNK_LEN {
            self.non_full_chunks.pop();
        }
        self.len += 1;
        (index * CHUNK_LEN + offset) as SlotId
    }

    /// Adds free entries to the chunk that is next to be filled, and returns its index.
    #[cold]
    fn add_free_entries(&mut self) -> usize {
        if self.non_full_chunks.is_empty() {
            self.non_full_chunks.push(self.chunks.len());
            self.chunks.push(Box::default());
            self.usage.push(Usage::default());
        }
        let index = self.non_full_chunks[self.non_full_chunks.len() - 1];
        let mut entries = std::mem::take(&mut self.chunks[index]).into_vec();
        // Only the first chunk starts small, because many queues stay small.
        let length = if index == 0 { (2 * entries.len()).max(4) } else { CHUNK_LEN };
        entries.extend((entries.len()..length).map(|offset| Entry::Free { next_free: offset as u16 + 1 }));
        self.chunks[index] = entries.into();
        index
    }

    #[inline]
    pub fn remove(&mut self, id: SlotId) -> T {
        let (index, offset) = (id as usize / CHUNK_LEN, id as usize % CHUNK_LEN);
        let usage = &mut self.usage[index];
        let free = Entry::Free { next_free: usage.first_free };
        let Entry::Occupied(value) = std::mem::replace(&mut self.chunks[index][offset], free) else {
            panic_on_vacant_slot(id)
        };
        if usize::from(usage.occupied_count) == CHUNK_LEN {
            self.non_full_chunks.push(index);
        }
        *usage = Usage { occupied_count: usage.occupied_count - 1, first_free: offset as u16 };
        // The first chunk stays, so that inserting and removing a single timer allocates nothing.
        if usage.occupied_count == 0 && index > 0 {
            (self.chunks[index], *usage) = Default::default();
        }
        self.len -= 1;
        value
    }

    #[inline]
    pub fn get(&self, id: SlotId) -> Option<&T> {
        match self.chunks.get(id as usize / CHUNK_LEN)?.get(id as usize % CHUNK_LEN)? {
            Entry::Occupied(value) => Some(value),
            Entry::Free { .. } => None,
        }
    }
}

impl<T> Index<SlotId> for Slots<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: SlotId) -> &T {
        self.get(id).unwrap_or_else(|| panic_on_vacant_slot(id))
    }
}

impl<T> IndexMut<SlotId> for Slots<T> {
    #[inline]
    fn index_mut(&mut self, id: SlotId) -> &mut T {
        let Entry::Occupied(value) = &mut self.chunks[id as usize / CHUNK_LEN][id as usize % CHUNK_LEN] else {
            panic_on_vacant_slot(id)
        };
        value
    }
}

#[cold]
fn panic_on_vacant_slot(id: SlotId) -> ! {
    panic!("slot {id} is vacant; a deadline index named a timer that was removed from it")
}
