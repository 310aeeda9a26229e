//! Topics and groups that are missing, deleted or configured by an operator.

use std::collections::HashSet;
use std::time::Duration;

use expiry_core::{ClaimRequest, Error, Outcome, Severity, Timer};
use tokio::time::{sleep, timeout};

use crate::admin::*;
use crate::support::*;

const WRITE_ONLY: u32 = 2;
const READ_ONLY: u32 = 4;
const READ_WRITE: u32 = 6;

/// The messages of the findings that are problems, one on each line.
async fn list_problems(scheduler: &Scheduler) -> String {
    let findings = scheduler.diagnose().await.unwrap().into_iter();
    findings.filter(|finding| finding.severity == Severity::Problem).map(|finding| finding.message + "\n").collect()
}

async fn wait_for_claim_error(scheduler: &Scheduler) -> Error {
    let wait = async {
        loop {
            match scheduler.backend().claim_timers(ClaimRequest { limit: 1, lease: from_secs(3) }).await {
                Ok(_) => sleep(Duration::from_millis(50)).await,
                Err(error) => return error,
            }
        }
    };
    timeout(TEST_TIMEOUT, wait).await.expect("a claim should fail")
}

async fn schedule_due_timers(scheduler: &Scheduler, prefix: &str) -> HashSet<String> {
    let keys: HashSet<_> = (0..20).map(|index| format!("{prefix}:{index}")).collect();
    for key in &keys {
        scheduler.schedule(Timer::after(key, Duration::ZERO)).await.unwrap();
    }
    keys
}

#[tokio::test]
async fn create_false_opens_only_existing_queue() {
    let (queue, missing_queue) = (generate_queue_name(), generate_queue_name());
    let error = open(&get_shared_url(), &queue, "&create=false&migrate=false").await.unwrap_err();
    assert!(error.is_queue_not_found(), "{error:?}");
    assert!(!has_topic(&format!("expiry-{queue}")).await);

    open(&get_shared_url(), &queue, "").await.unwrap();
    let scheduler = open(&get_shared_url(), &queue, "&create=false").await.unwrap();
    assert!(scheduler.queue(&missing_queue).await.unwrap_err().is_queue_not_found());
}

#[tokio::test]
async fn create_false_does_not_recreate_deleted_topic() {
    let queue = generate_queue_name();
    update_topic(&queue, READ_WRITE, 4, 4).await;
    let scheduler = open(&get_shared_url(), &queue, "&create=false").await.unwrap();
    delete_topic(&queue).await;

    let write_error = scheduler.schedule(Timer::after("order", from_secs(60))).await.unwrap_err();
    for error in [write_error, wait_for_claim_error(&scheduler).await] {
        assert!(error.is_queue_not_found(), "{error:?}");
    }
    assert!(!has_topic(&format!("expiry-{queue}")).await);
}

#[tokio::test]
async fn worker_runs_later_timers_after_topic_or_group_is_deleted() {
    let queue = generate_queue_name();
    let scheduler = open(&get_shared_url(), &queue, &format!("&group={queue}")).await.unwrap();
    let mut worker = RunningWorker::start_worker(&scheduler);
    worker.expect_all(schedule_due_timers(&scheduler, "first").await).await;
    delete_topic(&queue).await;
    worker.expect_all(schedule_due_timers(&scheduler, "second").await).await;
    delete_group(&queue).await;
    worker.expect_all(schedule_due_timers(&scheduler, "third").await).await;
}

#[tokio::test]
async fn topic_with_unread_queues_refuses_writes_by_name() {
    let queue = generate_queue_name();
    update_topic(&queue, READ_WRITE, 1, 4).await;
    let scheduler = open(&get_shared_url(), &queue, "").await.unwrap();
    let error = scheduler.schedule(Timer::after("order", Duration::ZERO)).await.unwrap_err();
    assert!(error.to_string().contains("readQueueNums"), "{error}");
    assert!(list_problems(&scheduler).await.contains("readQueueNums"));
}

#[tokio::test]
async fn diagnose_reports_read_only_and_write_only_topics() {
    for permission in [READ_ONLY, WRITE_ONLY] {
        let queue = generate_queue_name();
        update_topic(&queue, permission, 4, 4).await;
        let problems = list_problems(&open(&get_shared_url(), &queue, "&create=false").await.unwrap()).await;
        assert!(problems.contains("`perm`"), "perm={permission}: {problems}");
    }
}

#[tokio::test]
async fn disabled_group_is_named_and_worker_recovers() {
    let queue = generate_queue_name();
    set_consume_enable(&queue, false).await;
    let scheduler = open(&get_shared_url(), &queue, &format!("&group={queue}")).await.unwrap();
    let error = wait_for_claim_error(&scheduler).await;
    assert!(error.is_access_denied() && error.to_string().contains("consumeEnable"), "{error:?}");
    assert!(list_problems(&scheduler).await.contains("consumeEnable"));

    set_consume_enable(&queue, true).await;
    scheduler.schedule(Timer::after("order", Duration::ZERO)).await.unwrap();
    let claim_timer = async || scheduler.backend().claim_timers(ClaimRequest { limit: 1, lease: from_secs(3) }).await;
    let wait = async {
        while !claim_timer().await.is_ok_and(|claims| claims.timers.len() == 1) {
            sleep(Duration::from_millis(50)).await;
        }
    };
    timeout(TEST_TIMEOUT, wait).await.expect("the timer should be claimed");
}

#[tokio::test]
async fn diagnose_leaves_no_group_and_nothing_to_run_or_quarantine() {
    let queue = generate_queue_name();
    let (group, dead_topic) = (format!("group-{queue}"), format!("expiry_dead-{queue}"));
    // With one queue, the worker receives the probe before the timer.
    update_topic(&queue, READ_WRITE, 1, 1).await;
    let scheduler = open(&get_shared_url(), &queue, &format!("&create=false&group={group}")).await.unwrap();
    let findings = scheduler.diagnose().await.unwrap();
    for check in ["schedule", "claim", "dead timers"] {
        let is_ok = findings.iter().any(|finding| finding.check == check && finding.severity == Severity::Ok);
        assert!(is_ok, "{check}: {findings:?}");
    }
    assert!(!has_group(&group).await);

    scheduler.schedule(Timer::after("order", Duration::ZERO)).await.unwrap();
    let claim = claim_next_timer(&scheduler, from_secs(30)).await;
    assert_eq!(claim.key, "order");
    settle_claim(&scheduler, &claim, Outcome::Done).await;
    scheduler.close().await.unwrap();
    assert!(!has_topic(&dead_topic).await);
}
