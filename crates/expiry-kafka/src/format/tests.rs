use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use expiry_core::backend::Millis;
use expiry_core::backend::transition::{Op, Phase, Record};
use expiry_core::{Deadline, History, Key, Outcome, Token};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::command::{CommandWriter, Commands, compute_partition};
use super::state::{BatchWriter, Change, CommandPosition, Header, StateRecord};
use super::{DecodeError, append_checksum};

const COMMANDS: &[u8] = include_bytes!("../../tests/samples/v1-commands.bin");
const BATCH: &[u8] = include_bytes!("../../tests/samples/v1-batch.bin");
const TAKEOVER: &[u8] = include_bytes!("../../tests/samples/v1-takeover.bin");
const DEADLINE: Millis = Millis(1_800_000_000_000);

fn encode_commands(commands: &Commands) -> Vec<u8> {
    let mut writer = CommandWriter::new(commands.partitions, commands.sent_at);
    commands.ops.iter().for_each(|(key, op)| writer.push(key, op));
    writer.finish_record()
}

fn encode_state(record: &StateRecord) -> Vec<u8> {
    let StateRecord::Batch(header, changes) = record else { return StateRecord::encode_takeover() };
    let mut writer = BatchWriter::default();
    for (key, change) in changes {
        match change {
            Change::Put(record) => writer.push_put(key, record),
            Change::Update(record) => writer.push_update(key, Some(record)),
            Change::Delete => writer.push_update(key, None),
        }
    }
    writer.finish_record(*header)
}

fn convert_keys<T>(entries: Vec<(&str, T)>) -> Vec<(Key, T)> {
    entries.into_iter().map(|(key, entry)| (key.into(), entry)).collect()
}

#[test]
fn v1_command_sample_round_trips() {
    let (deadline, after, error) = (Deadline::At(DEADLINE), Duration::from_millis(1500), || "declined".to_owned());
    let history = Some(Box::new(History { attempts: 25, claimed: true, dead: true, last_error: Some(error()) }));
    let settle = |outcome| Op::Settle(Token(77), outcome);
    let ops = convert_keys(vec![
        ("order:42", Op::Schedule { deadline, payload: "eu-store".into(), keep_existing: false, history: None }),
        ("moved", Op::Schedule { deadline, payload: Bytes::new(), keep_existing: true, history }),
        ("paid", Op::Cancel),
        ("later", Op::Reschedule(Deadline::At(Millis(DEADLINE.0 + 1)))),
        ("dead", Op::Retry),
        ("a", settle(Outcome::Done)),
        ("b", settle(Outcome::Retry { after, error: error() })),
        ("c", settle(Outcome::Snooze(deadline))),
        ("d", settle(Outcome::Again(deadline))),
        ("e", settle(Outcome::Dead { error: error() })),
        ("f", settle(Outcome::Release { after })),
        ("g", settle(Outcome::Extend(after))),
    ]);
    let expected = Commands { partitions: 2, sent_at: UNIX_EPOCH + Duration::new(1_799_999_000, 123), ops };
    assert_eq!(encode_commands(&expected), COMMANDS);
    assert_eq!(Commands::decode_record(COMMANDS), Ok(expected));
}

#[test]
fn v1_state_samples_round_trip() {
    let record = |phase| Record {
        phase,
        next_claim: Millis(DEADLINE.0 + 15_000),
        attempts: 3,
        expired_lease_count: 1,
        claimed: true,
        last_error: Some("declined".into()),
        ..Record::new(DEADLINE, Bytes::new())
    };
    let changes = convert_keys(vec![
        ("order:42", Change::Put(Record::new(DEADLINE, "eu-store".into()))),
        ("running", Change::Put(Record { payload: "eu-store".into(), ..record(Phase::Running(Token(77))) })),
        ("pending", Change::Update(record(Phase::Pending))),
        ("replaced", Change::Update(record(Phase::Replaced(Token(77))))),
        ("cancelled", Change::Update(record(Phase::Cancelled(Token(77))))),
        ("dead", Change::Update(record(Phase::Dead))),
        ("done", Change::Delete),
    ]);
    let header = Header {
        epoch: 5,
        base: 3,
        applied: CommandPosition { offset: 1000, ops: 7 },
        partitions: 2,
        last_command: None,
    };
    for (sample, expected) in [(BATCH, StateRecord::Batch(header, changes)), (TAKEOVER, StateRecord::Takeover)] {
        assert_eq!(encode_state(&expected), sample);
        assert_eq!(StateRecord::decode_record(sample), Ok(expected));
    }
}

#[test]
fn compute_partition_matches_stored_format() {
    assert_eq!(["order:42", "order:43", "é"].map(|key| compute_partition(key, 8)), [3, 5, 6]);
}

#[test]
fn decode_distinguishes_later_version_from_corrupt_record() {
    let mut record = COMMANDS.to_vec();
    record[4] = 2;
    assert!(matches!(Commands::decode_record(&record), Err(DecodeError::Foreign(_))));
    record.truncate(record.len() - 4);
    assert_eq!(Commands::decode_record(&append_checksum(record)), Err(DecodeError::Newer(2)));
}

fn generate_sample() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![Just(COMMANDS), Just(BATCH), Just(TAKEOVER)].prop_map(<[u8]>::to_vec)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(13), failure_persistence: None, ..ProptestConfig::with_cases(4096) })]

    #[test]
    fn decode_rejects_corrupt_record(mut record in generate_sample(), index: Index, flip in 1..=255u8, is_truncated: bool) {
        let index = index.index(record.len());
        if is_truncated { record.truncate(index) } else { record[index] ^= flip }
        prop_assert!(matches!(Commands::decode_record(&record), Err(DecodeError::Foreign(_))));
        prop_assert!(matches!(StateRecord::decode_record(&record), Err(DecodeError::Foreign(_))));
    }

    /// The checksum is valid, so that the corruption reaches the fields.
    #[test]
    fn decode_rejects_or_round_trips_any_body(
        mut record in generate_sample(),
        edits in vec((any::<Index>(), prop_oneof![0..8u8, any::<u8>()]), 0..4),
        new_length in proptest::option::weighted(0.2, any::<Index>()),
        tail in prop_oneof![4 => Just(Vec::new()), 1 => vec(any::<u8>(), 0..40)],
    ) {
        record.truncate(record.len() - 4);
        for (index, byte) in edits {
            *index.get_mut(&mut record) = byte;
        }
        record.truncate(new_length.map_or(usize::MAX, |index| index.index(record.len())));
        record.extend(tail);
        let record = append_checksum(record);
        if let Ok(commands) = Commands::decode_record(&record) {
            prop_assert!(commands.ops.iter().all(|(key, _)| Key::check_limits(key).is_ok()));
            prop_assert_eq!(&encode_commands(&commands), &record);
        }
        if let Ok(state) = StateRecord::decode_record(&record) {
            prop_assert_eq!(StateRecord::decode_record(&encode_state(&state)), Ok(state));
        }
    }
}
