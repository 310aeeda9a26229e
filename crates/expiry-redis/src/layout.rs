//! The Redis keys of a queue, and the mapping from timers to shards. All of it is part of the stored format.

use std::sync::atomic::AtomicBool;

use crc16::{State, XMODEM};
use expiry_core::{Error, Key, Result};

pub const MAX_SHARD_COUNT: u16 = 256;
pub const CLUSTER_SLOT_COUNT: u16 = 16384;

/// The keys of one shard. They share a hash tag, so a cluster keeps them on one node.
#[derive(Debug)]
pub struct Shard {
    pub slot: u16,
    pub index: String,
    pub payloads: String,
    pub states: String,
    /// A channel or a shadow key, depending on the wake mode.
    pub wake: String,
    /// The hash of unreadable records.
    pub quarantine: String,
    /// The queue's [description](format_description). That of shard 0 is authoritative; the others are copies.
    pub description: String,
    /// Whether a write of this handle has found that key, so that its absence means lost data and not a first use.
    pub had_description: AtomicBool,
}

impl Shard {
    pub fn new(queue: &str, shard_index: u16) -> Self {
        let tag = format!("{queue}:{shard_index}");
        let key = |part| format!("expiry:{{{tag}}}:{part}");
        Self {
            slot: State::<XMODEM>::calculate(tag.as_bytes()) % CLUSTER_SLOT_COUNT,
            index: key("index"),
            payloads: key("payloads"),
            states: key("states"),
            wake: key("wake"),
            quarantine: key("aside"),
            description: key("queue"),
            had_description: AtomicBool::new(false),
        }
    }

    /// `KEYS`, as `keys.lua` reads them.
    pub fn script_keys(&self) -> [&str; 6] {
        [&self.index, &self.payloads, &self.states, &self.wake, &self.quarantine, &self.description]
    }
}

/// The index of the shard that holds `key`.
pub fn get_shard_index(key: &str, shard_count: usize) -> usize {
    if shard_count == 1 { 0 } else { usize::from(State::<XMODEM>::calculate(key.as_bytes())) % shard_count }
}

/// The first shard count under which each key in `keys_by_shard` belongs to its shard: `preferred_count`, or else the
/// lowest.
pub fn infer_shard_count(keys_by_shard: &[Vec<Key>], preferred_count: u16) -> Option<u16> {
    std::iter::once(preferred_count).chain(1..=MAX_SHARD_COUNT).find(|&count| {
        let mut shards = keys_by_shard.iter().enumerate();
        shards.all(|(index, keys)| keys.iter().all(|key| get_shard_index(key, count.into()) == index))
    })
}

const DESCRIPTION_PREFIX: &str = "format=1 shards=";

/// The value of the `queue` key for a queue with `shard_count` shards.
pub fn format_description(shard_count: u16) -> String {
    format!("{DESCRIPTION_PREFIX}{shard_count}")
}

/// Returns the shard count in `description`, which must equal `expected_count` if that is given.
pub fn parse_shard_count(queue: &str, description: &[u8], expected_count: Option<u16>) -> Result<u16> {
    let stored_count =
        str::from_utf8(description).ok().and_then(|text| text.strip_prefix(DESCRIPTION_PREFIX)?.parse().ok());
    match (stored_count.filter(|shard_count| (1..=MAX_SHARD_COUNT).contains(shard_count)), expected_count) {
        (Some(stored_count), Some(expected_count)) if stored_count != expected_count => {
            Err(Error::invalid_input(format_args!(
                "queue {queue} was created with shards={stored_count}, not {expected_count}; leave `shards` out, \
                 or export the queue and import it into a new one"
            )))
        }
        (Some(stored_count), _) => Ok(stored_count),
        (None, _) => Err(Error::unsupported(format_args!(
            "queue {queue} is not in format 1, according to the key {}; upgrade expiry or use another queue",
            Shard::new(queue, 0).description
        ))),
    }
}
