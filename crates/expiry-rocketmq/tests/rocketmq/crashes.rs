//! Workers that are killed while they hold timers.

use std::time::{Duration, Instant};

use expiry_core::{Claim, ClaimRequest, Outcome, Timer};
use tokio::time::{sleep, timeout};

use crate::support::*;

const SHORT_LEASE: Duration = Duration::from_secs(3);
const LONG_LEASE: Duration = Duration::from_secs(15);
const TIMER_COUNT: usize = 6;

/// Runs `work` on its own runtime and then drops that, so nothing is released, as after `kill -9`.
async fn run_and_kill<T: Send + 'static>(queue: &str, work: impl AsyncFnOnce(&Scheduler) -> T + Send + 'static) -> T {
    let queue = queue.to_owned();
    let run = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let scheduler = runtime.block_on(open(&get_shared_url(), &queue, "")).unwrap();
        runtime.block_on(work(&scheduler))
    };
    tokio::task::spawn_blocking(run).await.unwrap()
}

async fn claim_timers(scheduler: &Scheduler, count: usize, lease: Duration) -> Vec<Claim> {
    let mut claims = Vec::new();
    while claims.len() < count {
        claims.push(claim_next_timer(scheduler, lease).await);
    }
    claims
}

/// Returns a new queue with [`TIMER_COUNT`] claimable timers, each of which has two lease expiries.
async fn create_possible_poison_timers() -> Scheduler {
    let queue = generate_queue_name();
    let scheduler = open(&get_shared_url(), &queue, "").await.unwrap();
    for index in 0..TIMER_COUNT {
        scheduler.schedule(Timer::after(format!("order:{index}"), Duration::ZERO)).await.unwrap();
    }
    for _ in 0..2 {
        run_and_kill(&queue, async |scheduler| {
            // The long lease prevents an expiry while the other timers are claimed.
            for claim in claim_timers(scheduler, TIMER_COUNT, LONG_LEASE).await {
                settle_claim(scheduler, &claim, Outcome::Extend(SHORT_LEASE)).await;
            }
        })
        .await;
        sleep(SHORT_LEASE + from_secs(1)).await;
    }
    scheduler
}

#[tokio::test]
async fn killed_workers_timer_returns_at_end_of_lease() {
    const LEASE: Duration = Duration::from_secs(8);
    let queue = generate_queue_name();
    let scheduler = open(&get_shared_url(), &queue, "").await.unwrap();
    scheduler.schedule(Timer::after("order", Duration::ZERO)).await.unwrap();
    let killed_at = run_and_kill(&queue, async |scheduler| {
        claim_next_timer(scheduler, LEASE).await;
        Instant::now()
    })
    .await;
    assert_eq!(claim_next_timer(&scheduler, LEASE).await.attempt, 2);
    let delay = killed_at.elapsed();
    println!("the timer returned {delay:?} after the kill");
    // The bound is the lease and 1 s. The other 2 s allow for a loaded machine.
    assert!(delay < LEASE + from_secs(3), "{delay:?}");
}

#[tokio::test]
async fn crash_of_possible_poison_timer_counts_against_no_other() {
    let scheduler = create_possible_poison_timers().await;
    let poison = run_and_kill(scheduler.queue_name(), async |scheduler| {
        // The first claim is empty, and makes the process prefetch every timer.
        scheduler.backend().claim_timers(ClaimRequest { limit: 32, lease: from_secs(8) }).await.unwrap();
        claim_next_timer(scheduler, from_secs(8)).await
    })
    .await;
    assert_eq!(poison.expired_lease_count, 2);

    for _ in 0..TIMER_COUNT {
        let claim = claim_next_timer(&scheduler, LONG_LEASE).await;
        assert_eq!(claim.expired_lease_count, if claim.key == poison.key { 3 } else { 2 }, "{claim:?}");
        settle_claim(&scheduler, &claim, Outcome::Done).await;
    }
}

#[tokio::test]
async fn slow_possible_poison_timer_defers_only_other_possible_poison_timers() {
    let scheduler = create_possible_poison_timers().await;
    let slow = claim_next_timer(&scheduler, from_secs(60)).await;
    scheduler.schedule(Timer::after("ordinary", from_secs(3))).await.unwrap();
    assert_eq!(claim_next_timer(&scheduler, from_secs(60)).await.key, "ordinary");
    settle_claim(&scheduler, &slow, Outcome::Done).await;

    // A one-shot job must not find the queue idle while deferred timers remain.
    let drain_queue = async {
        let mut lease_expiry_counts = Vec::new();
        loop {
            let claims = scheduler.backend().claim_timers(ClaimRequest { limit: 32, lease: LONG_LEASE }).await.unwrap();
            for claim in &claims.timers {
                lease_expiry_counts.push(claim.expired_lease_count);
                settle_claim(&scheduler, claim, Outcome::Done).await;
            }
            if !claims.is_catching_up {
                return lease_expiry_counts;
            }
            sleep(Duration::from_millis(20)).await;
        }
    };
    assert_eq!(timeout(TEST_TIMEOUT, drain_queue).await.unwrap(), [2; TIMER_COUNT - 1]);
}
