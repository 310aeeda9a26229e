//! The position of a listing between pages.

use std::fmt;
use std::str::FromStr;

use expiry_core::{Error, Key, Result};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, percent_encode, utf8_percent_encode};

use crate::record::decode_key;

/// The score and key of the last entry that `range.lua` visited. The default is the start of a range.
pub type IndexPosition = (u64, Vec<u8>);

/// Written as `shard.scan[~last_key].key.key…`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    pub shard: usize,
    /// The server's cursor in that shard; `None` once it has been scanned to the end.
    pub scan: Option<u64>,
    /// In a listing of dead timers, `scan` and this form an [`IndexPosition`].
    pub last_key: Vec<u8>,
    /// Scanned but not yet listed. A scan may return more keys than fit in a page, and cannot be repeated.
    pub pending_keys: Vec<Key>,
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.shard, self.scan.map(|scan| scan.to_string()).unwrap_or_default())?;
        if !self.last_key.is_empty() {
            write!(f, "~{}", percent_encode(&self.last_key, NON_ALPHANUMERIC))?;
        }
        self.pending_keys.iter().try_for_each(|key| write!(f, ".{}", utf8_percent_encode(key, NON_ALPHANUMERIC)))
    }
}

impl FromStr for Cursor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parts = text.split('.');
        let mut parse = || {
            let shard = parts.next()?.parse().ok()?;
            let position = parts.next()?;
            let (scan, last_key) = position.split_once('~').unwrap_or((position, ""));
            let last_key = percent_decode_str(last_key).collect();
            let scan = Some(scan).filter(|scan| !scan.is_empty()).map(str::parse).transpose().ok()?;
            let pending_keys = parts.by_ref().map(|key| decode_key(&percent_decode_str(key).collect::<Vec<_>>()));
            Some(Self { shard, scan, last_key, pending_keys: pending_keys.collect::<Option<_>>()? })
        };
        parse().ok_or_else(create_cursor_error)
    }
}

pub fn create_cursor_error() -> Error {
    Error::invalid_input("invalid cursor: expected `next` from a page of this queue")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn cursor_round_trips_through_text(shard: usize, scan: Option<u64>, last_key: Vec<u8>, keys in prop::collection::vec("[^\0]{1,9}", 0..4)) {
            let cursor = Cursor { shard, scan, last_key, pending_keys: keys.into_iter().map(Key::from).collect() };
            prop_assert_eq!(cursor.to_string().parse::<Cursor>().unwrap(), cursor);
        }

        #[test]
        fn parse_fails_or_returns_valid_keys(text in "[0-9]?\\.[0-9]?[0.%Fé]{0,8}") {
            if let Ok(cursor) = text.parse::<Cursor>() {
                prop_assert!(cursor.pending_keys.iter().all(|key| Key::check_limits(key).is_ok()));
            }
        }
    }
}
