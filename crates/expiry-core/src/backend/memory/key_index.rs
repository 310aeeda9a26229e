//! Finds a key's slot without storing the key a second time.

use std::hash::BuildHasher;

use foldhash::quality::RandomState;
use hashbrown::HashTable;

use super::SlotId;

/// Each table grows on its own, so one rehash moves only this fraction of the keys.
const TABLE_COUNT: usize = 16;

#[derive(Default)]
pub(super) struct KeyIndex {
    tables: [HashTable<SlotId>; TABLE_COUNT],
    hasher: RandomState,
}

/// Kept in each slot, so that a rehash reads no key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct KeyHash(u32);

impl KeyHash {
    #[inline]
    fn table_index(self) -> usize {
        self.0 as usize % TABLE_COUNT
    }

    /// `HashTable` picks a bucket by the low bits and tags it with the top seven.
    #[inline]
    fn to_table_hash(self) -> u64 {
        u64::from(self.0) << 32 | u64::from(self.0 / TABLE_COUNT as u32)
    }
}

impl KeyIndex {
    #[inline]
    pub fn hash(&self, key: &str) -> KeyHash {
        KeyHash(self.hasher.hash_one(key) as u32)
    }

    #[inline]
    pub fn find_id(&self, hash: KeyHash, has_key: impl Fn(SlotId) -> bool) -> Option<SlotId> {
        self.tables[hash.table_index()].find(hash.to_table_hash(), |&id| has_key(id)).copied()
    }

    #[inline]
    pub fn insert(&mut self, hash: KeyHash, id: SlotId, get_hash: impl Fn(SlotId) -> KeyHash) {
        self.tables[hash.table_index()].insert_unique(hash.to_table_hash(), id, |&id| get_hash(id).to_table_hash());
    }

    #[inline]
    pub fn remove(&mut self, hash: KeyHash, id: SlotId, get_hash: impl Fn(SlotId) -> KeyHash) {
        let table = &mut self.tables[hash.table_index()];
        if let Ok(entry) = table.find_entry(hash.to_table_hash(), |&stored| stored == id) {
            entry.remove();
        }
        if table.num_buckets() > 256 && table.len() < table.num_buckets() / 32 {
            table.shrink_to(table.len() * 2, |&id| get_hash(id).to_table_hash());
        }
    }
}
