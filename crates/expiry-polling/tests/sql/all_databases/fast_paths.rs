//! Compares batches that mix the fast paths and the general path with `transition`.

use std::collections::BTreeMap;
use std::time::SystemTime;

use expiry_core::backend::Millis;
use expiry_core::backend::transition::{self, Op, Record, WriteResult};
use expiry_core::{
    ClaimRequest, Deadline, ExpiryScheduler, Key, ListQuery, Outcome, Settled, Settlement, Timer, Token,
};
use futures_util::future::join_all;

use super::Fixture;
use crate::support::{HOUR, build_overdue_timer, claim_timers};

async fn send_operation(timers: &dyn ExpiryScheduler, key: &Key, op: Op) -> WriteResult {
    match op {
        Op::Schedule { deadline, payload, keep_existing, .. } => {
            let mut timer = Timer::new(key, deadline).payload(payload);
            timer.keep_existing = keep_existing;
            WriteResult::Scheduled(timers.schedule(timer).await.unwrap())
        }
        Op::Cancel => WriteResult::Cancelled(timers.cancel(key).await.unwrap()),
        Op::Reschedule(deadline) => WriteResult::Rescheduled(timers.reschedule(key, deadline).await.unwrap()),
        Op::Retry => unreachable!("its result depends on the clock"),
        Op::Settle(token, outcome) => {
            let settlement = Settlement { key: key.clone(), token, outcome };
            WriteResult::Settled(timers.backend().settle_claims(vec![settlement]).await.unwrap().remove(0).unwrap())
        }
    }
}

fn generate_operation(random: &mut fastrand::Rng, record: &Option<Record>) -> Op {
    let deadline = Deadline::At(Millis(if random.u8(..4) == 0 { Millis::MAX.0 } else { random.u64(..1_000_000) }));
    let current = record.as_ref().and_then(|record| record.phase.token()).filter(|_| random.u8(..5) > 0);
    let token = current.unwrap_or(Token(random.u64(..)));
    match random.u8(..12) {
        0..4 => {
            let payload = vec![random.u8(..); random.usize(..3)].into();
            Op::Schedule { deadline, payload, keep_existing: random.u8(..4) == 0, history: None }
        }
        4..6 => Op::Cancel,
        6 => Op::Reschedule(deadline),
        7..10 => Op::Settle(token, Outcome::Done),
        10 => Op::Settle(token, Outcome::Snooze(deadline)),
        _ => Op::Settle(token, Outcome::Dead { error: "it's \\ broken".to_owned() }),
    }
}

#[tokio::test]
async fn random_writes_and_claims_match_transition() {
    let fixture = Fixture::open().await;
    let timers = &*fixture.timers;
    let mut random = fastrand::Rng::with_seed(11);
    let mut model: BTreeMap<Key, Option<Record>> = (0..40).map(|id| (format!("k'{id}").into(), None)).collect();
    for round in 0..80 {
        let size = if round % 3 == 0 { 1 } else { random.usize(2..40) };
        let chosen = random.choose_multiple(model.iter_mut(), size);
        let writes: Vec<_> =
            chosen.into_iter().map(|(key, record)| (key, generate_operation(&mut random, record), record)).collect();
        let results = join_all(writes.iter().map(|(key, op, _)| send_operation(timers, key, op.clone()))).await;
        for ((key, op, record), result) in writes.into_iter().zip(results) {
            assert_eq!(
                result,
                transition::apply_op(record, op.clone(), SystemTime::now),
                "round {round}: {key} {op:?}"
            );
        }

        let request = ClaimRequest { limit: random.usize(1..8), lease: HOUR };
        let claims = timers.backend().claim_timers(request).await.unwrap();
        let now = Millis::floor(claims.store_time);
        let mut due: Vec<_> = model.values().flatten().filter_map(Record::due_time).filter(|due| *due <= now).collect();
        due.sort();
        due.truncate(request.limit);
        assert_eq!(claims.timers.iter().map(|claim| claim.deadline).collect::<Vec<_>>(), due, "round {round}");
        for claim in claims.timers {
            let record = model.get_mut(&claim.key).unwrap();
            assert_eq!(
                transition::claim_record(record, &claim.key, claim.token, HOUR, now),
                Some(claim),
                "round {round}"
            );
        }

        let expected: Vec<_> =
            model.iter().filter_map(|(key, record)| record.as_ref()?.to_timer_info(key.clone(), now)).collect();
        assert_eq!(timers.list(ListQuery::default()).await.unwrap().timers, expected, "round {round}");
        assert_eq!(
            fixture.count_rows("expiry_timers").await as usize,
            model.values().flatten().count(),
            "round {round}"
        );
    }
}

#[tokio::test]
async fn extend_reports_replacement_and_cancellation() {
    let fixture = Fixture::open().await;
    let timers = &*fixture.timers;
    timers.schedule(build_overdue_timer("order")).await.unwrap();
    let claim = claim_timers(timers, 1).await.remove(0);
    let extend_lease = || send_operation(timers, &claim.key, Op::Settle(claim.token, Outcome::Extend(HOUR)));
    assert_eq!(extend_lease().await, WriteResult::Settled(Settled::Applied));
    timers.schedule(Timer::after("order", HOUR)).await.unwrap();
    assert_eq!(extend_lease().await, WriteResult::Settled(Settled::ExtendedAfterReplace));
    timers.cancel("order").await.unwrap();
    assert_eq!(extend_lease().await, WriteResult::Settled(Settled::ExtendedAfterCancel));
}
