//! Failovers under Sentinel with default options.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant, UNIX_EPOCH};

use expiry_core::{Cancelled, ClaimRequest, Error, ErrorKind, Outcome, Settlement, Severity, Timer};
use expiry_testkit::Server;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::sentinel::SentinelSet;
use crate::support::*;

async fn request_failover(set: &SentinelSet) {
    let mut sentinel = Admin::from_server(&set.sentinels[0]);
    let failover = redis::cmd("SENTINEL").arg(("FAILOVER", "main")).clone();
    wait_until("Sentinel accepts the failover", || failover.exec(&mut sentinel.0).is_ok()).await;
}

async fn wait_for_new_master(set: &SentinelSet) {
    for mut sentinel in set.sentinels.iter().map(Admin::from_server) {
        wait_until("every sentinel names the new master", || {
            let master: std::collections::HashMap<String, String> = sentinel.run_query("SENTINEL MASTER main");
            master["port"] == set.replica.port().to_string()
        })
        .await;
    }
}

/// Schedules timers and cancels every other one near its deadline. Returns each acknowledged key with the result of its
/// cancel, except those whose cancel failed.
async fn run_producer(
    queue: Queue,
    index: u64,
    write_count: Arc<AtomicUsize>,
    is_stopped: Arc<AtomicBool>,
) -> Vec<(String, Option<Cancelled>)> {
    let mut results = Vec::new();
    for number in (0..u64::MAX).take_while(|_| !is_stopped.load(Ordering::Relaxed)) {
        let key = format!("{index}:{number}");
        let is_acknowledged = queue.schedule(Timer::after(&key, Duration::from_millis(number % 40))).await.is_ok();
        sleep(Duration::from_millis(10)).await;
        write_count.fetch_add(is_acknowledged.into(), Ordering::Relaxed);
        if is_acknowledged && number % 2 == 0 {
            results.push((key, None));
        } else if is_acknowledged && let Ok(result) = queue.cancel(&key).await {
            results.push((key, Some(result)));
        }
    }
    results
}

async fn check_failover_under_load(cause_failover: impl AsyncFnOnce(&mut SentinelSet)) {
    let mut set = SentinelSet::start_servers().await;
    let deliveries = DeliveryRecorder::start_worker(&open_queue(set.url()).await);
    let (write_count, is_stopped) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
    let mut producers = JoinSet::new();
    // Separate handles learn of the new master at different times.
    for index in 0..8 {
        producers.spawn(run_producer(open_queue(set.url()).await, index, write_count.clone(), is_stopped.clone()));
    }
    let wait_for_writes = async || {
        let expected_count = write_count.load(Ordering::Relaxed) + 500;
        wait_until("more writes are acknowledged", || write_count.load(Ordering::Relaxed) >= expected_count).await;
    };
    wait_for_writes().await;
    cause_failover(&mut set).await;
    wait_for_new_master(&set).await;
    wait_for_writes().await;
    is_stopped.store(true, Ordering::Relaxed);
    let results = producers.join_all().await.concat();
    let mut new_master = Admin::from_server(&set.replica);
    wait_until("the queue is drained", || new_master.run_query::<u64>("ZCARD expiry:{default:0}:index") == 0).await;

    let (prevented, others): (Vec<_>, Vec<_>) =
        results.iter().partition(|(_, result)| *result == Some(Cancelled::Prevented));
    let fired_count = prevented.iter().filter(|(key, _)| deliveries.contains(key)).count();
    let lost_count =
        others.iter().filter(|(key, result)| *result != Some(Cancelled::TooLate) && !deliveries.contains(key)).count();
    println!("acknowledged {}, lost {lost_count}; prevented {}, fired {fired_count}", results.len(), prevented.len());
    assert!(!prevented.is_empty());
    assert_eq!((lost_count, fired_count), (0, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn planned_failover_under_load_loses_no_write_and_fires_no_prevented_timer() {
    check_failover_under_load(async |set| request_failover(set).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn unplanned_failover_under_load_loses_no_write_and_fires_no_prevented_timer() {
    check_failover_under_load(async |set| set.master.kill()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn idle_producer_loses_no_write_in_planned_failover() {
    let set = SentinelSet::start_servers().await;
    let (early_producer, late_producer) = (open_queue(set.url()).await, open_queue(set.url()).await);
    late_producer.schedule(Timer::after("before", HOUR)).await.unwrap();
    request_failover(&set).await;
    // Sentinel closes the replica's connections when it promotes it, so the log is read instead.
    wait_until("the replica is promoted", || set.replica.read_log().contains(" MODE enabled")).await;
    let early_result = early_producer.schedule(Timer::after("during", HOUR)).await;

    wait_for_new_master(&set).await;
    sleep(Duration::from_secs(2)).await;
    late_producer.schedule(Timer::after("after", HOUR)).await.unwrap();
    let keys: Vec<String> = Admin::from_server(&set.replica).run_query("ZRANGE expiry:{default:0}:index 0 -1");
    match early_result {
        Ok(_) => assert_eq!(keys, ["before", "during", "after"]),
        Err(error) => {
            assert!(error.kind() == ErrorKind::OutcomeUnknown && keys == ["before", "after"], "{error:?} {keys:?}")
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn promoted_replica_makes_writes_claims_and_settlements_outcome_unknown() {
    let mut set = SentinelSet::start_servers().await;
    set.sentinels[0].kill();
    let queue = open_queue(set.url()).await;
    schedule_all(&queue, create_timers(2, |key| Timer::at(key, UNIX_EPOCH))).await;
    let request = ClaimRequest { limit: 1, lease: HOUR };
    let claim = queue.backend().claim_timers(request).await.unwrap().timers.remove(0);

    Admin::from_server(&set.replica).run_command("REPLICAOF NO ONE");
    let settlement = Settlement { key: claim.key, token: claim.token, outcome: Outcome::Done };
    // The old master reports no replica to this handle.
    let new_handle = open_queue(set.url()).await;
    for error in [
        queue.schedule(Timer::after("new", HOUR)).await.unwrap_err(),
        queue.cancel("missing").await.unwrap_err(),
        queue.backend().settle_claims(vec![settlement]).await.unwrap().remove(0).unwrap_err(),
        queue.backend().claim_timers(request).await.unwrap_err(),
        new_handle.schedule(Timer::after("new", HOUR)).await.unwrap_err(),
    ] {
        assert!(error.kind() == ErrorKind::OutcomeUnknown && error.to_string().contains("promoted"), "{error:?}");
    }
    open_queue(format!("{}?wait_replicas=0", set.url())).await.schedule(Timer::after("new", HOUR)).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn replica_that_stalls_during_promotion_makes_write_outcome_unknown() {
    let mut set = SentinelSet::start_servers().await;
    let queue = open_queue(set.url()).await;
    // The sentinels would soon list the replica as down.
    set.sentinels.clear();
    Admin::from_server(&set.replica).run_command("REPLICAOF NO ONE");
    set.replica.pause();
    let error = queue.schedule(Timer::after("new", HOUR)).await.unwrap_err();
    assert!(error.kind() == ErrorKind::OutcomeUnknown && error.to_string().contains("promoted"), "{error:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn frozen_former_master_blocks_no_write_while_listed_as_up() {
    let mut set = SentinelSet::start_servers().await;
    set.sentinels.truncate(1);
    Admin::from_server(&set.sentinels[0]).run_command("SENTINEL SET main down-after-milliseconds 60000");
    set.master.pause();
    request_failover(&set).await;
    wait_for_new_master(&set).await;
    open_queue(set.url()).await.schedule(Timer::after("new", HOUR)).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn pending_requests_end_when_frozen_master_is_replaced() {
    let mut set = SentinelSet::start_servers().await;
    let queue = open_queue(format!("{}?timeout=10m", set.url())).await;
    queue.schedule(Timer::after("before", HOUR)).await.unwrap();
    queue.stats().await.unwrap();
    set.master.pause();
    let requests = async { tokio::join!(queue.schedule(Timer::after("during", HOUR)), queue.stats()) };
    let (write, read) = tokio::time::timeout(Duration::from_mins(1), requests).await.expect("the requests still wait");
    assert_eq!(write.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    assert_eq!(read.unwrap().pending, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn client_finds_new_master_when_first_sentinel_is_partitioned_with_old_master() {
    let mut set = SentinelSet::start_servers().await;
    let url = set.url();
    // The first sentinel can only ping the servers and receives no announcement, and the old master is never demoted.
    let stale_sentinel = set.sentinels.remove(0);
    for mut server in [&set.master, &set.replica].map(Admin::from_server) {
        server.run_command("ACL SETUSER stale on >stale +ping +info");
    }
    Admin::from_server(&set.master).run_command("ACL SETUSER default -slaveof -replicaof");
    Admin::from_server(&stale_sentinel).run_command("ACL SETUSER default -publish");
    Admin::from_server(&stale_sentinel).run_command("SENTINEL SET main auth-user stale auth-pass stale");
    request_failover(&set).await;
    wait_for_new_master(&set).await;

    open_queue(url).await.schedule(Timer::after("new", HOUR)).await.unwrap();
    assert_eq!(Admin::from_server(&set.replica).run_query::<u64>("ZCARD expiry:{default:0}:index"), 1);
    let (_, port): (String, u16) =
        Admin::from_server(&stale_sentinel).run_query("SENTINEL GET-MASTER-ADDR-BY-NAME main");
    assert_eq!(port, set.master.port(), "the first sentinel was not stale");
}

#[tokio::test(flavor = "multi_thread")]
async fn min_replicas_to_write_makes_unreplicated_write_claim_and_settlement_outcome_unknown() {
    let mut set = SentinelSet::start_servers().await;
    // The master counts an unresponsive replica as connected for this long, as it does at the start of a partition.
    Admin::from_server(&set.master).run_command("CONFIG SET min-replicas-max-lag 600");
    Admin::from_server(&set.master).run_command("CONFIG SET min-replicas-to-write 1");
    let queue = open_queue(set.url()).await;
    schedule_all(&queue, create_timers(2, |key| Timer::at(key, UNIX_EPOCH))).await;
    let request = ClaimRequest { limit: 1, lease: HOUR };
    let claim = queue.backend().claim_timers(request).await.unwrap().timers.remove(0);

    set.replica.pause();
    let settlement = Settlement { key: claim.key, token: claim.token, outcome: Outcome::Done };
    let errors = [
        queue.schedule(Timer::after("new", HOUR)).await.unwrap_err(),
        queue.backend().settle_claims(vec![settlement]).await.unwrap().remove(0).unwrap_err(),
        queue.backend().claim_timers(request).await.unwrap_err(),
    ];
    let is_expected =
        |error: &Error| error.kind() == ErrorKind::OutcomeUnknown && error.to_string().contains("no replica");
    assert!(errors.iter().all(is_expected), "{errors:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn durable_and_failover_finding_require_acknowledgement_by_replica() {
    let set = SentinelSet::start_servers().await;
    let mut master = Admin::from_server(&set.master);
    master.run_command("CONFIG SET appendfsync always");
    for (min_replicas, options, is_durable) in
        [(0, "", false), (0, "?wait_replicas=1", true), (1, "", true), (1, "?wait_replicas=0", false)]
    {
        master.run_command(&format!("CONFIG SET min-replicas-to-write {min_replicas}"));
        let queue = open_queue(set.url() + options).await;
        let expected = (is_durable, if is_durable { Severity::Ok } else { Severity::Warning });
        let actual = (queue.capabilities().durable, get_finding(&queue, "failover").await.severity);
        assert_eq!(actual, expected, "min-replicas-to-write {min_replicas}, options {options:?}");
    }
}

async fn check_replica_failure(cause_failure: fn(&mut Server)) {
    let mut set = SentinelSet::start_servers().await;
    let queue = open_queue(set.url()).await;
    queue.schedule(Timer::after("before", HOUR)).await.unwrap();
    assert_eq!(get_finding(&queue, "replicas").await.severity, Severity::Ok);
    cause_failure(&mut set.replica);
    let started_at = Instant::now();
    for number in 0..5 {
        queue.schedule(Timer::at(format!("order:{number}"), UNIX_EPOCH)).await.unwrap();
        assert_eq!(queue.backend().claim_timers(ClaimRequest { limit: 1, lease: HOUR }).await.unwrap().timers.len(), 1);
    }
    let elapsed = started_at.elapsed();
    println!("5 writes and 5 claims took {elapsed:?}");
    assert!(elapsed < Duration::from_secs(3), "{elapsed:?}");
    assert_eq!(get_finding(&queue, "replicas").await.severity, Severity::Warning);
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_and_claims_resume_after_replica_is_killed() {
    check_replica_failure(Server::kill).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_and_claims_resume_after_replica_freezes() {
    check_replica_failure(Server::pause).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a measurement, which needs an idle machine and a release build"]
async fn measure_cost_of_waiting_for_replicas() {
    let set = SentinelSet::start_servers().await;
    for options in ["wait_replicas=0", ""].repeat(3) {
        let queue = open_queue(format!("{}?queue={}&{options}", set.url(), generate_queue_name())).await;
        let mut rates = Vec::new();
        for (caller_count, call_count) in [(1, 5000), (64, 1000)] {
            let (mut callers, started_at) = (JoinSet::new(), Instant::now());
            for caller in 0..caller_count {
                let queue = queue.clone();
                callers.spawn(async move {
                    for number in 0..call_count {
                        let timer = Timer::at(format!("{caller_count}:{caller}:{number}"), UNIX_EPOCH);
                        queue.schedule(timer.payload(vec![0; 64])).await.unwrap();
                    }
                });
            }
            callers.join_all().await;
            let rate = f64::from(caller_count * call_count) / started_at.elapsed().as_secs_f64();
            rates.push(format!("{rate:.0} schedules/s from {caller_count} callers"));
        }
        let (worker, started_at) = (expiry_core::Worker::new(queue).concurrency(256), Instant::now());
        let done_count = worker.run_until_idle(|_| async { Ok(()) }).await.unwrap().done;
        let drain_rate = done_count as f64 / started_at.elapsed().as_secs_f64();
        println!("{options:>15}: {}, {drain_rate:.0} timers/s drained", rates.join(", "));
    }
}
