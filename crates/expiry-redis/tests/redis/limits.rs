//! Servers at `maxmemory`, and bursts of timers.

use std::time::{Duration, UNIX_EPOCH};

use expiry_core::{Cancelled, ClaimRequest, ErrorKind, History, Outcome, Settled, Settlement, Timer, Worker};

use crate::support::*;

#[tokio::test]
async fn server_at_maxmemory_rejects_new_timers_but_can_be_drained() {
    let server = configure_server().start().unwrap();
    let (mut admin, queue) = (Admin::from_server(&server), open_queue(server.url()).await);
    schedule_all(&queue, create_timers(100, |key| Timer::at(key, UNIX_EPOCH))).await;
    queue.schedule(Timer::after("later", HOUR)).await.unwrap();
    admin.run_command("CONFIG SET maxmemory 1");

    let imported = Timer::after("new", HOUR).history(History { attempts: 1, ..History::default() });
    for timer in [Timer::after("new", HOUR), imported] {
        let error = queue.schedule(timer).await.unwrap_err();
        assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains("`maxmemory`"), "{error:?}");
    }
    let (_, cancelled) = tokio::join!(queue.schedule(Timer::after("new", HOUR)), queue.cancel("later"));
    assert_eq!(cancelled.unwrap(), Cancelled::Prevented);

    let queue = open_queue(server.url()).await;
    let claim = queue.backend().claim_timers(ClaimRequest { limit: 1, lease: HOUR }).await.unwrap().timers.remove(0);
    for outcome in [Outcome::Extend(HOUR), Outcome::Release { after: Duration::ZERO }] {
        let settlement = Settlement { key: claim.key.clone(), token: claim.token, outcome };
        assert_eq!(queue.backend().settle_claims(vec![settlement]).await.unwrap().remove(0).unwrap(), Settled::Applied);
    }
    assert_eq!(Worker::new(queue).run_until_idle(|_| async { Ok(()) }).await.unwrap().done, 100);
    assert_eq!(admin.run_query::<Vec<String>>("KEYS *"), ["expiry:{default:0}:queue"]);
}

#[tokio::test]
async fn claim_of_large_payloads_returns_fewer_timers_than_limit() {
    let server = configure_server().set("appendfsync", "no").start().unwrap();
    let (queue, payload) = (open_queue(server.url()).await, expiry_core::Bytes::from(vec![7; 64 << 10]));
    schedule_all(&queue, create_timers(200, |key| Timer::at(key, UNIX_EPOCH).payload(payload.clone()))).await;
    let claimed = queue.backend().claim_timers(ClaimRequest { limit: 200, lease: HOUR }).await.unwrap().timers.len();
    assert!((1..200).contains(&claimed), "{claimed}");
    assert_eq!(queue.stats().await.unwrap().running, claimed as u64);
}

/// Schedules and drains `count` timers with one deadline, and returns each script's microseconds and arguments.
async fn record_burst_scripts(count: usize) -> Vec<(u64, Vec<Vec<u8>>)> {
    let server =
        configure_server().set("slowlog-log-slower-than", "100").set("slowlog-max-len", "100000").start().unwrap();
    let queue = open_queue(server.url()).await;
    schedule_all(&queue, create_timers(count, |key| Timer::at(key, UNIX_EPOCH).payload(vec![0; 64]))).await;
    let unlimited_claims = queue
        .backend()
        .claim_timers(ClaimRequest { limit: usize::MAX, lease: Duration::from_millis(1) })
        .await
        .unwrap();
    assert!(unlimited_claims.timers.len() <= 2048, "{}", unlimited_claims.timers.len());
    let summary = Worker::new(queue).concurrency(10_000).run_until_idle(|_| async { Ok(()) }).await.unwrap();
    assert_eq!(summary.done as usize, count);

    let log: Vec<Vec<redis::Value>> = Admin::from_server(&server).run_query("SLOWLOG GET 100000");
    let to_array = redis::Value::Array;
    log.into_iter().map(|entry| redis::from_redis_value(to_array(entry[2..4].to_vec())).unwrap()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn burst_is_split_into_scripts_with_bounded_argument_count() {
    let scripts = record_burst_scripts(10_000).await;
    // The slow log truncates a long command, and ends it with "... (N more arguments)".
    let parse_omitted_count = |(_, args): &(_, Vec<Vec<u8>>)| {
        str::from_utf8(args.last()?).ok()?.strip_prefix("... (")?.split(' ').next()?.parse::<usize>().ok()
    };
    let max_omitted_count = scripts.iter().filter_map(parse_omitted_count).max().unwrap();
    assert!(max_omitted_count <= 1300, "{max_omitted_count}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "times the server, so it needs an idle machine"]
async fn no_script_runs_for_ten_milliseconds_with_100_000_equal_deadlines() {
    let max_micros = record_burst_scripts(100_000).await.into_iter().map(|(micros, _)| micros).max().unwrap();
    println!("the longest script ran for {max_micros} µs");
    assert!(max_micros < 10_000);
}

#[tokio::test]
async fn cancel_deletes_all_stored_data_of_timers() {
    let server = configure_server().start().unwrap();
    let queue = open_queue(server.url()).await;
    let keys = schedule_all(&queue, create_timers(5000, |key| Timer::after(key, HOUR))).await;
    queue.cancel_many(keys).await.unwrap();
    assert_eq!(Admin::from_server(&server).run_query::<Vec<String>>("KEYS *"), ["expiry:{default:0}:queue"]);
}

#[tokio::test]
async fn large_queue_claims_in_deadline_order_across_stripes() {
    let server = configure_server().set("appendfsync", "no").start().unwrap();
    let (mut admin, queue) = (Admin::from_server(&server), open_queue(server.url()).await);
    let future_count = schedule_all(&queue, create_timers(132_000, |key| Timer::after(key, HOUR))).await.len() as u64;

    // Each timer's key is its deadline. The rounds' deadlines interleave below 10,000, and form one contiguous range
    // per round above it.
    let (mut deadlines, mut stripes) = (Vec::new(), std::collections::HashSet::new());
    for round in 0.. {
        let times = (0..40).flat_map(|step| [1000 + step * 100 + round, 10_000 + round * 100 + step]);
        let create_timer = |time: u64| Timer::at(time.to_string(), UNIX_EPOCH + Duration::from_millis(time));
        schedule_all(&queue, times.clone().map(create_timer).collect()).await;
        deadlines.extend(times);
        stripes.insert(
            admin.run_query::<f64>(&format!("ZSCORE expiry:{{default:0}}:index {}", 1000 + round)) as u64 >> 48,
        );
        if stripes.len() == 4 {
            break;
        }
        assert!(round < 50, "only {stripes:?} are in use");
        tokio::time::sleep(Duration::from_millis(260)).await;
    }
    assert_eq!(queue.get("1101").await.unwrap().unwrap().deadline, UNIX_EPOCH + Duration::from_millis(1101));
    assert_eq!(queue.cancel("1102").await.unwrap(), Cancelled::Prevented);
    queue.reschedule("1103", (UNIX_EPOCH + Duration::from_millis(9000)).into()).await.unwrap();
    deadlines.retain(|time| ![1102, 1103].contains(time));
    deadlines.push(9000);
    deadlines.sort();
    let stats = queue.stats().await.unwrap();
    assert_eq!((stats.pending, stats.due), (future_count + deadlines.len() as u64, deadlines.len() as u64));
    assert!(stats.oldest_due.unwrap() <= UNIX_EPOCH.elapsed().unwrap() && stats.oldest_due.unwrap() > HOUR);

    let mut claimed = Vec::new();
    for limit in [1, 2, 7, 64, 100, 10_000, 10_000] {
        let timers = queue.backend().claim_timers(ClaimRequest { limit, lease: HOUR }).await.unwrap().timers;
        assert!(limit > 100 || timers.len() == limit);
        claimed.extend(timers.iter().map(|claim| claim.deadline.0));
    }
    assert_eq!(claimed, deadlines);
}
