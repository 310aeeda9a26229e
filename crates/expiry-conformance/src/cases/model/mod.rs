//! Seeded random operations, compared with `transition` after every step.

mod expected_state;
mod operation_generator;
mod unkeyed;

use std::collections::BTreeMap;
use std::ops::Range;

use expected_state::ExpectedState;
use expiry_core::backend::transition::{Op, WriteResult};
use operation_generator::OperationGenerator;

use super::prelude::*;

type Writes = Vec<(Key, Op)>;

pub async fn single_calls_match_the_transitions(fixture: &Fixture) -> Result<()> {
    let generate_writes = |generator: &mut OperationGenerator| vec![generator.generate_operation()];
    compare_with_model(
        fixture,
        ModelConfig { key_count: 3, step_count: 600, as_batch: false, unkeyed_write_count: 1, generate_writes },
    )
    .await
}

pub async fn batches_match_the_transitions(fixture: &Fixture) -> Result<()> {
    let generate_writes = |generator: &mut OperationGenerator| {
        let generate_write = [
            OperationGenerator::generate_schedule,
            OperationGenerator::generate_schedule,
            OperationGenerator::generate_cancel,
            OperationGenerator::generate_settle,
            OperationGenerator::generate_settle,
        ][generator.random.usize(..5)];
        (0..generator.random.usize(1..30)).map(|_| generate_write(generator)).collect()
    };
    compare_with_model(
        fixture,
        ModelConfig { key_count: 24, step_count: 200, as_batch: true, unkeyed_write_count: 30, generate_writes },
    )
    .await
}

/// Concurrent calls of all kinds, which a backend may send as one batch.
pub async fn concurrent_calls_match_the_transitions(fixture: &Fixture) -> Result<()> {
    let generate_writes = |generator: &mut OperationGenerator| {
        (0..20).map(|_| generator.generate_operation()).collect::<BTreeMap<_, _>>().into_iter().collect()
    };
    compare_with_model(
        fixture,
        ModelConfig { key_count: 24, step_count: 200, as_batch: false, unkeyed_write_count: 20, generate_writes },
    )
    .await
}

struct ModelConfig {
    key_count: usize,
    step_count: u64,
    as_batch: bool,
    /// The maximum number of writes that are sent together to a backend that is not `keyed`.
    unkeyed_write_count: usize,
    generate_writes: fn(&mut OperationGenerator) -> Writes,
}

fn read_env_number(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} must be an unsigned integer")))
}

async fn compare_with_model(fixture: &Fixture, config: ModelConfig) -> Result<()> {
    let seed = read_env_number("EXPIRY_MODEL_SEED").unwrap_or(1);
    let mut comparison = Comparison {
        fixture,
        generator: OperationGenerator::new(seed, config.key_count),
        expected: ExpectedState::default(),
        log: Vec::new(),
    };
    comparison.log.push(format!("EXPIRY_MODEL_SEED={seed}"));
    if fixture.check_unkeyed().await {
        return comparison.compare_unkeyed(&config).await;
    }
    for _ in 0..read_env_number("EXPIRY_MODEL_STEPS").unwrap_or(config.step_count) {
        let mut writes = (config.generate_writes)(&mut comparison.generator);
        // A log-based backend may reorder settlements relative to client writes, and is slow to inspect.
        if !fixture.capabilities().verdicts {
            writes.retain(|(_, op)| !matches!(op, Op::Settle(..)));
            comparison.apply_writes(writes, config.as_batch).await?;
            continue;
        }
        match comparison.generator.random.u8(..4) {
            0 => comparison.claim_due_timers().await?,
            _ => comparison.apply_writes(writes, config.as_batch).await?,
        }
        comparison.assert_state().await?;
    }
    comparison.assert_state().await
}

struct Comparison<'a> {
    fixture: &'a Fixture,
    generator: OperationGenerator,
    expected: ExpectedState,
    log: Vec<String>,
}

/// Prints the seed and the last operations if the case fails.
impl Drop for Comparison<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let last_operations = &self.log[self.log.len().saturating_sub(80).max(1)..];
            eprintln!("{}; the last operations:\n{}", self.log[0], last_operations.join("\n"));
        }
    }
}

/// Returns the result of `future` and the interval in which the store read its clock, plus 1 ms for rounding up.
async fn measure_call<T>(future: impl Future<Output = Result<T>>) -> Result<(T, Range<SystemTime>)> {
    let start = now();
    Ok((future.await?, start..now() + ms(1)))
}

impl Comparison<'_> {
    async fn apply_writes(&mut self, writes: Writes, as_batch: bool) -> Result<()> {
        let (results, call_interval) = match as_batch {
            true => measure_call(send_batch(self.fixture, writes.clone())).await?,
            false => {
                measure_call(try_join_all(writes.iter().map(|(key, op)| send_write(self.fixture, key, op.clone()))))
                    .await?
            }
        };
        assert_eq!(results.len(), writes.len());
        for ((key, op), result) in writes.iter().zip(results) {
            self.log.push(format!("{key} {op:?} -> {result:?}"));
            let expected = match self.expected.apply_operation(key, op, &call_interval) {
                WriteResult::Scheduled(status) => WriteResult::Scheduled(self.fixture.get_expected_status(status)),
                WriteResult::Cancelled(status) => WriteResult::Cancelled(self.fixture.get_expected_status(status)),
                WriteResult::Rescheduled(status) => WriteResult::Rescheduled(self.fixture.get_expected_status(status)),
                WriteResult::Retried(status) => WriteResult::Retried(self.fixture.get_expected_status(status)),
                settled @ WriteResult::Settled(_) => settled,
            };
            assert_eq!(result, expected, "the result (left) of {op:?} on {key:?} differs from the model's");
        }
        // Wait until every short delay has elapsed, including its rounding.
        sleep_until(call_interval.end + ms(2)).await;
        Ok(())
    }

    /// Claims all due timers: first with a small limit, to test that it is respected, then the rest.
    async fn claim_due_timers(&mut self) -> Result<()> {
        let (lease, small_limit) = (self.generator.generate_long_delay(), self.generator.random.usize(1..4));
        let due_count = self.expected.list_claimable_keys().len();
        let (claims, call_interval) = measure_call(async {
            let mut claims =
                self.fixture.backend().claim_timers(ClaimRequest { limit: small_limit, lease }).await?.timers;
            assert!(claims.len() <= small_limit, "{claims:?} exceeds the limit of {small_limit}");
            // A sharded backend may need several claims.
            for _ in 0..100 {
                claims.extend(self.fixture.backend().claim_timers(ClaimRequest { limit: 1000, lease }).await?.timers);
                if claims.len() >= due_count {
                    break;
                }
            }
            Ok(claims)
        })
        .await?;
        self.log.push(format!("claim for {lease:?} -> {claims:?}"));
        self.expected.claim_all(&claims, lease, &call_interval);
        self.generator.record_claims(&claims);
        Ok(())
    }

    async fn assert_state(&mut self) -> Result<()> {
        self.expected.assert_listing(&self.fixture.list_all(ListQuery::default()).await?);
        if self.generator.random.u8(..4) == 0 {
            let key = self.generator.generate_key();
            self.expected.assert_timer(&key, self.fixture.get(&key).await?.as_ref());
            let (stats, call_interval) = measure_call(self.fixture.stats()).await?;
            self.expected.assert_stats(stats, &call_interval);
        }
        Ok(())
    }
}

fn convert_to_timer(key: Key, op: Op) -> Option<Timer> {
    let Op::Schedule { deadline, payload, keep_existing, history } = op else { return None };
    let mut timer = Timer::new(key, deadline).payload(payload);
    (timer.keep_existing, timer.history) = (keep_existing, history);
    Some(timer)
}

async fn send_write(fixture: &Fixture, key: &Key, op: Op) -> Result<WriteResult> {
    Ok(match op {
        Op::Schedule { .. } => WriteResult::Scheduled(
            fixture.schedule(convert_to_timer(key.clone(), op).expect("op should be Op::Schedule")).await?,
        ),
        Op::Cancel => WriteResult::Cancelled(fixture.cancel(key).await?),
        Op::Reschedule(deadline) => WriteResult::Rescheduled(fixture.reschedule(key, deadline).await?),
        Op::Retry => WriteResult::Retried(fixture.retry(key).await?),
        Op::Settle(..) => send_batch(fixture, vec![(key.clone(), op)]).await?.remove(0),
    })
}

/// Sends writes of one kind in one call.
async fn send_batch(fixture: &Fixture, writes: Writes) -> Result<Vec<WriteResult>> {
    fn wrap_results<V>(statuses: Vec<V>, wrap: fn(V) -> WriteResult) -> Result<Vec<WriteResult>> {
        Ok(statuses.into_iter().map(wrap).collect())
    }
    let kind = writes.first().map(|(_, op)| op.clone());
    let writes = writes.into_iter();
    match kind {
        Some(Op::Cancel) => {
            wrap_results(fixture.cancel_many(writes.map(|(key, _)| key).collect()).await?, WriteResult::Cancelled)
        }
        Some(Op::Settle(..)) => {
            let settlements = writes.filter_map(|(key, op)| match op {
                Op::Settle(token, outcome) => Some(Settlement { key, token, outcome }),
                _ => None,
            });
            wrap_results(
                collect_results(fixture.backend().settle_claims(settlements.collect()).await?)?,
                WriteResult::Settled,
            )
        }
        _ => wrap_results(
            fixture.schedule_many(writes.filter_map(|(key, op)| convert_to_timer(key, op)).collect()).await?,
            WriteResult::Scheduled,
        ),
    }
}
