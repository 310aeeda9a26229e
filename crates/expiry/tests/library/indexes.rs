//! Compares the wheel and the heap with a `BTreeMap` reference model.

use std::collections::BTreeMap;

use expiry_core::backend::{DeadlineIndex, Head, Millis, SlotId};
use expiry_delay_queue::Heap;
use expiry_wheel::Wheel;
use proptest::prelude::*;

use crate::fixture::build_proptest_config;

const START_MILLIS: u64 = 1_800_000_000_000;

#[derive(Clone, Debug)]
enum Step {
    Upsert {
        id: SlotId,
        from_now: i64,
    },
    UpsertMany {
        from_now: i64,
    },
    Remove(SlotId),
    MoveClock(i64),
    /// Advances the clock to the time in `Head::NotBefore`, as a worker does, or removes the due timer.
    AdvanceToHead,
    Pop(usize),
}

/// Offsets in milliseconds of every order of magnitude, mostly positive, so that each level of the wheel is used.
fn arbitrary_offset() -> impl Strategy<Value = i64> {
    (0..44u32, any::<u64>(), 0..8)
        .prop_map(|(bits, value, sign)| (value % (1 << bits)) as i64 * if sign == 0 { -1 } else { 1 })
}

fn arbitrary_step() -> impl Strategy<Value = Step> {
    prop_oneof![
        12 => (0..64u32, arbitrary_offset()).prop_map(|(id, from_now)| Step::Upsert { id, from_now }),
        1 => arbitrary_offset().prop_map(|from_now| Step::UpsertMany { from_now }),
        3 => (0..400u32).prop_map(Step::Remove),
        2 => arbitrary_offset().prop_map(|offset| Step::MoveClock(offset / 64)),
        8 => Just(Step::AdvanceToHead),
        4 => (1..400usize).prop_map(Step::Pop),
    ]
}

struct IndexWithModel<I> {
    index: I,
    model: BTreeMap<SlotId, Millis>,
    now: Millis,
}

impl<I: DeadlineIndex> IndexWithModel<I> {
    fn add_to_now(&self, offset: i64) -> Millis {
        Millis(self.now.0.saturating_add_signed(offset)).min(Millis::MAX)
    }

    fn remove(&mut self, id: SlotId) {
        if let Some(due) = self.model.remove(&id) {
            assert_eq!(self.index.due_time(id), due);
            self.index.remove(id);
        }
    }

    fn upsert_timer(&mut self, id: SlotId, due: Millis) {
        self.remove(id);
        self.index.insert(id, due);
        self.model.insert(id, due);
    }

    fn check_head(&mut self) -> Head {
        let oldest = self.model.values().min().copied();
        let head = (0..10_000)
            .map(|_| self.index.find_head(self.now))
            .find(|head| *head != Head::Busy)
            .expect("head returned Busy 10,000 times");
        match head {
            Head::Due(id, due) => assert!(due <= self.now && Some(due) == oldest && self.model[&id] == due, "{head:?}"),
            Head::NotBefore(time) => {
                assert!(oldest.is_some_and(|oldest| time <= oldest && self.now < oldest), "{head:?}")
            }
            Head::Empty | Head::Busy => assert_eq!(oldest, None),
        }
        head
    }

    fn apply_step(&mut self, step: Step) {
        match step {
            Step::Upsert { id, from_now } => self.upsert_timer(id, self.add_to_now(from_now)),
            Step::UpsertMany { from_now } => {
                (64..400).for_each(|id| self.upsert_timer(id, self.add_to_now(from_now + i64::from(id % 3))))
            }
            Step::Remove(id) => self.remove(id),
            Step::MoveClock(offset) => self.now = self.add_to_now(offset),
            Step::AdvanceToHead => match self.check_head() {
                Head::NotBefore(time) => self.now = self.now.max(time),
                Head::Due(id, _) => self.remove(id),
                Head::Busy | Head::Empty => {}
            },
            Step::Pop(count) => {
                for _ in 0..count {
                    let Head::Due(id, _) = self.check_head() else { break };
                    self.remove(id);
                }
            }
        }
    }
}

fn assert_matches_model<I: DeadlineIndex>(steps: Vec<Step>) {
    let mut fixture =
        IndexWithModel { index: I::new(Millis(START_MILLIS)), model: BTreeMap::new(), now: Millis(START_MILLIS) };
    steps.into_iter().for_each(|step| fixture.apply_step(step));
    for _ in 0..10_000 {
        if fixture.model.is_empty() {
            return;
        }
        fixture.apply_step(Step::AdvanceToHead);
    }
    panic!("{} timers remain after 10,000 AdvanceToHead steps", fixture.model.len());
}

proptest! {
    #![proptest_config(build_proptest_config(96))]

    #[test]
    fn wheel_matches_reference_model(steps in prop::collection::vec(arbitrary_step(), 0..200)) {
        assert_matches_model::<Wheel>(steps);
    }

    #[test]
    fn heap_matches_reference_model(steps in prop::collection::vec(arbitrary_step(), 0..200)) {
        assert_matches_model::<Heap>(steps);
    }
}

#[test]
fn wheel_cascades_large_slot_incrementally_before_deadline() {
    let (mut wheel, mut now, deadline) =
        (Wheel::new(Millis(START_MILLIS)), Millis(START_MILLIS), Millis(START_MILLIS + 1_800_000));
    (0..10_000).for_each(|id| wheel.insert(id, deadline));
    let mut call_count = 0;
    while now < deadline {
        let Head::NotBefore(time) = wheel.find_head(now) else { panic!("busy or early at {now:?}") };
        (now, call_count) = (now.max(time), call_count + 1);
    }
    assert_eq!(wheel.find_head(deadline), Head::Due(0, deadline));
    assert!(call_count > 100, "{call_count} calls moved 10,000 timers down three levels");
}
