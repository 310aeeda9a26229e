use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;

use compact_str::CompactString;

use crate::{Error, Result};

/// The name of a timer within its queue: 1 to [`Key::MAX_BYTES`] bytes without NUL, compared by byte.
///
/// It dereferences to `&str`. Up to 24 bytes need no allocation. The limits are checked by the call that takes it.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(CompactString);

impl Key {
    /// The maximum length of a key.
    pub const MAX_BYTES: usize = 512;

    /// The key as text.
    #[inline]
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Checks `key` against the limits.
    #[inline]
    pub fn check_limits(key: &str) -> Result<()> {
        if (1..=Self::MAX_BYTES).contains(&key.len()) && !key.as_bytes().contains(&0) {
            return Ok(());
        }
        Err(Error::invalid_input(match key.len() {
            0 => format!("the key is empty; a key is 1 to {} bytes", Self::MAX_BYTES),
            1..=Self::MAX_BYTES => format!("the key {key:?} contains a NUL character, which no backend can store"),
            bytes => format!("the key is {bytes} bytes long; the limit is {}", Self::MAX_BYTES),
        }))
    }
}

impl Deref for Key {
    type Target = str;

    #[inline]
    fn deref(&self) -> &str {
        &self.0
    }
}

impl AsRef<str> for Key {
    fn as_ref(&self) -> &str {
        self
    }
}

impl Borrow<str> for Key {
    fn borrow(&self) -> &str {
        self
    }
}

impl From<&str> for Key {
    #[inline]
    fn from(key: &str) -> Self {
        Self(key.into())
    }
}

impl From<&String> for Key {
    #[inline]
    fn from(key: &String) -> Self {
        key.as_str().into()
    }
}

impl From<String> for Key {
    /// Copies, so that a short key goes inline and a long one keeps no spare capacity.
    #[inline]
    fn from(key: String) -> Self {
        key.as_str().into()
    }
}

impl From<&Key> for Key {
    fn from(key: &Key) -> Self {
        key.clone()
    }
}

impl From<Key> for String {
    fn from(key: Key) -> Self {
        key.0.into()
    }
}

impl PartialEq<str> for Key {
    fn eq(&self, other: &str) -> bool {
        self.as_str() == other
    }
}

impl PartialEq<&str> for Key {
    fn eq(&self, other: &&str) -> bool {
        self.as_str() == *other
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}
