//! Format 1 of a stored timer. The scripts write it, see `record.lua`; this module decodes it.
//!
//! Under the timer's key, a shard has:
//!
//! | in | value |
//! |---|---|
//! | `index`, a sorted set | band × 2⁴⁸ + the time of the next claim, in milliseconds |
//! | `payloads`, a hash | the byte 1, then the payload |
//! | `states`, a hash | nothing while the record is [new](Record::is_new), which keeps most timers small; else a state |
//!
//! A state is the byte 1, the phase (1 byte), the token (8), the deadline (8), attempts (4), lapses (1) and whether it
//! was claimed (1), all big-endian; then `!` and the last error, if there is one. The phases are pending (0), running,
//! replaced, cancelled and dead (4). A record's band is its phase, except that a new one may also be in a stripe: any
//! band from 5 to 31.

use bytes::{Buf, Bytes};
use expiry_core::backend::Millis;
use expiry_core::backend::transition::{Phase, Record};
use expiry_core::{Claim, Key, Token};

pub const FORMAT: u8 = 1;
/// The length of a state without its error.
pub const STATE_BYTES: usize = 24;
/// The prefix of the last error, which distinguishes an empty error from no error.
pub const ERROR_PREFIX: u8 = b'!';
const BAND_WIDTH: u64 = 1 << 48;

/// Returns `None` if the arguments do not encode a timer in this format.
pub fn decode_record(score: f64, state: Option<&[u8]>, payload: Vec<u8>) -> Option<Record> {
    let score = score.ceil() as u64;
    let next_claim = decode_time(score % BAND_WIDTH)?;
    let payload = decode_payload(payload)?;
    match (state, score / BAND_WIDTH) {
        (None, 0 | 5..32) => Some(Record::new(next_claim, payload)),
        (Some(state), band) if u64::from(*state.get(1)?) == band => {
            Some(Record { next_claim, ..decode_state(state, payload)? })
        }
        _ => None,
    }
}

/// Returns `None` if the arguments do not encode a running timer in this format.
pub fn decode_claim(key: &[u8], state: &[u8], payload: Vec<u8>) -> Option<Claim> {
    let Record { deadline, payload, phase, attempts, expired_lease_count, .. } =
        decode_state(state, decode_payload(payload)?)?;
    Some(Claim {
        key: decode_key(key)?,
        payload,
        deadline,
        attempt: attempts,
        expired_lease_count,
        token: phase.token()?,
    })
}

pub fn decode_key(key: &[u8]) -> Option<Key> {
    str::from_utf8(key).ok().filter(|key| Key::check_limits(key).is_ok()).map(Key::from)
}

fn decode_payload(stored: Vec<u8>) -> Option<Bytes> {
    let mut payload = Bytes::from(stored);
    (payload.try_get_u8().ok()? == FORMAT).then_some(payload)
}

/// The record's `next_claim` is left at its deadline.
fn decode_state(state: &[u8], payload: Bytes) -> Option<Record> {
    let (mut fields, rest) = state.split_at_checked(STATE_BYTES)?;
    let (format, phase, token) = (fields.get_u8(), fields.get_u8(), Token(fields.get_u64()));
    let phases = [Phase::Pending, Phase::Running(token), Phase::Replaced(token), Phase::Cancelled(token), Phase::Dead];
    let deadline = decode_time(fields.get_u64()).filter(|_| format == FORMAT)?;
    Some(Record {
        phase: *phases.get(usize::from(phase))?,
        attempts: fields.get_u32(),
        expired_lease_count: fields.get_u8(),
        claimed: fields.get_u8() != 0,
        last_error: rest.get(1..).map(|error| String::from_utf8_lossy(error).into_owned()),
        ..Record::new(deadline, payload)
    })
}

fn decode_time(millis: u64) -> Option<Millis> {
    Some(Millis(millis)).filter(|time| *time <= Millis::MAX)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn encode_record(record: &Record, phase: u8) -> (f64, Vec<u8>, Vec<u8>) {
        let mut state = vec![FORMAT, phase];
        state.extend(record.phase.token().map_or(0, |token| token.0).to_be_bytes());
        state.extend(record.deadline.0.to_be_bytes());
        state.extend(record.attempts.to_be_bytes());
        state.extend([record.expired_lease_count, record.claimed.into()]);
        state.extend(record.last_error.iter().flat_map(|error| format!("!{error}").into_bytes()));
        ((u64::from(phase) * BAND_WIDTH + record.next_claim.0) as f64, state, [&[FORMAT], &record.payload[..]].concat())
    }

    prop_compose! {
        fn any_record()(
            phase in 0..5u8,
            token in any::<u64>().prop_map(Token),
            [deadline, next_claim] in [0..=Millis::MAX.0, 0..=Millis::MAX.0],
            (attempts, expired_lease_count, claimed, last_error) in any::<(u32, u8, bool, Option<String>)>(),
            payload in vec(any::<u8>(), 0..40),
        ) -> (Record, u8) {
            let phases = [Phase::Pending, Phase::Running(token), Phase::Replaced(token), Phase::Cancelled(token), Phase::Dead];
            let (deadline, next_claim, payload) = (Millis(deadline), Millis(next_claim), payload.into());
            (Record { deadline, next_claim, payload, phase: phases[usize::from(phase)], attempts, expired_lease_count, claimed, last_error }, phase)
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn decode_record_round_trips_every_record((record, phase) in any_record()) {
            let (score, state, payload) = encode_record(&record, phase);
            prop_assert_eq!(decode_record(score, Some(&state), payload), Some(record));
        }

        #[test]
        fn decode_record_rejects_truncated_state_and_other_format(
            (record, phase) in any_record(),
            truncated_length in 0..STATE_BYTES,
            format in 2..=u8::MAX,
        ) {
            let (score, state, payload) = encode_record(&record, phase);
            prop_assert_eq!(decode_record(score, Some(&state[..truncated_length]), payload.clone()), None);
            prop_assert_eq!(decode_record(score + BAND_WIDTH as f64, Some(&state), payload.clone()), None);
            prop_assert_eq!(decode_record(score, Some(&[&[format], &state[1..]].concat()), payload.clone()), None);
            prop_assert_eq!(decode_record(score, Some(&state), [&[format], &payload[1..]].concat()), None);
        }

        #[test]
        fn decoding_corrupt_record_never_returns_time_out_of_range(
            (record, phase) in any_record(),
            (index, byte) in (0..STATE_BYTES, any::<u8>()),
            other_score in proptest::option::of(proptest::num::f64::ANY),
            key in vec(any::<u8>(), 0..4),
        ) {
            let (score, mut state, payload) = encode_record(&record, phase);
            state[index] = byte;
            if let Some(record) = decode_record(other_score.unwrap_or(score), Some(&state), payload.clone()) {
                prop_assert!(record.deadline.max(record.next_claim) <= Millis::MAX);
            }
            if let Some(claim) = decode_claim(&key, &state, payload) {
                prop_assert!(claim.deadline <= Millis::MAX && Key::check_limits(&claim.key).is_ok());
            }
        }
    }
}
