use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use expiry_core::{Expired, ExpiryScheduler, Timer, Worker};
use expiry_polling::SqlScheduler;
use tokio::sync::watch;

use super::{Db, Fixture};
use crate::support::{Deliveries, HOUR, build_overdue_timer, from_millis, schedule_orders, wait_until};

#[tokio::test]
async fn leases_are_renewed_while_handlers_exhaust_the_pool() {
    let fixture = Fixture::open().await;
    schedule_orders(&*fixture.timers, 64, from_millis(0)).await;
    let (runs, (release, released)) = (Arc::new(AtomicUsize::new(0)), watch::channel(false));
    let (pool, counter) = (fixture.pool.clone(), runs.clone());
    let handler = move |_: Expired| {
        let (pool, mut released) = (pool.clone(), released.clone());
        counter.fetch_add(1, Ordering::SeqCst);
        async move {
            let _connection = pool.acquire().await?;
            released.wait_for(|is_released| *is_released).await?;
            Ok(())
        }
    };
    let worker = tokio::spawn(Worker::new(fixture.timers.clone()).lease(from_millis(6000)).run_until_idle(handler));
    wait_until("all handlers run", async || runs.load(Ordering::SeqCst) == 64).await;

    let other_scheduler = SqlScheduler::<Db>::connect(&fixture.database.url).await.unwrap();
    let mut other_deliveries = Deliveries::start_worker(other_scheduler);
    assert!(tokio::time::timeout(from_millis(9000), other_deliveries.next()).await.is_err(), "a lease expired");
    assert_eq!((fixture.pool.size(), fixture.pool.num_idle()), (10, 0));
    release.send(true).unwrap();
    let summary = worker.await.unwrap().unwrap();
    assert_eq!((summary.done, summary.lost_leases, runs.load(Ordering::SeqCst)), (64, 0, 64));
}

#[tokio::test]
async fn queues_on_shared_pool_are_isolated() {
    let fixture = Fixture::open().await;
    // The first two names have the same hash.
    let names = ["costarring", "liquid", "Case", "case"].map(String::from).into_iter();
    let mut queues = Vec::new();
    for name in names.chain((0..20).map(|number| format!("tenant-{number}"))) {
        let queue = fixture.timers.open_queue(&name).await.unwrap();
        queues.push((Deliveries::start_worker(queue.clone()), queue, name));
    }
    for (_, queue, name) in &queues {
        queue.schedule(build_overdue_timer("same-key").payload(name.clone())).await.unwrap();
    }
    for (deliveries, _, name) in &mut queues {
        assert_eq!(deliveries.next().await.payload, *name);
    }
}

#[tokio::test]
async fn close_leaves_pool_and_other_queues_open() {
    let fixture = Fixture::open().await;
    let other = fixture.timers.open_queue("other").await.unwrap();
    fixture.timers.close().await.unwrap();
    other.schedule(Timer::after("a", HOUR)).await.unwrap();
    other.close().await.unwrap();

    let mut tx = fixture.pool.begin().await.unwrap();
    assert!(other.cancel_in(&mut tx, "a").await.unwrap_err().is_permanent());
    assert_eq!(fixture.count_rows("expiry_timers").await, 1);
}

#[tokio::test]
async fn replacement_runs_without_poll_after_previous_run_settles() {
    let fixture = Fixture::open().await;
    let timers = SqlScheduler::<Db>::builder(fixture.pool.clone()).poll_interval(HOUR).build().await.unwrap();
    timers.schedule(build_overdue_timer("order")).await.unwrap();
    let (queue, shutdown) = (timers.clone(), Arc::new(tokio::sync::Notify::new()));
    let worker = Worker::new(timers).lease(HOUR).shutdown_on(shutdown.clone().notified_owned());
    let run = worker.run(move |expired: Expired| {
        let (queue, shutdown) = (queue.clone(), shutdown.clone());
        async move {
            if expired.payload.is_empty() {
                queue.schedule(build_overdue_timer("order").payload("second")).await?;
                // Long enough for the claim that this write triggers to find the key still leased.
                tokio::time::sleep(from_millis(500)).await;
            } else {
                shutdown.notify_waiters();
            }
            Ok(())
        }
    });
    tokio::time::timeout(from_millis(30_000), run).await.expect("the replacement should run").unwrap();
}
