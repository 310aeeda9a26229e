use expiry_core::{ClaimRequest, Severity, Timer};
use expiry_testkit::Server;
use futures_util::future::join_all;

use super::KIND;
use super::all_databases::{connect_pool, execute_sql};
use crate::support::{Deliveries, HOUR, build_overdue_timer, connect, describe_findings, wait_until, with_option};

async fn require_standby(admin: &sqlx::PgPool, name: &str) {
    execute_sql(admin, format!("ALTER SYSTEM SET synchronous_standby_names = '{name}'")).await;
    execute_sql(admin, "SELECT pg_reload_conf()").await;
}

async fn count_sessions(admin: &sqlx::PgPool, condition: &str) -> i64 {
    let sql = sqlx::AssertSqlSafe(format!("SELECT count(*) FROM pg_stat_activity WHERE {condition}"));
    sqlx::query_scalar(sql).fetch_one(admin).await.unwrap()
}

#[tokio::test]
async fn absent_standby_leaves_server_connections_bounded_and_consumes_no_attempt() {
    let server = Server::start(KIND).unwrap();
    let admin = connect_pool(&server.url()).await;
    let url = with_option(&server.url(), "timeout=3s&connections=2&application_name=");
    let (producer, worker) =
        (connect(&format!("{url}producer")).await.unwrap(), connect(&format!("{url}worker")).await.unwrap());
    // One more queue than a handle has connections for claims.
    let mut queues = Vec::new();
    for index in 0..7 {
        let queue_name = format!("queue-{index}");
        producer.queue(&queue_name).await.unwrap().schedule(build_overdue_timer("order")).await.unwrap();
        queues.push(worker.queue(&queue_name).await.unwrap());
    }
    let doctor = connect(&with_option(&server.url(), "application_name=doctor")).await.unwrap();
    require_standby(&admin, "absent").await;
    // The server applies the setting asynchronously.
    wait_until("commits wait", async || {
        producer.schedule(Timer::after("first", HOUR)).await.is_err()
            && count_sessions(&admin, "wait_event = 'SyncRep'").await > 0
    })
    .await;

    for round in 0..4 {
        let (write, _, problems) = tokio::join!(
            producer.schedule(Timer::after(format!("later:{round}"), HOUR)),
            join_all(queues.iter().map(|queue| queue.backend().claim_timers(ClaimRequest { limit: 1, lease: HOUR }))),
            describe_findings(&*doctor, Severity::Problem),
        );
        assert!(write.is_err() && problems.contains("synchronous standby"), "{write:?}, {problems:?}");
    }
    for (application_name, max_count) in [("producer", 3), ("worker", 7), ("doctor", 3)] {
        let connection_count = count_sessions(&admin, &format!("application_name = '{application_name}'")).await;
        assert!(connection_count <= max_count, "{application_name} has {connection_count} connections");
    }

    for queue in &queues {
        queue.close().await.unwrap();
    }
    require_standby(&admin, "").await;
    wait_until("commits finish", async || count_sessions(&admin, "wait_event = 'SyncRep'").await == 0).await;
    // Another handle has no record of the abandoned claims, so they must have been released already.
    let other_worker = connect(&server.url()).await.unwrap();
    for queue in &queues {
        assert_eq!(
            Deliveries::start_worker(other_worker.queue(queue.queue_name()).await.unwrap()).next().await.attempt,
            1
        );
    }
    wait_until("writes succeed", async || producer.schedule(Timer::after("last", HOUR)).await.is_ok()).await;
}
