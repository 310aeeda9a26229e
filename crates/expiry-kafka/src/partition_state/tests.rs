use std::time::{Duration, SystemTime};

use bytes::Bytes;
use expiry_core::backend::Millis;
use expiry_core::backend::transition::Op;
use expiry_core::{Claim, ClaimRequest, Deadline, Outcome, Settled, Timer, Token};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{OwnedTimers, PartitionState, Snapshot, SortedTimers};
use crate::format::DecodeError;
use crate::format::command::{CommandWriter, RecordId};
use crate::format::state::{CommandChecksum, CommandPosition, StateRecord};

const START: Millis = Millis(1_800_000_000_000);
const LEASE: Duration = Duration::from_secs(15);
const TOKEN: Token = Token(7);

fn get_time(elapsed_millis: u64) -> Millis {
    Millis(START.0 + elapsed_millis)
}

fn create_schedule_op(deadline_millis: u64, payload: Bytes) -> Op {
    Op::Schedule { deadline: Deadline::At(get_time(deadline_millis)), payload, keep_existing: false, history: None }
}

fn encode_command(partition_count: u32, ops: &[(&str, Op)]) -> Vec<u8> {
    let mut writer = CommandWriter::new(partition_count, START.into());
    ops.iter().for_each(|(key, op)| writer.push(key, op));
    writer.finish_record()
}

/// An owner of a queue with one partition, and both topics in memory.
struct Fixture {
    owner: PartitionState<OwnedTimers>,
    /// Each record's key and value.
    commands: Vec<(Option<Vec<u8>>, Vec<u8>)>,
    /// Each record's value and checksum header.
    state_log: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    should_duplicate_state: bool,
}

impl Fixture {
    fn new() -> Self {
        let mut fixture = Self {
            owner: PartitionState::new(OwnedTimers::new(START), 1, 0),
            commands: vec![],
            state_log: vec![],
            should_duplicate_state: false,
        };
        fixture.take_over();
        fixture
    }

    /// Replaces the owner, which loses its uncommitted changes. Returns the previous one.
    fn take_over(&mut self) -> PartitionState<OwnedTimers> {
        let mut owner = self.replay_state(OwnedTimers::new(START), 0);
        self.state_log.push((StateRecord::encode_takeover(), None));
        self.duplicate_state_record();
        owner.begin_epoch(self.state_log.len() as i64 - 1);
        self.apply_remaining_commands(&mut owner);
        std::mem::replace(&mut self.owner, owner)
    }

    fn replay_state<S: super::TimerStore>(&self, timers: S, start_offset: i64) -> PartitionState<S> {
        let mut state = PartitionState::new(timers, 1, start_offset);
        for (offset, (value, header)) in (0..).zip(&self.state_log).skip(start_offset as usize) {
            state.apply_state_record(offset, value, header.as_deref()).unwrap();
        }
        state
    }

    fn apply_remaining_commands<S: super::TimerStore>(&self, state: &mut PartitionState<S>) {
        let applied_offset = state.header().applied.offset;
        state.recent_commands.rewind_to(applied_offset);
        for (offset, (key, value)) in (0..).zip(&self.commands).skip(state.recent_commands.next_offset() as usize) {
            if offset < applied_offset {
                state.recent_commands.insert(offset, key.as_deref(), value);
            } else {
                state.apply_command(offset, key.as_deref(), value).unwrap();
            }
        }
    }

    /// Returns the timers that an inspector computes after the records before the base are deleted.
    fn inspect_timers(&self) -> SortedTimers {
        let mut state = self.replay_state(Snapshot::default(), self.owner.stored_header().base);
        self.apply_remaining_commands(&mut state);
        state.timers().clone()
    }

    fn send_command(&mut self, ops: &[(&str, Op)]) {
        let id = RecordId { sender: 1, sequence: self.commands.len() as u64, timeout: Duration::from_secs(8) };
        self.append_command((Some(id.to_bytes().into()), encode_command(1, ops)));
    }

    fn append_command(&mut self, (key, value): (Option<Vec<u8>>, Vec<u8>)) {
        self.owner.apply_command(self.commands.len() as i64, key.as_deref(), &value).unwrap();
        self.commands.push((key, value));
    }

    fn schedule_timer(&mut self, key: &str, deadline_millis: u64) {
        self.send_command(&[(key, create_schedule_op(deadline_millis, Bytes::new()))]);
    }

    fn claim_timers(&mut self, now_millis: u64) -> Vec<Claim> {
        self.owner.claim_timers(ClaimRequest { limit: 100, lease: LEASE }, usize::MAX, TOKEN, get_time(now_millis))
    }

    fn claim_keys(&mut self, now_millis: u64) -> Vec<String> {
        self.claim_timers(now_millis).into_iter().map(|claim| claim.key.into()).collect()
    }

    /// Stores the last state record again if `should_duplicate_state` is set, as a producer's retry can.
    fn duplicate_state_record(&mut self) {
        self.state_log.extend(self.state_log.last().filter(|_| self.should_duplicate_state).cloned());
    }

    /// Returns whether there was a closed batch.
    fn commit_next_batch(&mut self) -> bool {
        let Some(batch) = self.owner.pop_batch() else { return false };
        self.state_log.push((batch.value.clone(), batch.header.last_command.map(CommandChecksum::to_bytes)));
        self.duplicate_state_record();
        self.owner.record_commit(&batch, self.state_log.len() as i64 - 1);
        true
    }

    fn write_checkpoint(&mut self) {
        self.owner.flush_checkpoint();
        while self.commit_next_batch() {}
    }
}

#[test]
fn claim_returns_only_timers_that_were_due_at_barrier() {
    let mut fixture = Fixture::new();
    fixture.schedule_timer("first", 100);
    fixture.schedule_timer("second", 101);
    assert!(!fixture.owner.needs_barrier(get_time(99)));
    assert!(fixture.owner.needs_barrier(get_time(100)));
    assert_eq!(fixture.claim_keys(100), [""; 0]);

    fixture.owner.record_barrier(get_time(100));
    assert!(!fixture.owner.needs_barrier(get_time(500)));
    assert_eq!(fixture.claim_keys(500), ["first"]);
    assert!(fixture.owner.needs_barrier(get_time(500)));
}

#[test]
fn lease_is_measured_from_claim_and_its_expiry_needs_new_barrier() {
    let mut fixture = Fixture::new();
    fixture.schedule_timer("order", 100);
    fixture.owner.record_barrier(get_time(100));
    assert_eq!(fixture.claim_keys(5000), ["order"]);
    assert!(!fixture.owner.needs_barrier(get_time(19_999)));
    assert!(fixture.owner.needs_barrier(get_time(20_000)));
}

#[test]
fn barrier_is_discarded_when_clock_is_set_back() {
    let mut fixture = Fixture::new();
    fixture.owner.record_barrier(get_time(1000));
    fixture.owner.get_head(get_time(0));
    fixture.schedule_timer("order", 500);
    assert_eq!(fixture.claim_keys(1000), [""; 0]);
}

#[test]
fn batch_of_fenced_owner_is_void() {
    let mut fixture = Fixture::new();
    fixture.schedule_timer("order", 0);
    fixture.write_checkpoint();
    let mut fenced = fixture.take_over();
    fenced.record_barrier(START);
    assert_eq!(fenced.claim_timers(ClaimRequest { limit: 1, lease: LEASE }, usize::MAX, TOKEN, START).len(), 1);
    fenced.flush_changes();
    fixture.state_log.push((fenced.pop_batch().unwrap().value, None));
    assert_eq!(fixture.inspect_timers()["order"].attempts, 0);
}

#[test]
fn new_owner_continues_in_middle_of_command_record() {
    let mut fixture = Fixture::new();
    let large = create_schedule_op(0, vec![0; Timer::MAX_PAYLOAD_BYTES].into());
    fixture.send_command(&[("large", large), ("small", create_schedule_op(0, Bytes::new()))]);
    assert!(fixture.commit_next_batch());
    assert_eq!(fixture.owner.stored_header().applied, CommandPosition { offset: 0, ops: 1 });

    fixture.take_over();
    fixture.owner.flush_changes();
    let batch = fixture.owner.pop_batch().unwrap();
    let Ok(StateRecord::Batch(_, changes)) = StateRecord::decode_record(&batch.value) else {
        panic!("expected a batch")
    };
    assert_eq!(Vec::from_iter(changes.iter().map(|(key, _)| &**key)), ["small"]);
}

#[test]
fn replay_restores_checksum_only_from_latest_batch() {
    let mut fixture = Fixture::new();
    for key in ["first", "second"] {
        fixture.schedule_timer(key, 0);
        fixture.write_checkpoint();
    }
    let expected = Some(CommandChecksum::new(1, &fixture.commands[1].1));
    assert_eq!(fixture.replay_state(Snapshot::default(), 0).header().last_command, expected);
    // As if a process that writes no record headers had written it.
    fixture.state_log.last_mut().unwrap().1 = None;
    assert_eq!(fixture.replay_state(Snapshot::default(), 0).header().last_command, None);
}

#[test]
fn foreign_command_is_skipped_but_later_format_is_not() {
    let mut state = PartitionState::new(Snapshot::default(), 1, 0);
    std::assert_matches!(state.apply_command(0, None, b"{}"), Err(DecodeError::Foreign(_)));
    let envelope = b"XPRY\x02C";
    let later_format = [&envelope[..], &crc32fast::hash(envelope).to_be_bytes()].concat();
    assert_eq!(state.apply_command(1, None, &later_format), Err(DecodeError::Newer(2)));
    assert_eq!(state.header().applied, CommandPosition::start_of(1));
}

#[test]
fn partition_count_is_compared_only_in_records_with_operations() {
    let mut state = PartitionState::new(Snapshot::default(), 1, 0);
    state.apply_command(0, None, &encode_command(2, &[])).unwrap();
    assert_eq!(state.foreign_partition_count(), None);
    state.apply_command(1, None, &encode_command(2, &[("order", Op::Cancel)])).unwrap();
    assert_eq!(state.foreign_partition_count(), Some(2));
}

#[test]
fn undo_commands_returns_to_last_state_record() {
    let mut fixture = Fixture::new();
    fixture.schedule_timer("stored", 0);
    fixture.write_checkpoint();
    fixture.send_command(&[("stored", Op::Cancel), ("new", create_schedule_op(0, Bytes::new()))]);
    let mut state = fixture.replay_state(Snapshot::default(), 0);
    let expected = (state.timers().clone(), state.header());
    fixture.apply_remaining_commands(&mut state);
    assert_ne!(state.timers(), &expected.0);
    state.undo_commands();
    assert_eq!((state.timers().clone(), state.header()), expected);
    fixture.apply_remaining_commands(&mut state);
    assert_eq!(state.timers(), &fixture.inspect_timers(), "an undone command is not a resend");
}

#[test]
fn resent_command_is_skipped_by_owner_next_owner_and_inspector() {
    let mut fixture = Fixture::new();
    fixture.schedule_timer("order", 0);
    fixture.send_command(&[("order", Op::Cancel)]);
    for _ in 0..2 {
        fixture.write_checkpoint();
        fixture.append_command(fixture.commands[0].clone());
        assert_eq!((fixture.owner.timer_count(), fixture.inspect_timers().len()), (0, 0));
        assert_eq!(fixture.owner.header().applied, CommandPosition::start_of(fixture.commands.len() as i64));
        fixture.take_over();
    }
}

#[test]
fn identical_value_is_applied_with_other_id_or_without_id() {
    let mut fixture = Fixture::new();
    fixture.schedule_timer("order", 0);
    let value = fixture.commands[0].1.clone();
    let encode_id = |sender, sequence| Some(RecordId { sender, sequence, timeout: LEASE }.to_bytes().to_vec());
    for key in [encode_id(1, 100), encode_id(2, 0), None, None, Some(b"foreign".into()), Some(b"foreign".into())] {
        fixture.send_command(&[("order", Op::Cancel)]);
        fixture.append_command((key, value.clone()));
        assert_eq!(fixture.owner.timer_count(), 1);
    }
}

#[test]
fn compaction_moves_base_only_after_its_last_batch() {
    let mut fixture = Fixture::new();
    let large = create_schedule_op(0, vec![0; Timer::MAX_PAYLOAD_BYTES].into());
    for key in ["first", "second"].repeat(3) {
        fixture.send_command(&[(key, large.clone())]);
    }
    fixture.write_checkpoint();
    let expected_base = fixture.state_log.len() as i64;
    fixture.owner.start_compaction_if_needed();
    fixture.owner.advance_compaction();
    fixture.write_checkpoint();
    assert_eq!((fixture.owner.is_compacting(), fixture.owner.stored_header().base), (true, 0));
    while fixture.owner.is_compacting() {
        fixture.owner.advance_compaction();
        fixture.write_checkpoint();
    }
    assert_eq!(fixture.owner.stored_header().base, expected_base);
    assert_eq!(fixture.inspect_timers().len(), 2);
    fixture.owner.start_compaction_if_needed();
    assert!(!fixture.owner.is_compacting());

    assert_eq!(fixture.replay_state(Snapshot::default(), 2).get_replay_restart_offset(), Some(expected_base));
    assert!(fixture.replay_state(Snapshot::default(), expected_base + 1).has_lost_records());
}

#[derive(Clone, Debug)]
enum Step {
    Command(u8, Op),
    Claim,
    Settle(u8, Outcome),
    Checkpoint,
    Compact,
    TakeOver,
}

fn generate_step() -> impl Strategy<Value = Step> {
    let generate_schedule = (0..60_000_u64, prop_oneof![Just(1), Just(150_000)]);
    let generate_op = prop_oneof![
        3 => generate_schedule.prop_map(|(deadline, size)| create_schedule_op(deadline, vec![1; size].into())),
        1 => Just(Op::Cancel),
        1 => Just(Op::Retry),
        1 => Just(Op::Settle(TOKEN, Outcome::Done)),
    ];
    let outcomes = [Outcome::Done, Outcome::Extend(LEASE), Outcome::Dead { error: "declined".into() }];
    prop_oneof![
        5 => (0..5_u8, generate_op).prop_map(|(key, op)| Step::Command(key, op)),
        2 => Just(Step::Claim),
        2 => (0..5_u8, proptest::sample::select(outcomes.to_vec())).prop_map(|(key, outcome)| Step::Settle(key, outcome)),
        1 => Just(Step::Checkpoint),
        2 => Just(Step::Compact),
        1 => Just(Step::TakeOver),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(21), failure_persistence: None, ..ProptestConfig::with_cases(64) })]

    /// The model applies each step to a map, with no log.
    #[test]
    fn logs_hold_timers_of_model_through_takeovers_and_compactions(steps in vec(generate_step(), 1..60), should_duplicate_state: bool) {
        use expiry_core::backend::transition;

        let (mut fixture, mut model) = (Fixture::new(), [const { None }; 5]);
        fixture.should_duplicate_state = should_duplicate_state;
        for (now_millis, step) in (0..).step_by(2000).zip(steps) {
            let now = get_time(now_millis);
            match step {
                Step::Command(key, op) => {
                    fixture.send_command(&[(&key.to_string(), op.clone())]);
                    transition::apply_op(&mut model[usize::from(key)], op, || START.into());
                }
                Step::Claim => {
                    fixture.owner.record_barrier(now);
                    let mut actual = fixture.claim_timers(now_millis);
                    actual.sort_by(|first, second| first.key.cmp(&second.key));
                    let expected = (0..).zip(&mut model).filter_map(|(key, slot): (u8, _)| {
                        transition::claim_record(slot, &key.to_string().into(), TOKEN, LEASE, now)
                    });
                    prop_assert_eq!(actual, Vec::from_iter(expected));
                    fixture.owner.flush_changes();
                }
                Step::Settle(key, outcome) => {
                    let (op, now) = (Op::Settle(TOKEN, outcome), SystemTime::from(now));
                    let actual = fixture.owner.apply_settlement(key.to_string().into(), op.clone(), now).unwrap();
                    let expected = Settled::try_from(transition::apply_op(&mut model[usize::from(key)], op, || now));
                    prop_assert_eq!(actual, expected.unwrap());
                    fixture.owner.flush_changes();
                }
                Step::Checkpoint => fixture.owner.flush_checkpoint(),
                Step::Compact => {
                    fixture.owner.request_compaction();
                    fixture.owner.start_compaction_if_needed();
                    fixture.owner.advance_compaction();
                }
                Step::TakeOver => drop(fixture.take_over()),
            }
            while fixture.commit_next_batch() {}
            let expected = (0..).zip(&model).filter_map(|(key, slot): (u8, _)| Some((key.to_string().into(), slot.clone()?)));
            prop_assert!(fixture.inspect_timers() == SortedTimers::from_iter(expected));
        }
    }
}
