//! Rows that this version did not write.

use std::time::UNIX_EPOCH;

use expiry_core::{Cancelled, ExpiryScheduler, ListQuery, Outcome, Settled, Settlement, State, Token};

use super::{Fixture, execute_sql, format_bytes};
use crate::support::{Deliveries, build_overdue_timer, claim_timers, from_millis, wait_until};

#[tokio::test]
async fn corrupt_rows_are_quarantined_and_do_not_block_claims() {
    let fixture = Fixture::open().await;
    let corrupt_rows: [(&[u8], &str); 6] = [
        (b"not utf-8 \xff", "1, NULL, NULL"),
        (b"", "2, NULL, NULL"),
        (b"negative time", "-5, NULL, NULL"),
        (b"lease without a token", "3, 1, 1"),
        (b"unknown state", "4, 9, NULL"),
        (b"negative attempts", "5, NULL, -7"),
    ];
    for (key, values) in corrupt_rows {
        let columns = "queue, timer_key, due, state, attempts, payload";
        let values = format!("id, {}, {values}, {}", format_bytes(key), format_bytes(b"x"));
        execute_sql(&fixture.pool, format!("INSERT INTO expiry_timers ({columns}) SELECT {values} FROM expiry_queues"))
            .await;
    }
    fixture.timers.schedule(build_overdue_timer("good")).await.unwrap();

    assert_eq!(claim_timers(&*fixture.timers, 1).await[0].key, "good");
    let stats = fixture.timers.stats().await.unwrap();
    assert_eq!((stats.pending, stats.running, stats.dead), (0, 1, 6));
    let mut query = ListQuery { state: Some(State::Dead), limit: 1, ..ListQuery::default() };
    for _ in corrupt_rows {
        let page = fixture.timers.list(query.clone()).await.unwrap();
        assert!(page.timers[0].last_error.as_ref().unwrap().starts_with("quarantined"), "{page:?}");
        query.cursor = page.next;
    }
    assert_ne!(fixture.timers.cancel("unknown state").await.unwrap(), Cancelled::NotFound);
    assert_eq!(fixture.timers.stats().await.unwrap().dead, 5);
}

#[tokio::test]
async fn worker_quarantines_corrupt_pending_row() {
    let fixture = Fixture::open().await;
    fixture.timers.schedule_many(vec![build_overdue_timer("bad"), build_overdue_timer("good")]).await.unwrap();
    execute_sql(
        &fixture.pool,
        format!("UPDATE expiry_timers SET deadline = -1 WHERE timer_key = {}", format_bytes(b"bad")),
    )
    .await;

    let mut deliveries = Deliveries::start_worker(fixture.timers.clone());
    assert_eq!(deliveries.next().await.key, "good");
    wait_until("the corrupt row is dead", async || fixture.timers.stats().await.unwrap().dead == 1).await;
}

/// Never edit the sample: it is what a database written by version 1 holds.
#[tokio::test]
async fn version_1_sample_rows_are_readable() {
    let fixture = Fixture::open().await;
    let sample = include_str!("../../samples/v1.sql").split('"').enumerate();
    let sample =
        sample.map(|(index, part)| if index % 2 == 1 { format_bytes(part.as_bytes()) } else { part.to_owned() });
    execute_sql(&fixture.pool, sample.collect::<String>()).await;
    let timers = fixture.timers.open_queue("sample").await.unwrap();

    let listed = timers.list(ListQuery::default()).await.unwrap().timers;
    let actual: Vec<_> =
        listed.iter().map(|t| (t.key.as_str(), t.state, t.attempts, t.last_error.as_deref())).collect();
    let expected = [
        ("dead", State::Dead, 25, Some("gave up")),
        ("lapsed", State::Pending, 2, None),
        ("new", State::Pending, 0, None),
        ("replaced", State::Pending, 0, None),
        ("retrying", State::Pending, 1, Some("timed out")),
        ("running", State::Running, 1, None),
    ];
    assert_eq!(actual, expected);
    assert!(
        listed
            .iter()
            .all(|timer| timer.deadline == UNIX_EPOCH + from_millis(1_700_000_000_000) && timer.payload == "eu")
    );

    let claimed = claim_timers(&*timers, 10).await;
    let claimed: Vec<_> =
        claimed.iter().map(|claim| (claim.key.as_str(), claim.attempt, claim.expired_lease_count)).collect();
    assert_eq!(claimed, [("new", 1, 0), ("lapsed", 3, 2)]);
    let done = |key: &str| Settlement { key: key.into(), token: Token(u64::MAX), outcome: Outcome::Done };
    for settled in
        timers.backend().settle_claims(vec![done("running"), done("replaced"), done("cancelled")]).await.unwrap()
    {
        assert_eq!(settled.unwrap(), Settled::Applied);
    }
    assert_eq!(claim_timers(&*timers, 10).await[0].key, "replaced");
}
