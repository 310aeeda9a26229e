//! The comparison on a backend that is not `keyed`, whose state is visible only in claims and settlement results.
//!
//! It runs in a few large rounds, because such a backend can take seconds to redeliver a timer after a lease expiry.

use expiry_core::backend::transition::Op;

use super::{Comparison, ModelConfig, Writes, measure_call};
use crate::cases::prelude::*;

const ROUND_COUNT: usize = 5;
const SCHEDULES_PER_ROUND: usize = 30;
const STALE_SETTLEMENTS_PER_ROUND: usize = 10;
/// Such a backend does not fence claims, so it may accept an expired token for this long after the next claim.
const FENCING_DELAY: Duration = Duration::from_secs(2);

/// The claims that the case has received, by the state of their tokens.
#[derive(Default)]
struct ClaimHistory {
    active: Vec<Claim>,
    settled: Vec<Claim>,
    expired: Vec<Claim>,
    /// The only timer whose lease may expire twice in a row. A backend may withhold other possible poison timers while
    /// one is claimed.
    poison_key: Option<Key>,
}

fn create_settle_write(claim: &Claim, outcome: Outcome) -> (Key, Op) {
    (claim.key.clone(), Op::Settle(claim.token, outcome))
}

impl Comparison<'_> {
    pub(super) async fn compare_unkeyed(&mut self, config: &ModelConfig) -> Result<()> {
        let mut history = ClaimHistory::default();
        for round in 0..ROUND_COUNT {
            let key_numbers = round * SCHEDULES_PER_ROUND..(round + 1) * SCHEDULES_PER_ROUND;
            let schedules = key_numbers.map(|number| self.generate_new_timer(number)).collect();
            self.apply_in_chunks(schedules, config).await?;
            history.active.extend(self.wait_for_due_timers().await?);
            let settlements = self.generate_settlements(&mut history);
            self.apply_in_chunks(settlements, config).await?;
            let stale = (0..STALE_SETTLEMENTS_PER_ROUND).filter_map(|_| self.generate_stale_settlement(&history));
            let stale = stale.collect();
            self.apply_in_chunks(stale, config).await?;
        }
        history.active.extend(self.wait_for_due_timers().await?);

        sleep(FENCING_DELAY).await;
        let expired = history.expired.iter().map(|claim| create_settle_write(claim, self.generator.generate_outcome()));
        let mut settlements: Writes = expired.collect();
        settlements.extend(history.active.iter().map(|claim| create_settle_write(claim, Outcome::Done)));
        self.apply_in_chunks(settlements, config).await?;
        self.fixture.assert_nothing_due().await
    }

    async fn apply_in_chunks(&mut self, writes: Writes, config: &ModelConfig) -> Result<()> {
        for chunk in writes.chunks(config.unkeyed_write_count) {
            self.apply_writes(chunk.to_vec(), config.as_batch).await?;
        }
        Ok(())
    }

    /// Claims as many timers as are due in the model, compares them with it, and returns them sorted by key.
    async fn wait_for_due_timers(&mut self) -> Result<Vec<Claim>> {
        let due_count = self.expected.list_claimable_keys().len();
        let (mut claims, call_interval) = measure_call(self.fixture.claim_many(due_count, HOUR)).await?;
        claims.sort_by(|a, b| a.key.cmp(&b.key));
        self.log.push(format!("claim for {HOUR:?} -> {claims:?}"));
        self.expected.claim_all(&claims, HOUR, &call_interval);
        Ok(claims)
    }

    fn generate_new_timer(&mut self, key_number: usize) -> (Key, Op) {
        let (_, mut op) = self.generator.generate_schedule();
        if let Op::Schedule { keep_existing, .. } = &mut op {
            *keep_existing = false;
        }
        (format_key(key_number).into(), op)
    }

    /// Generates an outcome for each active claim, and records the state of its token after that outcome.
    fn generate_settlements(&mut self, history: &mut ClaimHistory) -> Writes {
        let mut settlements = Vec::new();
        for claim in std::mem::take(&mut history.active) {
            let mut outcome = self.generator.generate_outcome();
            if matches!(outcome, Outcome::Extend(lease) if lease < HOUR)
                && claim.expired_lease_count > 0
                && *history.poison_key.get_or_insert_with(|| claim.key.clone()) != claim.key
            {
                outcome = Outcome::Extend(HOUR);
            }
            settlements.push(create_settle_write(&claim, outcome.clone()));
            match outcome {
                Outcome::Extend(lease) if lease >= HOUR => history.active.push(claim),
                Outcome::Extend(_) => history.expired.push(claim),
                _ => history.settled.push(claim),
            }
        }
        settlements
    }

    /// Uses an active claim with an unknown token or key, or a claim that is already settled.
    fn generate_stale_settlement(&mut self, history: &ClaimHistory) -> Option<(Key, Op)> {
        let random = &mut self.generator.random;
        let claim = match random.u8(..4) {
            0 => Claim { token: Token(random.u64(..)), ..random.choice(&history.active)?.clone() },
            1 => Claim { key: "unknown".into(), ..random.choice(&history.active)?.clone() },
            _ => random.choice(&history.settled)?.clone(),
        };
        Some(create_settle_write(&claim, self.generator.generate_outcome()))
    }
}
