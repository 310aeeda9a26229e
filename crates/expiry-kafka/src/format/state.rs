//! A record of the state topic: a takeover, which has no body, or a batch of changes that apply together.
//!
//! ```text
//! epoch: u64 | base: u64 | applied offset: u64 | applied ops: u32 | partition count: u32 | (key, change)*
//! ```

use bytes::{Buf, BufMut, Bytes};
use expiry_core::backend::transition::{Phase, Record};
use expiry_core::{Key, Token};

use super::fields::{FieldReader, PutFields};
use super::{DecodeError, FULL_RECORD_BYTES, append_checksum, begin_record, kind, open_envelope};

mod tag {
    pub const PUT_NEW: u8 = 1;
    pub const PUT: u8 = 2;
    pub const UPDATE: u8 = 3;
    pub const DELETE: u8 = 4;

    pub const PENDING: u8 = 1;
    pub const RUNNING: u8 = 2;
    pub const REPLACED: u8 = 3;
    pub const CANCELLED: u8 = 4;
    pub const DEAD: u8 = 5;
}

#[derive(Debug, PartialEq, Eq)]
pub enum StateRecord {
    /// Its writer owns the partition from here on, and its offset is that owner's epoch.
    Takeover,
    Batch(Header, Vec<(Key, Change)>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The offset of the writer's takeover. The batch is void if a later takeover precedes it.
    pub epoch: i64,
    /// The records from this offset on hold every timer, so earlier ones can be deleted.
    pub base: i64,
    /// The first command that the state does not yet reflect.
    pub applied: CommandPosition,
    /// The partition count with which keys are assigned.
    pub partitions: u32,
    /// The last command record that was applied. It is stored in a Kafka record header, not in the value, so it is
    /// `None` in a batch of a process that does not write it.
    pub last_command: Option<CommandChecksum>,
}

/// Identifies a command record, so that a reader can detect that another record has replaced it at its offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CommandChecksum {
    pub offset: i64,
    /// The last four bytes of the value, which are its CRC-32 unless the record is foreign.
    checksum: [u8; 4],
}

impl CommandChecksum {
    /// The Kafka record header of a batch that holds `offset: u64 | checksum: u32`.
    pub const HEADER_NAME: &str = "expiry.last-command";

    pub fn new(offset: i64, value: &[u8]) -> Self {
        Self { offset, checksum: value.last_chunk().copied().unwrap_or_default() }
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (offset, checksum) = bytes.split_first_chunk()?;
        Some(Self { offset: u64::from_be_bytes(*offset).try_into().ok()?, checksum: checksum.try_into().ok()? })
    }

    pub fn to_bytes(self) -> Vec<u8> {
        [&self.offset.to_be_bytes()[..], &self.checksum].concat()
    }
}

/// A position in a partition of the command topic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CommandPosition {
    pub offset: i64,
    /// How many operations of the record at `offset` come before it.
    pub ops: u32,
}

impl CommandPosition {
    pub fn start_of(offset: i64) -> Self {
        Self { offset, ops: 0 }
    }

    /// Returns how many operations of the record at `offset` to skip.
    pub fn count_ops_before(self, offset: i64) -> usize {
        if offset == self.offset { self.ops as usize } else { 0 }
    }
}

/// The new state of a key's record. A change states a result, never an operation, so a replay can start anywhere.
#[derive(Debug, PartialEq, Eq)]
pub enum Change {
    Put(Record),
    /// Every field except the payload, which is unchanged.
    Update(Record),
    Delete,
}

impl Change {
    pub fn apply_to(self, slot: &mut Option<Record>) {
        *slot = match self {
            Self::Put(record) => Some(record),
            // With no record, the replay began after its `Put`, and a later `Put` restores it.
            Self::Update(record) => slot.take().map(|old| Record { payload: old.payload, ..record }),
            Self::Delete => None,
        };
    }
}

impl StateRecord {
    pub fn encode_takeover() -> Vec<u8> {
        append_checksum(begin_record(kind::TAKEOVER, 0))
    }

    pub fn decode_record(record: &[u8]) -> Result<Self, DecodeError> {
        match open_envelope(record)? {
            (kind::TAKEOVER, FieldReader([])) => Ok(Self::Takeover),
            (kind::BATCH, mut body) => {
                let header = Header {
                    epoch: body.read_offset()?,
                    base: body.read_offset()?,
                    applied: CommandPosition { offset: body.read_offset()?, ops: body.0.try_get_u32()? },
                    partitions: body.0.try_get_u32()?,
                    last_command: None,
                };
                Ok(Self::Batch(header, body.read_entries(read_change)?))
            }
            _ => Err(DecodeError::Foreign("it is not a state record")),
        }
    }
}

/// The changes of the next batch.
#[derive(Default)]
pub struct BatchWriter(Vec<u8>);

impl BatchWriter {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.0.len() >= FULL_RECORD_BYTES
    }

    /// Returns about how many bytes [`push_put`](Self::push_put) adds.
    pub fn estimate_size(key_bytes: usize, record: &Record) -> u64 {
        let history_bytes = if record.is_new() { 0 } else { 24 + record.last_error.as_ref().map_or(0, String::len) };
        (15 + key_bytes + record.payload.len() + history_bytes) as u64
    }

    pub fn push_put(&mut self, key: &str, record: &Record) {
        self.0.put_text(key);
        if record.is_new() {
            self.0.put_u8(tag::PUT_NEW);
            self.0.put_u64(record.deadline.0);
        } else {
            self.put_fields(tag::PUT, record);
        }
        self.0.put_payload(&record.payload);
    }

    /// Adds a record whose payload is unchanged, or a deletion.
    pub fn push_update(&mut self, key: &str, record: Option<&Record>) {
        self.0.put_text(key);
        match record {
            Some(record) => self.put_fields(tag::UPDATE, record),
            None => self.0.put_u8(tag::DELETE),
        }
    }

    /// Returns the record, and leaves the writer empty.
    pub fn finish_record(&mut self, header: Header) -> Vec<u8> {
        let mut record = begin_record(kind::BATCH, 32 + self.0.len());
        record.put_i64(header.epoch);
        record.put_i64(header.base);
        record.put_i64(header.applied.offset);
        record.put_u32(header.applied.ops);
        record.put_u32(header.partitions);
        record.append(&mut self.0);
        append_checksum(record)
    }

    fn put_fields(&mut self, tag: u8, record: &Record) {
        let phase = match record.phase {
            Phase::Pending => tag::PENDING,
            Phase::Running(_) => tag::RUNNING,
            Phase::Replaced(_) => tag::REPLACED,
            Phase::Cancelled(_) => tag::CANCELLED,
            Phase::Dead => tag::DEAD,
        };
        self.0.put_slice(&[tag, phase]);
        if let Some(token) = record.phase.token() {
            self.0.put_u64(token.0);
        }
        self.0.put_u64(record.deadline.0);
        self.0.put_u64(record.next_claim.0);
        self.0.put_u32(record.attempts);
        self.0.put_slice(&[record.expired_lease_count, record.claimed.into()]);
        self.0.put_last_error(record.last_error.as_deref());
    }
}

fn read_change(body: &mut FieldReader<'_>) -> Result<Change, DecodeError> {
    Ok(match body.0.try_get_u8()? {
        tag::PUT_NEW => Change::Put(Record::new(body.read_time()?, body.read_payload()?)),
        tag::PUT => {
            let fields = read_fields(body)?;
            Change::Put(Record { payload: body.read_payload()?, ..fields })
        }
        tag::UPDATE => Change::Update(read_fields(body)?),
        tag::DELETE => Change::Delete,
        _ => return Err(DecodeError::Foreign("it holds an unknown change")),
    })
}

fn read_fields(body: &mut FieldReader<'_>) -> Result<Record, DecodeError> {
    let phase = match body.0.try_get_u8()? {
        tag::PENDING => Phase::Pending,
        tag::RUNNING => Phase::Running(Token(body.0.try_get_u64()?)),
        tag::REPLACED => Phase::Replaced(Token(body.0.try_get_u64()?)),
        tag::CANCELLED => Phase::Cancelled(Token(body.0.try_get_u64()?)),
        tag::DEAD => Phase::Dead,
        _ => return Err(DecodeError::Foreign("it holds an unknown phase")),
    };
    Ok(Record {
        phase,
        deadline: body.read_time()?,
        next_claim: body.read_time()?,
        attempts: body.0.try_get_u32()?,
        expired_lease_count: body.0.try_get_u8()?,
        claimed: body.read_flag()?,
        last_error: body.read_last_error()?,
        payload: Bytes::new(),
    })
}
