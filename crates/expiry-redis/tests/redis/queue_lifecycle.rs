//! Creating a queue, and a store that changes under an open handle.

use std::time::UNIX_EPOCH;

use expiry_core::{Cancelled, ClaimRequest, ErrorKind, ListQuery, Severity, Timer, Worker};

use crate::support::*;

async fn drain_queue(queue: Queue) -> u64 {
    Worker::new(queue).run_until_idle(|_| async { Ok(()) }).await.unwrap().done
}

fn create_due_timers(count: usize) -> Vec<Timer> {
    create_timers(count, |key| Timer::at(key, UNIX_EPOCH))
}

#[tokio::test]
async fn creating_queue_without_aof_or_replica_requires_allow_data_loss() {
    let server = configure_server().set("appendonly", "no").start().unwrap();
    let read_log = capture_log(&server);
    let error = assert_open_fails(server.url(), "set `appendonly yes`, or add allow_data_loss=true").await;
    assert_eq!((error.kind(), Admin::from_server(&server).run_query("DBSIZE")), (ErrorKind::Unsupported, 0));

    open_queue(format!("{}?allow_data_loss=true", server.url())).await;
    assert!(!read_log().contains("ERROR"));
    let existing_queue = open_queue(server.url()).await;
    assert!(read_log().contains("ERROR") && read_log().contains("allow_data_loss"), "{}", read_log());
    assert_eq!(existing_queue.queue("other").await.unwrap_err().kind(), ErrorKind::Unsupported);

    let _replica = start_replica(&server).await;
    existing_queue.queue("other").await.unwrap();
}

#[tokio::test]
async fn create_false_stores_nothing_and_finds_queue_by_its_timers() {
    let server = configure_server().start().unwrap();
    let (mut admin, url) = (Admin::from_server(&server), format!("{}?create=false&migrate=false", server.url()));
    assert!(assert_open_fails(&url, "does not exist").await.is_queue_not_found());
    assert_eq!(admin.run_query::<u8>("DBSIZE"), 0);

    schedule_all(&open_queue(server.url()).await, create_due_timers(3)).await;
    admin.run_command("DEL expiry:{default:0}:queue");
    let queue = open_queue(&url).await;
    assert_eq!(queue.stats().await.unwrap().pending, 3);
    assert_eq!(queue.list(ListQuery::default()).await.unwrap().timers.len(), 3);
    assert_eq!(get_finding(&queue, "writes").await.severity, Severity::Ok);
    assert!(queue.queue("other").await.unwrap_err().is_queue_not_found());
    assert_eq!(admin.run_query::<u8>("DBSIZE"), 2);

    admin.run_command("FLUSHALL");
    assert!(queue.schedule(Timer::after("new", HOUR)).await.unwrap_err().is_queue_not_found());
    assert_eq!(admin.run_query::<u8>("DBSIZE"), 0);
}

#[tokio::test]
async fn write_after_empty_restart_restores_shard_count() {
    let mut server = configure_server().set("appendonly", "no").start().unwrap();
    let mut admin = Admin::from_server(&server);
    redis::cmd("SET").arg(("expiry:{default:0}:queue", "format=1 shards=4")).exec(&mut admin.0).unwrap();
    let (producer, read_log) = (open_queue(server.url()).await, capture_log(&server));
    server.restart().unwrap();
    assert_eq!(producer.get("order:0").await.unwrap(), None);

    schedule_all(&producer, create_due_timers(400)).await;
    assert_eq!(drain_queue(open_queue(server.url()).await).await, 400);
    assert_eq!(read_log().matches("restored a missing key").count(), 1, "{}", read_log());
}

#[tokio::test]
async fn loss_of_one_shard_is_logged() {
    let server = configure_server().start().unwrap();
    let (producer, read_log) = (open_queue(format!("{}?shards=4", server.url())).await, capture_log(&server));
    schedule_all(&producer, create_due_timers(40)).await;
    assert!(!read_log().contains("restored a missing key"), "{}", read_log());
    // What an empty restart of the cluster node that holds shard 2 leaves.
    Admin::from_server(&server)
        .run_command("DEL expiry:{default:2}:queue expiry:{default:2}:index expiry:{default:2}:payloads");
    schedule_all(&producer, create_due_timers(40)).await;
    assert!(read_log().contains("expiry:{default:2}:queue"), "{}", read_log());
}

#[tokio::test]
async fn calls_fail_after_queue_is_recreated_with_other_shard_count() {
    let server = configure_server().start().unwrap();
    for (old_count, new_count) in [(4, 1), (1, 4)] {
        let url = format!("{}?queue=from-{old_count}", server.url());
        let mut old_handles = Vec::new();
        for _ in 0..6 {
            old_handles.push(open_queue(format!("{url}&shards={old_count}")).await);
        }
        schedule_all(&old_handles[0], create_due_timers(40)).await;
        Admin::from_server(&server).run_command("FLUSHALL");
        let new_handle = open_queue(format!("{url}&shards={new_count}")).await;
        schedule_all(&new_handle, create_due_timers(40)).await;

        let results = old_handles[0].schedule_many(create_due_timers(40)).await.unwrap_err().into_results();
        let mut errors: Vec<_> = results.into_iter().map(Result::unwrap_err).collect();
        errors.push(old_handles[1].cancel("order:1").await.unwrap_err());
        errors.push(old_handles[2].backend().claim_timers(ClaimRequest { limit: 9, lease: HOUR }).await.unwrap_err());
        errors.push(old_handles[3].stats().await.unwrap_err());
        errors.push(old_handles[4].list(ListQuery::default()).await.unwrap_err());
        errors.push(old_handles[5].get("order:1").await.unwrap_err());
        for error in errors {
            let expected = format!("recreated with shards={new_count}");
            assert!(error.is_permanent() && error.to_string().contains(&expected), "{error:?}");
        }
        assert_eq!(drain_queue(new_handle).await, 40);
    }
}

#[tokio::test]
async fn shard_count_is_recovered_after_queue_key_is_deleted() {
    let server = configure_server().start().unwrap();
    let mut admin = Admin::from_server(&server);
    // The first pattern leaves the other shards' copies. With the second, only the timers remain.
    for pattern in ["expiry:{default:0}:queue", "expiry:*:queue"] {
        schedule_all(&open_queue(format!("{}?shards=5", server.url())).await, create_due_timers(100)).await;
        let keys: Vec<String> = admin.run_query(&format!("KEYS {pattern}"));
        admin.run_command(&format!("DEL {}", keys.join(" ")));

        assert_open_fails(format!("{}?shards=2", server.url()), "shards=5").await;
        let queue = open_queue(server.url()).await;
        assert_eq!(admin.run_query::<String>("GET expiry:{default:0}:queue"), "format=1 shards=5");
        admin.run_command("CONFIG SET maxmemory 1");
        assert_eq!(queue.cancel("order:7").await.unwrap(), Cancelled::Prevented);
        assert_eq!(drain_queue(queue).await, 99);
        admin.run_command("CONFIG SET maxmemory 0");
    }
}
