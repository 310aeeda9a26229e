//! Prefetching, releasing, redelivery and groups, on the shared broker.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use expiry_core::{ClaimRequest, Outcome, Timer};
use tokio::time::sleep;

use crate::support::*;

async fn schedule_all_at(scheduler: &Scheduler, count: usize, deadline: SystemTime) -> HashSet<String> {
    let keys: HashSet<_> = (0..count).map(|n| format!("order:{n}")).collect();
    scheduler.schedule_many(keys.iter().map(|key| Timer::at(key, deadline)).collect()).await.unwrap();
    keys
}

#[tokio::test]
async fn delay_between_two_levels_fires_at_deadline() {
    let scheduler = open(&get_shared_url(), &generate_queue_name(), "&delay=levels").await.unwrap();
    let mut worker = RunningWorker::start_worker(&scheduler);
    scheduler.schedule(Timer::after("order:1", from_secs(7))).await.unwrap();
    let (_, lateness) = worker.wait_for_run().await;
    println!("{lateness:?} late");
    // The nearest levels would be 2 s early or 3 s late.
    assert!(lateness < from_secs(2), "{lateness:?}");
}

#[tokio::test]
async fn timers_due_before_first_worker_run_exactly_once() {
    let scheduler = open(&get_shared_url(), &generate_queue_name(), "").await.unwrap();
    let mut keys = schedule_all_at(&scheduler, 500, SystemTime::now() + from_secs(3)).await;
    sleep(from_secs(4)).await;
    let mut worker = RunningWorker::start_worker(&scheduler);
    while !keys.is_empty() {
        assert!(keys.remove(worker.wait_for_run().await.0.key.as_str()));
    }
    worker.expect_none_for(REDELIVERY_WINDOW).await;
}

#[tokio::test]
async fn redelivery_counts_lease_expiry_and_accepts_extension_and_ack() {
    let scheduler = open(&get_shared_url(), &generate_queue_name(), "").await.unwrap();
    scheduler.schedule(Timer::after("order:1", Duration::ZERO)).await.unwrap();
    claim_next_timer(&scheduler, from_secs(1)).await;
    let again = claim_next_timer(&scheduler, from_secs(1)).await;
    assert_eq!((again.attempt, again.expired_lease_count), (2, 1));
    // Each extension replaces the receipt.
    for outcome in [Outcome::Extend(from_secs(60)), Outcome::Extend(from_secs(2)), Outcome::Done] {
        assert_eq!(settle_claim(&scheduler, &again, outcome).await, expiry_core::Settled::Applied);
    }
    RunningWorker::start_worker(&scheduler).expect_none_for(REDELIVERY_WINDOW).await;
}

#[tokio::test]
async fn close_releases_prefetched_timers_without_consuming_attempt() {
    let name = generate_queue_name();
    let closing_scheduler = open(&get_shared_url(), &name, "&lead=10s").await.unwrap();
    let keys = schedule_all_at(&closing_scheduler, 100, SystemTime::now() + from_secs(6)).await;
    // With this lease, a timer that was not released would stay invisible until long after the test.
    while closing_scheduler
        .backend()
        .claim_timers(ClaimRequest { limit: 1, lease: from_secs(600) })
        .await
        .unwrap()
        .is_catching_up
    {
        sleep(Duration::from_millis(20)).await;
    }
    closing_scheduler.close().await.unwrap();

    let mut worker = RunningWorker::start_worker(&open(&get_shared_url(), &name, "").await.unwrap());
    for _ in keys {
        assert_eq!(worker.wait_for_run().await.0.attempt, 1);
    }
}

#[tokio::test]
async fn hold_option_limits_prefetch() {
    let name = generate_queue_name();
    let scheduler = open(&get_shared_url(), &name, "&lead=20s&hold=50").await.unwrap();
    let deadline = SystemTime::now() + from_secs(8);
    schedule_all_at(&scheduler, 300, deadline).await;
    let request = ClaimRequest { limit: 1000, lease: from_secs(60) };
    let first = loop {
        scheduler.backend().wait_until_due().await.unwrap();
        match scheduler.backend().claim_timers(request).await.unwrap().timers {
            timers if timers.is_empty() => {}
            timers => break timers,
        }
    };
    assert_eq!(first.len(), 50);
}

#[tokio::test]
async fn each_group_receives_every_timer_and_only_its_own_retries() {
    let name = generate_queue_name();
    let billing = open(&get_shared_url(), &name, "&group=billing").await.unwrap();
    let mut mail_worker = RunningWorker::start_worker(&open(&get_shared_url(), &name, "&group=mail").await.unwrap());
    billing.schedule(Timer::after("order:1", Duration::ZERO)).await.unwrap();

    let first = claim_next_timer(&billing, from_secs(30)).await;
    settle_claim(&billing, &first, Outcome::Retry { after: Duration::ZERO, error: "declined".into() }).await;
    assert_eq!(claim_next_timer(&billing, from_secs(30)).await.attempt, 2);
    assert_eq!(mail_worker.wait_for_run().await.0.attempt, 1);
    mail_worker.expect_none_for(from_secs(3)).await;
}

#[tokio::test]
async fn schedule_many_does_not_stop_timer_wheel() {
    let batch = open(&get_shared_url(), &generate_queue_name(), "").await.unwrap();
    let other = batch.queue(&generate_queue_name()).await.unwrap();
    let (mut batch_worker, mut other_worker) =
        (RunningWorker::start_worker(&batch), RunningWorker::start_worker(&other));
    let keys = schedule_all_at(&batch, 1000, SystemTime::now() + from_secs(5)).await;
    other.schedule(Timer::after("later", from_secs(6))).await.unwrap();
    batch_worker.expect_all(keys).await;
    assert!(other_worker.wait_for_run().await.1 < from_secs(5));
}

#[tokio::test]
async fn claim_is_bounded_in_bytes() {
    const TIMER_COUNT: usize = 80;
    let scheduler = open(&get_shared_url(), &generate_queue_name(), "&lead=30s&timeout=30s").await.unwrap();
    // Within the lead, the worker prefetches every timer before their common deadline.
    let deadline = std::time::SystemTime::now() + from_secs(5);
    let create_timer = |index: usize| Timer::at(index.to_string(), deadline).payload(vec![7; Timer::MAX_PAYLOAD_BYTES]);
    scheduler.schedule_many((0..TIMER_COUNT).map(create_timer).collect()).await.unwrap();

    let claim_timers = async {
        let mut claimed_count = 0;
        while claimed_count < TIMER_COUNT {
            scheduler.backend().wait_until_due().await.unwrap();
            let claims = scheduler
                .backend()
                .claim_timers(expiry_core::ClaimRequest { limit: 1000, lease: from_secs(600) })
                .await
                .unwrap();
            assert!(claims.timers.len() <= 64, "a claim of {} timers exceeds 16 MiB", claims.timers.len());
            claimed_count += claims.timers.len();
        }
    };
    tokio::time::timeout(TEST_TIMEOUT, claim_timers).await.expect("every timer should be claimed");
}
