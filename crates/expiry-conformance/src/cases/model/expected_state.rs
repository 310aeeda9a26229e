//! The backend's expected state, computed with `transition`.

use std::collections::BTreeMap;
use std::ops::Range;

use expiry_core::backend::Millis;
use expiry_core::backend::transition::{self, Op, Record, WriteResult};

use crate::cases::prelude::*;

/// The store reads its clock at an unknown time during a call. Each key therefore has two records, computed with the
/// call's start time and with its end time. They differ only in their times, and the store's times must lie between
/// them.
#[derive(Default)]
pub struct ExpectedState(BTreeMap<Key, [Option<Record>; 2]>);

impl ExpectedState {
    pub fn apply_operation(&mut self, key: &Key, op: &Op, call_interval: &Range<SystemTime>) -> WriteResult {
        let [earliest, latest] = self.0.entry(key.clone()).or_default();
        transition::apply_op(latest, op.clone(), || call_interval.end);
        transition::apply_op(earliest, op.clone(), || call_interval.start)
    }

    /// Returns the keys that a claim would return now.
    pub fn list_claimable_keys(&self) -> Vec<Key> {
        let now = Millis::floor(now());
        let try_claim =
            |key, record: &Option<Record>| transition::claim_record(&mut record.clone(), key, Token(0), HOUR, now);
        self.0.iter().filter_map(|(key, [record, _])| Some(try_claim(key, record)?.key)).collect()
    }

    /// Claims every due timer in the model, and asserts that the result matches `claims`.
    pub fn claim_all(&mut self, claims: &[Claim], lease: Duration, call_interval: &Range<SystemTime>) {
        let mut claimed: Vec<_> = claims.iter().map(|claim| claim.key.clone()).collect();
        claimed.sort();
        assert_eq!(claimed, self.list_claimable_keys(), "the keys claimed (left) differ from the due keys");
        for (key, [earliest, latest]) in &mut self.0 {
            let actual = claims.iter().find(|claim| claim.key == *key);
            let token = actual.map_or(Token(0), |claim| claim.token);
            let earliest = transition::claim_record(earliest, key, token, lease, Millis::floor(call_interval.start));
            let latest = transition::claim_record(latest, key, token, lease, Millis::floor(call_interval.end));
            if let (Some(actual), Some(earliest), Some(latest)) = (actual, earliest, latest) {
                let deadline = actual.deadline.clamp(earliest.deadline, latest.deadline);
                assert_eq!(*actual, Claim { deadline, ..earliest }, "the claim (left) differs from the model's");
            }
        }
    }

    pub fn assert_timer(&self, key: &Key, actual: Option<&TimerInfo>) {
        let now = Millis::floor(now());
        let info = |index: usize| self.0.get(key)?[index].as_ref()?.to_timer_info(key.clone(), now);
        let expected = match (actual, info(0), info(1)) {
            (Some(actual), Some(mut expected), Some(latest)) => {
                expected.deadline = actual.deadline.clamp(expected.deadline, latest.deadline);
                expected.next_claim = actual.next_claim.clamp(expected.next_claim, latest.next_claim);
                Some(expected)
            }
            (_, earliest, _) => earliest,
        };
        assert_eq!(actual, expected.as_ref(), "timer {key:?} (left) differs from the model's");
    }

    pub fn assert_listing(&self, listed: &[TimerInfo]) {
        assert!(listed.is_sorted_by(|a, b| a.key < b.key), "a key is listed twice: {listed:?}");
        for key in self.0.keys().chain(listed.iter().map(|info| &info.key)) {
            self.assert_timer(key, listed.iter().find(|info| info.key == *key));
        }
    }

    pub fn assert_stats(&self, actual: Stats, call_interval: &Range<SystemTime>) {
        let (mut oldest, mut newest) = (Stats::default(), Stats::default());
        for [earliest, latest] in self.0.values() {
            earliest.iter().for_each(|record| record.add_to_stats(&mut oldest, Millis::floor(call_interval.end)));
            latest.iter().for_each(|record| record.add_to_stats(&mut newest, Millis::floor(call_interval.start)));
        }
        oldest.oldest_due = actual.oldest_due.clamp(newest.oldest_due, oldest.oldest_due);
        assert_eq!(actual, oldest, "the stats (left) differ from the model's");
    }
}
