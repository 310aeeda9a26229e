//! Real processes, killed with SIGKILL.

use expiry_core::{Expired, ExpiryScheduler, Timer, Worker};
use expiry_polling::SqlScheduler;

use super::{Fixture, close_order, connect_pool, execute_sql};
use crate::support::{Deliveries, Process, TEST_TIMEOUT, from_millis, schedule_orders, wait_until};

/// Closes orders, committing with `complete` if `completes` is true, and otherwise separately from the settlement.
async fn run_worker(completes: bool) {
    let pool = connect_pool(&Process::read_url()).await;
    let timers = SqlScheduler::builder(pool.clone()).build().await.unwrap();
    let worker =
        Worker::new(timers.clone()).concurrency(4).lease(from_millis(1500)).backoff(from_millis(1), from_millis(100));
    let handler = move |expired: Expired| {
        let (pool, timers) = (pool.clone(), timers.clone());
        async move {
            let tx = close_order(&pool, &expired.key).await?;
            match completes {
                true => Ok(timers.complete(tx, &expired).await?),
                false => Ok(tx.commit().await?),
            }
        }
    };
    worker.shutdown_on(tokio::time::sleep(TEST_TIMEOUT * 3)).run(handler).await.unwrap();
}

#[tokio::test]
#[ignore = "a process that other tests start"]
async fn child_process_completes_timers() {
    run_worker(true).await;
}

#[tokio::test]
#[ignore = "a process that other tests start"]
async fn child_process_commits_separately() {
    run_worker(false).await;
}

#[tokio::test]
#[ignore = "a process that other tests start"]
async fn child_process_inserts_orders() {
    let pool = connect_pool(&Process::read_url()).await;
    let timers = SqlScheduler::builder(pool.clone()).build().await.unwrap();
    for id in [1, 2] {
        let mut tx = pool.begin().await.unwrap();
        execute_sql(&mut *tx, format!("INSERT INTO orders (id) VALUES ({id})")).await;
        timers.schedule_in(&mut tx, Timer::after(format!("order:{id}"), from_millis(100))).await.unwrap();
        if id == 2 {
            tokio::time::sleep(TEST_TIMEOUT).await;
        }
        tx.commit().await.unwrap();
    }
}

/// Closes `orders` orders with two worker processes, and kills one of them at random intervals.
async fn close_orders_with_kills(child: &str, orders: i64) -> Fixture {
    let fixture = Fixture::open().await;
    fixture.add_orders(orders as usize).await;
    schedule_orders(&*fixture.timers, orders as usize, from_millis(0)).await;
    let start = || Process::spawn_test(module_path!(), child, &fixture.database.url);
    let (mut workers, mut random, mut kill_count) = ([start(), start()], fastrand::Rng::with_seed(7), 0);
    let mut target_count = 0;
    while target_count < orders * 8 / 10 {
        target_count += random.i64(orders / 20..orders / 8);
        wait_until("more orders are closed", async || {
            fixture.count_rows("orders WHERE closed > 0").await >= target_count
        })
        .await;
        kill_count += i32::from(fixture.count_rows("orders WHERE closed = 0").await > 0);
        workers[random.usize(..2)] = start();
    }
    wait_until("every timer is done", async || fixture.count_rows("expiry_timers").await == 0).await;
    assert!(kill_count >= 3, "only {kill_count} kills occurred before the backlog was empty");
    fixture
}

#[tokio::test]
async fn workers_killed_in_a_backlog_leave_no_timer_unhandled() {
    let fixture = close_orders_with_kills("child_process_commits_separately", 2000).await;
    assert_eq!(fixture.count_rows("orders WHERE closed >= 1").await, 2000);
}

#[tokio::test]
async fn complete_closes_each_of_10_000_orders_exactly_once_while_workers_are_killed() {
    let fixture = close_orders_with_kills("child_process_completes_timers", 10_000).await;
    assert_eq!(fixture.count_rows("orders WHERE closed = 1").await, 10_000);
}

#[tokio::test]
async fn only_committed_timer_fires_after_process_is_killed() {
    let fixture = Fixture::open().await;
    let process = Process::spawn_test(module_path!(), "child_process_inserts_orders", &fixture.database.url);
    wait_until("the order is placed", async || fixture.count_rows("orders").await == 1).await;
    tokio::time::sleep(from_millis(200)).await;
    drop(process);

    assert_eq!(Deliveries::start_worker(fixture.timers.clone()).next().await.key, "order:1");
    assert_eq!(fixture.timers.get("order:2").await.unwrap(), None);
}
