//! The message format: `expiry/1 `, one line of JSON, and then the payload as it is.
//!
//! It is text up to the payload, so that RocketMQ's own tools show it.

use bytes::Bytes;
use compact_str::CompactString;
use expiry_core::backend::Millis;
use expiry_core::backend::transition::{Phase, Record};
use expiry_core::{Key, Timer};
use serde::{Deserialize, Serialize};

use crate::remoting::OutgoingMessage;

const FORMAT_PREFIX: &[u8] = b"expiry/";
const VERSION_1: &[u8] = b"expiry/1 ";

/// A timer between two runs.
#[derive(Clone, PartialEq, Eq)]
pub struct Envelope {
    pub key: Key,
    pub payload: Bytes,
    pub deadline: Millis,
    /// When it can be claimed: its deadline, or its next retry.
    pub due: Millis,
    pub attempts: u32,
    pub expired_lease_count: u8,
    /// The consumer group that forwarded it. Every other group has had its own copy, and skips this one.
    pub group: Option<CompactString>,
    pub error: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Header {
    key: CompactString,
    deadline: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    due: Option<u64>,
    #[serde(default, skip_serializing_if = "is_zero")]
    attempts: u32,
    #[serde(rename = "lapses", default, skip_serializing_if = "is_zero")]
    expired_lease_count: u8,
    #[serde(skip_serializing_if = "Option::is_none")]
    group: Option<CompactString>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

fn is_zero<T: Default + PartialEq>(count: &T) -> bool {
    *count == T::default()
}

impl Envelope {
    pub fn new(key: Key, payload: Bytes, deadline: Millis) -> Self {
        Self { key, payload, deadline, due: deadline, attempts: 0, expired_lease_count: 0, group: None, error: None }
    }

    /// The lease and the phase of `record` are not stored.
    pub fn from_record(key: Key, record: Record, group: Option<CompactString>) -> Self {
        let Record { payload, deadline, next_claim: due, attempts, expired_lease_count, last_error: error, .. } =
            record;
        Self { key, payload, deadline, due, attempts, expired_lease_count, group, error }
    }

    /// Returns the key and a pending record. `claimed` is not stored, because only keyed calls read it.
    pub fn into_record(self) -> (Key, Record) {
        let Self { key, payload, deadline, due: next_claim, attempts, expired_lease_count, error: last_error, .. } =
            self;
        let (phase, claimed) = (Phase::Pending, attempts > 0);
        (key, Record { deadline, next_claim, payload, phase, attempts, expired_lease_count, claimed, last_error })
    }

    pub fn encode(&self) -> OutgoingMessage {
        let header = Header {
            key: self.key.as_str().into(),
            deadline: self.deadline.0,
            due: (self.due != self.deadline).then_some(self.due.0),
            attempts: self.attempts,
            expired_lease_count: self.expired_lease_count,
            group: self.group.clone(),
            error: self.error.clone(),
        };
        let mut body = Vec::with_capacity(64 + self.key.len() + self.payload.len());
        body.extend_from_slice(VERSION_1);
        serde_json::to_writer(&mut body, &header).expect("a Vec takes any JSON value");
        body.push(b'\n');
        body.extend_from_slice(&self.payload);
        OutgoingMessage::new(body.into())
    }

    /// Adds `KEYS` for `mqadmin queryMsgByKey`. Pending timers omit it, because indexing slows the broker.
    pub fn encode_dead(&self) -> OutgoingMessage {
        // The property is a list of words.
        let is_one_word = !self.key.contains(|c: char| c == ' ' || c.is_control());
        if is_one_word { self.encode().property("KEYS", &self.key) } else { self.encode() }
    }

    /// The error is the quarantine reason. The payload is copied, so that it keeps no network buffer alive.
    pub fn decode_body(body: &[u8]) -> Result<Self, &'static str> {
        const CORRUPT: &str = "a damaged timer";
        let Some(rest) = body.strip_prefix(VERSION_1) else {
            return Err(if body.starts_with(FORMAT_PREFIX) { "a timer in an unknown format" } else { "not a timer" });
        };
        let (header, payload) = rest.split_at(rest.iter().position(|byte| *byte == b'\n').ok_or(CORRUPT)? + 1);
        let Header { key, deadline, due, attempts, expired_lease_count, group, error } =
            serde_json::from_slice(header).map_err(|_| CORRUPT)?;
        let (deadline, due) = (Millis(deadline), Millis(due.unwrap_or(deadline)));
        let is_within_limits = Key::check_limits(&key).is_ok() && payload.len() <= Timer::MAX_PAYLOAD_BYTES;
        if !is_within_limits || deadline.max(due) > Millis::MAX {
            return Err(CORRUPT);
        }
        let (key, payload) = (key.as_str().into(), Bytes::copy_from_slice(payload));
        Ok(Self { key, payload, deadline, due: due.max(deadline), attempts, expired_lease_count, group, error })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{build_proptest_config, generate_corruption};

    /// Brokers may hold such messages for years, so these files never change.
    #[test]
    fn version_1_samples_decode_and_encode_unchanged() {
        let fresh = Envelope::new("order:42".into(), "eu-store".into(), Millis(1_800_000_000_000));
        let retried = Envelope {
            payload: "two\nlines".into(),
            due: Millis(1_800_000_004_000),
            attempts: 3,
            expired_lease_count: 1,
            group: Some("billing".into()),
            error: Some("the \"orders\" table is locked".into()),
            ..fresh.clone()
        };
        let samples: [&[u8]; 2] =
            [include_bytes!("../tests/samples/v1-fresh.bin"), include_bytes!("../tests/samples/v1-retried.bin")];
        for (envelope, sample) in [fresh, retried].into_iter().zip(samples) {
            assert!(Envelope::decode_body(sample).as_ref() == Ok(&envelope));
            assert_eq!(envelope.encode().body, sample);
        }
    }

    #[test]
    fn decode_returns_reason_for_invalid_envelope() {
        let reason = |body: &str| Envelope::decode_body(body.as_bytes()).err();
        assert_eq!(reason("hello"), Some("not a timer"));
        assert_eq!(reason("expiry/2 {}\n"), Some("a timer in an unknown format"));
        assert_eq!(reason("expiry/1 {\"key\":\"\",\"deadline\":1}\n"), Some("a damaged timer"));
        assert_eq!(reason("expiry/1 {\"key\":\"k\",\"deadline\":999999999999999999}\n"), Some("a damaged timer"));
    }

    proptest! {
        #![proptest_config(build_proptest_config())]

        #[test]
        fn decode_round_trips_and_enforces_limits_on_corrupt_input(
            key in "[^\\x00]{1,40}", payload: Vec<u8>, deadline in 0..=Millis::MAX.0, attempts: u32, expired_lease_count: u8,
            error: Option<String>, corruption in generate_corruption(),
        ) {
            let envelope =
                Envelope { attempts, expired_lease_count, error, ..Envelope::new(key.into(), payload.into(), Millis(deadline)) };
            let body = envelope.encode().body;
            prop_assert!(Envelope::decode_body(&body) == Ok(envelope));
            if let Ok(other) = Envelope::decode_body(&corruption.apply_to(body.into())) {
                prop_assert!(Key::check_limits(&other.key).is_ok() && other.deadline <= other.due && other.due <= Millis::MAX);
            }
        }
    }
}
