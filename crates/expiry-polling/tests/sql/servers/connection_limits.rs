//! Connection counts on the server, and behaviour at its connection limit.

use expiry_core::{ClaimRequest, Timer};
use futures_util::future::join_all;
use sqlx::{AssertSqlSafe, Connection};

use super::{
    COUNT_ROLE_CONNECTIONS, LOCK_TABLE, SET_CONNECTION_LIMIT, SET_PASSWORD, TestDatabase, connect_pool,
    create_restricted_role, execute_sql, terminate_connections,
};
use crate::support::{
    Deliveries, HOUR, assert_mentions, build_overdue_timer, connect, from_millis, wait_until, with_option,
};

#[tokio::test]
async fn table_lock_leaves_server_connections_bounded_and_consumes_no_attempt() {
    let database = TestDatabase::new().await;
    let url = with_option(&create_restricted_role(&database).await, "connections=2&timeout=3s");
    let admin = connect_pool(&database.url).await;
    let scheduler = connect(&url).await.unwrap();
    connect(&database.url).await.unwrap().schedule(build_overdue_timer("order")).await.unwrap();
    let mut lock_holder = admin.acquire().await.unwrap().detach();
    execute_sql(&mut lock_holder, LOCK_TABLE).await;

    for round in 0..5 {
        let (claim, write, read) = tokio::join!(
            scheduler.backend().claim_timers(ClaimRequest { limit: 10, lease: HOUR }),
            scheduler.schedule(Timer::after(format!("later:{round}"), HOUR)),
            scheduler.get("order"),
        );
        assert!(claim.is_err() && write.is_err() && read.is_err());
    }
    let count_sql = AssertSqlSafe(COUNT_ROLE_CONNECTIONS.replace("ROLE_NAME", &database.name));
    let connection_count: i64 = sqlx::query_scalar(count_sql).fetch_one(&admin).await.unwrap();
    // Six for workers, two for the application, and one more for each while statements are stalled.
    assert!(connection_count <= 10, "{connection_count} connections");

    lock_holder.close().await.unwrap();
    let expired = Deliveries::start_worker(scheduler).next().await;
    assert_eq!((expired.key.as_str(), expired.attempt), ("order", 1));
}

#[tokio::test]
async fn timers_fire_under_connection_limit_of_one_or_two() {
    for limit in [1, 2] {
        let database = TestDatabase::new().await;
        let url = create_restricted_role(&database).await;
        let limit_sql = format!("{} {limit}", SET_CONNECTION_LIMIT.replace("ROLE_NAME", &database.name));
        execute_sql(&connect_pool(&database.url).await, limit_sql).await;
        let scheduler = connect(&url).await.unwrap();
        // The listener takes its connection before the first claim.
        scheduler.backend().wait_until_due().await.unwrap();
        tokio::time::sleep(from_millis(300)).await;
        let mut deliveries = Deliveries::start_worker(scheduler.clone());
        let call = async |index| {
            scheduler.schedule(build_overdue_timer(&format!("order:{index}"))).await.unwrap();
            scheduler.get("missing").await.unwrap();
        };
        join_all((0..20).map(call)).await;
        for _ in 0..20 {
            assert_eq!(deliveries.next().await.attempt, 1);
        }
    }
}

#[tokio::test]
async fn rejected_password_is_access_denied_and_calls_recover() {
    let database = TestDatabase::new().await;
    let scheduler = connect(&create_restricted_role(&database).await).await.unwrap();
    let (admin, set_password) = (connect_pool(&database.url).await, SET_PASSWORD.replace("ROLE_NAME", &database.name));
    execute_sql(&admin, format!("{set_password} 'rotated'")).await;
    terminate_connections(&admin, &database.name).await;
    let is_access_denied = async || scheduler.get("order").await.is_err_and(|error| error.is_access_denied());
    wait_until("the login is refused", is_access_denied).await;
    assert_mentions(&scheduler.get("order").await.unwrap_err(), "password");

    execute_sql(&admin, format!("{set_password} 'pass/word'")).await;
    assert_eq!(scheduler.get("order").await.unwrap(), None);
}
