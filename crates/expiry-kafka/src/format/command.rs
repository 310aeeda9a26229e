//! A record of the command topic: the operations of one call that belong to one partition.
//!
//! ```text
//! partition count: u32 | sender's clock, ns: u64 | (key, operation)*
//! ```
//!
//! Its Kafka key, which is optional, is a [`RecordId`].

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::{Buf, BufMut};
use expiry_core::backend::transition::Op;
use expiry_core::{Deadline, History, Key, Outcome, Token};

use super::fields::{FieldReader, PutFields};
use super::{DecodeError, FULL_RECORD_BYTES, append_checksum, begin_record, kind, open_envelope};

mod tag {
    pub const SCHEDULE: u8 = 1;
    pub const CANCEL: u8 = 2;
    pub const RESCHEDULE: u8 = 3;
    pub const REVIVE: u8 = 4;
    pub const SETTLE: u8 = 5;

    pub const DONE: u8 = 1;
    pub const RETRY: u8 = 2;
    pub const SNOOZE: u8 = 3;
    pub const AGAIN: u8 = 4;
    pub const DEAD: u8 = 5;
    pub const RELEASE: u8 = 6;
    pub const EXTEND: u8 = 7;
}

/// The partition of a key. This is part of the format: every client must agree on it.
pub fn compute_partition(key: &str, partitions: u32) -> i32 {
    (crc32fast::hash(key.as_bytes()) % partitions) as i32
}

/// Distinguishes a command record from every other one, except from a copy that a retry stored.
///
/// ```text
/// sender: u64 | sequence: u64 | timeout, ms: u32
/// ```
#[derive(Clone, Copy)]
pub struct RecordId {
    /// Random for each handle.
    pub sender: u64,
    pub sequence: u64,
    /// How long the sender retries the record.
    pub timeout: Duration,
}

impl RecordId {
    const ENCODED_BYTES: usize = 20;

    pub fn from_bytes(mut bytes: &[u8]) -> Option<Self> {
        (bytes.len() == Self::ENCODED_BYTES).then(|| Self {
            sender: bytes.get_u64(),
            sequence: bytes.get_u64(),
            timeout: Duration::from_millis(bytes.get_u32().into()),
        })
    }

    pub fn to_bytes(self) -> [u8; Self::ENCODED_BYTES] {
        let mut bytes = [0; Self::ENCODED_BYTES];
        let mut remaining = &mut bytes[..];
        remaining.put_u64(self.sender);
        remaining.put_u64(self.sequence);
        remaining.put_u32(self.timeout.as_millis().try_into().unwrap_or(u32::MAX));
        bytes
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Commands {
    /// The partition count with which the sender assigned keys.
    pub partitions: u32,
    /// The time of every operation, so that each process that applies them computes the same timers.
    pub sent_at: SystemTime,
    pub ops: Vec<(Key, Op)>,
}

impl Commands {
    pub fn decode_record(record: &[u8]) -> Result<Self, DecodeError> {
        let (kind::COMMANDS, mut body) = open_envelope(record)? else {
            return Err(DecodeError::Foreign("it is not a command"));
        };
        let partitions = body.0.try_get_u32()?;
        let sent_at = UNIX_EPOCH + Duration::from_nanos(body.0.try_get_u64()?);
        Ok(Self { partitions, sent_at, ops: body.read_entries(read_op)? })
    }
}

pub struct CommandWriter {
    record: Vec<u8>,
    sent_at: SystemTime,
}

impl CommandWriter {
    pub fn new(partitions: u32, sent_at: SystemTime) -> Self {
        let mut record = begin_record(kind::COMMANDS, 160);
        record.put_u32(partitions);
        record.put_u64(sent_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64);
        Self { record, sent_at }
    }

    pub fn is_full(&self) -> bool {
        self.record.len() >= FULL_RECORD_BYTES
    }

    pub fn push(&mut self, key: &str, op: &Op) {
        self.record.put_text(key);
        match op {
            Op::Schedule { deadline, payload, keep_existing, history } => {
                self.put_deadline(tag::SCHEDULE, *deadline);
                self.record.put_payload(payload);
                self.record.put_slice(&[u8::from(*keep_existing), history.is_some().into()]);
                if let Some(history) = history {
                    self.record.put_u32(history.attempts);
                    self.record.put_slice(&[u8::from(history.claimed), history.dead.into()]);
                    self.record.put_last_error(history.last_error.as_deref());
                }
            }
            Op::Cancel => self.record.put_u8(tag::CANCEL),
            Op::Reschedule(deadline) => self.put_deadline(tag::RESCHEDULE, *deadline),
            Op::Retry => self.record.put_u8(tag::REVIVE),
            Op::Settle(token, outcome) => {
                self.record.put_u8(tag::SETTLE);
                self.record.put_u64(token.0);
                self.put_outcome(outcome);
            }
        }
    }

    pub fn finish_record(self) -> Vec<u8> {
        append_checksum(self.record)
    }

    fn put_outcome(&mut self, outcome: &Outcome) {
        match outcome {
            Outcome::Done => self.record.put_u8(tag::DONE),
            Outcome::Retry { after, error } => {
                self.put_duration(tag::RETRY, *after);
                self.record.put_error(error);
            }
            Outcome::Snooze(deadline) => self.put_deadline(tag::SNOOZE, *deadline),
            Outcome::Again(deadline) => self.put_deadline(tag::AGAIN, *deadline),
            Outcome::Dead { error } => {
                self.record.put_u8(tag::DEAD);
                self.record.put_error(error);
            }
            Outcome::Release { after } => self.put_duration(tag::RELEASE, *after),
            Outcome::Extend(lease) => self.put_duration(tag::EXTEND, *lease),
        }
    }

    fn put_deadline(&mut self, tag: u8, deadline: Deadline) {
        self.record.put_u8(tag);
        self.record.put_u64(deadline.resolve_time(|| self.sent_at).0);
    }

    fn put_duration(&mut self, tag: u8, duration: Duration) {
        self.record.put_u8(tag);
        self.record.put_duration(duration);
    }
}

fn read_op(body: &mut FieldReader<'_>) -> Result<Op, DecodeError> {
    Ok(match body.0.try_get_u8()? {
        tag::SCHEDULE => Op::Schedule {
            deadline: Deadline::At(body.read_time()?),
            payload: body.read_payload()?,
            keep_existing: body.read_flag()?,
            history: body.read_flag()?.then(|| read_history(body).map(Box::new)).transpose()?,
        },
        tag::CANCEL => Op::Cancel,
        tag::RESCHEDULE => Op::Reschedule(Deadline::At(body.read_time()?)),
        tag::REVIVE => Op::Retry,
        tag::SETTLE => Op::Settle(Token(body.0.try_get_u64()?), read_outcome(body)?),
        _ => return Err(DecodeError::Foreign("it holds an unknown operation")),
    })
}

fn read_history(body: &mut FieldReader<'_>) -> Result<History, DecodeError> {
    let attempts = body.0.try_get_u32()?;
    Ok(History { attempts, claimed: body.read_flag()?, dead: body.read_flag()?, last_error: body.read_last_error()? })
}

fn read_outcome(body: &mut FieldReader<'_>) -> Result<Outcome, DecodeError> {
    Ok(match body.0.try_get_u8()? {
        tag::DONE => Outcome::Done,
        tag::RETRY => Outcome::Retry { after: body.read_duration()?, error: body.read_error()? },
        tag::SNOOZE => Outcome::Snooze(Deadline::At(body.read_time()?)),
        tag::AGAIN => Outcome::Again(Deadline::At(body.read_time()?)),
        tag::DEAD => Outcome::Dead { error: body.read_error()? },
        tag::RELEASE => Outcome::Release { after: body.read_duration()? },
        tag::EXTEND => Outcome::Extend(body.read_duration()?),
        _ => return Err(DecodeError::Foreign("it holds an unknown outcome")),
    })
}
