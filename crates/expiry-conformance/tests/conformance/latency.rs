//! Latency bounds under faults, which the history checker does not cover. Paused time makes the bounds exact.

use std::future::{pending, ready};
use std::sync::Arc;
use std::time::Duration;

use expiry_core::backend::Batching;
use expiry_core::{ErrorKind, Expired, ExpiryScheduler, Key, Outcome, Settlement, Timer, Token, Worker};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::{Instant, sleep, timeout};

use crate::store::{Faults, Server, TIMEOUT};
use crate::{BATCHING, ms};

const BASELINE_FAULTS: Faults = Faults {
    latency: ms(2),
    lock_probability: 0.0,
    max_lock_duration: ms(0),
    refusal_probability: 0.0,
    lost_reply_probability: 0.0,
    stall_probability: 0.0,
};
const HOUR: Duration = Duration::from_hours(1);

fn open_queue(faults: Faults) -> (Arc<Mutex<Server>>, Arc<dyn ExpiryScheduler>) {
    let server = Server::new(1, faults, None);
    let queue = Server::connect(&server, "orders", BATCHING);
    (server, queue)
}

/// Starts `worker`, and returns a receiver of the keys that it handles.
fn spawn_worker(worker: Worker) -> UnboundedReceiver<Key> {
    let (handled, keys) = unbounded_channel();
    tokio::spawn(worker.run(move |expired: Expired| ready(handled.send(expired.key).map_err(Into::into))));
    keys
}

async fn expect_runs(keys: &mut UnboundedReceiver<Key>, count: usize, max_delay: Duration) {
    let all = async {
        for _ in 0..count {
            keys.recv().await.expect("the worker should still be running");
        }
    };
    timeout(max_delay, all).await.unwrap_or_else(|_| panic!("{count} timers did not run within {max_delay:?}"));
}

fn create_timers(count: usize, delay: Duration) -> Vec<Timer> {
    (0..count).map(|number| Timer::after(format!("order:{number}"), delay)).collect()
}

#[tokio::test(start_paused = true)]
async fn calls_return_within_timeout_under_faults() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut probability = || [0.0, 0.05, 0.5][random.usize(..3)];
        let (lock_probability, lost_reply_probability, stall_probability) =
            (probability(), probability(), probability());
        let server = Server::new(
            seed,
            Faults {
                lock_probability,
                max_lock_duration: 2 * TIMEOUT,
                lost_reply_probability,
                stall_probability,
                ..BASELINE_FAULTS
            },
            None,
        );
        let (max_writes, max_in_flight, overlap_at) = (random.usize(1..20), random.usize(1..4), random.usize(1..9));
        let queue = Server::connect(&server, "orders", Batching { max_writes, max_in_flight, overlap_at, ..BATCHING });

        let plans: Vec<_> = (0..300).map(|_| (ms(random.u64(..10_000)), random.u8(..12), random.u8(..4))).collect();
        let calls = plans.into_iter().map(async |(start_delay, key, kind)| {
            sleep(start_delay).await;
            let (key, start) = (format!("order:{key}"), Instant::now());
            let settlement = Settlement { key: (&key).into(), token: Token(1), outcome: Outcome::Done };
            match kind {
                0 => drop(queue.schedule(Timer::after(&key, HOUR)).await),
                1 => drop(queue.cancel(&key).await),
                2 => drop(queue.backend().settle_claims(vec![settlement]).await),
                _ => drop(queue.get(&key).await),
            }
            assert!(start.elapsed() <= TIMEOUT + ms(5), "seed {seed}: call {kind} took {:?}", start.elapsed());
        });
        timeout(HOUR, join_all(calls)).await.unwrap_or_else(|_| panic!("seed {seed}: a call did not return"));
        assert_eq!(server.lock().precondition_violations, [""; 0], "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn locked_row_does_not_delay_other_calls_or_deliveries() {
    let (server, queue) = open_queue(BASELINE_FAULTS);
    queue.schedule(Timer::after("locked", ms(100))).await.unwrap();
    server.lock().lock_row("orders", "locked", 3 * TIMEOUT);
    let mut keys = spawn_worker(Worker::new(queue.clone()));

    let others = async {
        let calls = join_all(create_timers(100, ms(200)).into_iter().map(|timer| queue.schedule(timer)));
        let results = timeout(ms(100), calls).await.expect("other keys should not wait for the lock");
        assert!(results.iter().all(Result::is_ok), "{results:?}");
        expect_runs(&mut keys, 100, ms(300)).await;
    };
    let (blocked, ()) = tokio::join!(queue.cancel("locked"), others);
    let error = blocked.expect_err("cancel should fail while the row is locked");
    assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains("locked"), "{error:?}");
    expect_runs(&mut keys, 1, 3 * TIMEOUT).await;
}

#[tokio::test(start_paused = true)]
async fn locked_row_does_not_block_renewal_of_other_leases() {
    const LEASE: Duration = ms(2000);
    let (server, queue) = open_queue(BASELINE_FAULTS);
    queue.schedule_many(create_timers(20, ms(0))).await.unwrap();
    let (started, mut keys) = unbounded_channel();
    tokio::spawn(Worker::new(queue).lease(LEASE).run(move |expired: Expired| {
        let _ = started.send(expired.key);
        pending()
    }));
    expect_runs(&mut keys, 20, ms(100)).await;
    server.lock().lock_row("orders", "order:7", HOUR);
    assert_eq!(timeout(10 * LEASE, keys.recv()).await.ok(), None, "a lease expired");
}

#[tokio::test(start_paused = true)]
async fn timers_of_killed_worker_run_within_lease_plus_one_second() {
    const LEASE: Duration = Duration::from_secs(15);
    for kill_delay in [ms(100), ms(4000), ms(4100), ms(9000), ms(20_000)] {
        let (server, queue) = open_queue(BASELINE_FAULTS);
        queue.schedule_many(create_timers(50, ms(0))).await.unwrap();
        let killed_worker = tokio::spawn(Worker::new(queue).run(|_| pending()));
        sleep(ms(50)).await;
        let mut keys = spawn_worker(Worker::new(Server::connect(&server, "orders", BATCHING)));
        sleep(kill_delay).await;
        assert!(keys.is_empty(), "a running worker lost a lease");
        killed_worker.abort();
        expect_runs(&mut keys, 50, LEASE + ms(1000)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn worker_recovers_after_one_minute_outage() {
    for outage in [
        Faults { refusal_probability: 1.0, ..BASELINE_FAULTS },
        Faults { lost_reply_probability: 1.0, stall_probability: 1.0, ..BASELINE_FAULTS },
    ] {
        let (server, queue) = open_queue(BASELINE_FAULTS);
        let mut keys = spawn_worker(Worker::new(queue.clone()));
        queue.schedule_many(create_timers(100, ms(5000))).await.unwrap();
        server.lock().faults = outage;
        let outage_end = Instant::now() + Duration::from_mins(1);
        while Instant::now() < outage_end {
            let error =
                queue.schedule(Timer::after("later", HOUR)).await.expect_err("schedule should fail during the outage");
            assert!(!error.is_permanent(), "{error:?}");
            sleep(ms(100)).await;
        }
        server.lock().faults = BASELINE_FAULTS;
        queue.schedule(Timer::after("later", HOUR)).await.expect("schedule should succeed after the outage");
        // A claim whose reply was lost holds its timers for a lease.
        expect_runs(&mut keys, 100, 2 * TIMEOUT + Duration::from_secs(15 + 2)).await;
    }
}
