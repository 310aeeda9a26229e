use std::sync::Arc;

use expiry_core::{ClaimRequest, ErrorKind, ExpiryScheduler};
use expiry_testkit::Proxy;

use super::super::{Db, SCHEME};
use super::{Fixture, execute_sql};
use crate::support::{
    Deliveries, HOUR, build_overdue_timer, claim_timers, connect, from_millis, wait_until, with_option,
};

/// Blocks each `UPDATE` of a timer until the returned connection is closed.
async fn block_updates(fixture: &Fixture) -> <Db as sqlx::Database>::Connection {
    let name = &fixture.database.name;
    let (set_up, action) = match SCHEME {
        "mysql" => (
            format!("SELECT get_lock('{name}', 0);"),
            format!("SET @locked = get_lock('{name}', 60) + release_lock('{name}')"),
        ),
        _ => (
            format!(
                "SELECT pg_advisory_lock(hashtext('{name}')); CREATE FUNCTION block() RETURNS trigger LANGUAGE plpgsql AS $$ \
                 BEGIN WHILE NOT pg_try_advisory_xact_lock(hashtext('{name}')) LOOP PERFORM pg_sleep(0.05); END LOOP; \
                 RETURN NEW; END $$;"
            ),
            "EXECUTE FUNCTION block()".to_owned(),
        ),
    };
    let mut connection = fixture.pool.acquire().await.unwrap().detach();
    execute_sql(
        &mut connection,
        format!("{set_up} CREATE TRIGGER block BEFORE UPDATE ON expiry_timers FOR EACH ROW {action}"),
    )
    .await;
    connection
}

async fn count_blocked_updates(fixture: &Fixture) -> i64 {
    let name = &fixture.database.name;
    let sessions = match SCHEME {
        "mysql" => format!("information_schema.processlist WHERE db = '{name}' AND state = 'User lock'"),
        _ => format!("pg_stat_activity WHERE application_name = '{name}' AND wait_event = 'PgSleep'"),
    };
    fixture.count_rows(&sessions).await
}

/// Schedules `order` and claims it through `proxy`, which drops the response.
async fn lose_claim_response(fixture: &Fixture, proxy: &Proxy) -> Arc<dyn ExpiryScheduler> {
    let scheduler = connect(&with_option(&proxy.url(), "timeout=20s")).await.unwrap();
    scheduler.schedule(build_overdue_timer("order")).await.unwrap();
    let blocker = block_updates(fixture).await;

    let lose_response = async {
        wait_until("the claim updates the row", async || count_blocked_updates(fixture).await == 1).await;
        proxy.lose_replies();
        drop(blocker);
        wait_until("the claim commits", async || fixture.timers.stats().await.unwrap().running == 1).await;
        // A commit is visible before its response is sent, so healing alone could let the response through.
        proxy.close_connections();
        proxy.clear_faults();
    };
    let (result, ()) =
        tokio::join!(scheduler.backend().claim_timers(ClaimRequest { limit: 10, lease: HOUR }), lose_response);
    assert_eq!(result.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    scheduler
}

#[tokio::test]
async fn locked_timer_of_lost_claim_does_not_stop_other_claims() {
    let fixture = Fixture::open().await;
    let proxy = Proxy::start(&fixture.database.url).unwrap();
    let scheduler = lose_claim_response(&fixture, &proxy).await;
    let mut transaction = fixture.pool.begin().await.unwrap();
    execute_sql(&mut *transaction, "SELECT 1 FROM expiry_timers WHERE state = 1 FOR UPDATE").await;
    assert!(claim_timers(&*scheduler, 10).await.is_empty());
    transaction.rollback().await.unwrap();
    assert_eq!(Deliveries::start_worker(scheduler).next().await.attempt, 1);
}

#[tokio::test]
async fn claim_with_lost_response_consumes_no_attempt() {
    let fixture = Fixture::open().await;
    let proxy = Proxy::start(&fixture.database.url).unwrap();
    let scheduler = lose_claim_response(&fixture, &proxy).await;
    let claims: Vec<_> =
        claim_timers(&*scheduler, 10).await.iter().map(|claim| (claim.attempt, claim.expired_lease_count)).collect();
    assert_eq!(claims, [(1, 0)]);
}

#[tokio::test]
async fn server_frees_row_locks_of_client_that_freezes_in_transaction() {
    let fixture = Fixture::open().await;
    fixture.timers.schedule(build_overdue_timer("order")).await.unwrap();
    let frozen = connect(&with_option(&fixture.database.url, "timeout=4s")).await.unwrap();
    // With an expired lease, every database claims in a transaction of several round trips.
    fixture.timers.backend().claim_timers(ClaimRequest { limit: 1, lease: from_millis(1) }).await.unwrap();
    tokio::time::sleep(from_millis(5)).await;

    // A future that is no longer polled simulates a frozen process: its connection stays open.
    let start_claim = || Box::pin(frozen.backend().claim_timers(ClaimRequest { limit: 1, lease: from_millis(1) }));
    let mut frozen_claim = start_claim();
    let select_unlocked = "SELECT 1 FROM expiry_timers FOR UPDATE SKIP LOCKED";
    loop {
        // A claim ends without a pause if it skips the row while `select_unlocked` holds it.
        if futures_util::poll!(&mut frozen_claim).is_ready() {
            frozen_claim = start_claim();
        }
        tokio::time::sleep(from_millis(20)).await;
        if sqlx::raw_sql(select_unlocked).fetch_all(&fixture.pool).await.unwrap().is_empty() {
            break;
        }
    }
    assert_eq!(Deliveries::start_worker(fixture.timers.clone()).next().await.key, "order");
}
