//! The stored formats. Integers are big-endian, and every record's value has this envelope:
//!
//! ```text
//! "XPRY" | version: u8 | kind: u8 | body | CRC-32 of all that: u32
//! ```
//!
//! The checksum distinguishes a later release's record, which must not be skipped, from a corrupt or foreign one.

pub mod command;
mod fields;
pub mod state;
#[cfg(test)]
mod tests;

use bytes::BufMut;
use fields::FieldReader;

const MAGIC: &[u8; 4] = b"XPRY";
const VERSION: u8 = 1;

/// A record takes no more entries once it is this long. With one more entry of the largest size it stays well below
/// the megabyte that brokers accept by default.
const FULL_RECORD_BYTES: usize = 256 * 1024;

/// Why a record cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DecodeError {
    /// It is corrupt, or something else wrote it.
    Foreign(&'static str),
    /// A later release wrote it, in this version of the format.
    Newer(u8),
}

impl From<bytes::TryGetError> for DecodeError {
    fn from(_: bytes::TryGetError) -> Self {
        TRUNCATED_FIELD
    }
}

const TRUNCATED_FIELD: DecodeError = DecodeError::Foreign("it ends in the middle of a field");

mod kind {
    pub const COMMANDS: u8 = b'C';
    pub const TAKEOVER: u8 = b'T';
    pub const BATCH: u8 = b'B';
}

/// Whether `record` starts like a batch of the state topic.
pub fn has_batch_prefix(record: &[u8]) -> bool {
    record.strip_prefix(MAGIC).is_some_and(|rest| rest.starts_with(&[VERSION, kind::BATCH]))
}

fn begin_record(kind: u8, body_bytes: usize) -> Vec<u8> {
    let mut record = Vec::with_capacity(body_bytes + 10);
    record.put_slice(MAGIC);
    record.put_slice(&[VERSION, kind]);
    record
}

fn append_checksum(mut record: Vec<u8>) -> Vec<u8> {
    record.put_u32(crc32fast::hash(&record));
    record
}

/// Verifies the envelope, and returns the kind and the body.
fn open_envelope(record: &[u8]) -> Result<(u8, FieldReader<'_>), DecodeError> {
    let parts = record
        .split_last_chunk()
        .and_then(|(checked_bytes, checksum)| Some((checked_bytes, checked_bytes.strip_prefix(MAGIC)?, checksum)));
    let Some((checked_bytes, [version, kind, body @ ..], checksum)) = parts else {
        return Err(DecodeError::Foreign("expiry did not write it"));
    };
    match *version {
        _ if crc32fast::hash(checked_bytes) != u32::from_be_bytes(*checksum) => {
            Err(DecodeError::Foreign("its checksum does not match"))
        }
        0 => Err(DecodeError::Foreign("its version is 0")),
        VERSION => Ok((*kind, FieldReader(body))),
        newer => Err(DecodeError::Newer(newer)),
    }
}
