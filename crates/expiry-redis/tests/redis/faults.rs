//! A single server that crashes, and a network that fails.

use std::error::Error as _;
use std::time::Duration;

use expiry_core::{ErrorKind, ErrorReason, Scheduled, Timer};
use expiry_testkit::Proxy;

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn killing_redis_under_load_loses_no_acknowledged_timer() {
    let mut server = configure_server().set("appendfsync", "always").start().unwrap();
    let (consumer, producer) = (open_queue(server.url()).await, open_queue(server.url()).await);
    let (deliveries, load) = (DeliveryRecorder::start_worker(&consumer), WriteLoad::start_producers(&producer));
    for _ in 0..3 {
        load.wait_for_progress().await;
        server.restart().unwrap();
    }
    load.wait_for_progress().await;
    let (acknowledged, errors) = load.stop_producers().await;
    assert!(!errors.is_empty(), "no call failed during the restarts");
    deliveries.wait_for_keys(&acknowledged).await;
}

#[tokio::test]
async fn write_is_not_resent_after_lost_response() {
    let server = configure_server().start().unwrap();
    let (mut admin, proxy) = (Admin::from_server(&server), Proxy::start(&server.url()).unwrap());
    let queue = open_queue(proxy.url()).await;
    queue.schedule(Timer::after("first", HOUR)).await.unwrap();

    proxy.lose_replies();
    let error = queue.schedule(Timer::after("second", HOUR)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);
    proxy.clear_faults();
    assert_eq!(queue.schedule(Timer::after("third", HOUR)).await.unwrap(), Scheduled::Created);
    assert_eq!(admin.run_query::<u8>("ZCARD expiry:{default:0}:index"), 3);
    assert!(admin.response_contains("INFO commandstats", "cmdstat_zadd:calls=3,"));
}

#[tokio::test]
async fn schedule_succeeds_after_idle_disconnect_and_script_flush() {
    let server = configure_server().start().unwrap();
    let (mut admin, queue) = (Admin::from_server(&server), open_queue(server.url()).await);
    queue.schedule(Timer::after("first", HOUR)).await.unwrap();
    admin.run_command("CLIENT KILL TYPE normal");
    admin.run_command("SCRIPT FLUSH");
    tokio::time::sleep(Duration::from_millis(200)).await;
    assert_eq!(queue.schedule(Timer::after("second", HOUR)).await.unwrap(), Scheduled::Created);
}

#[tokio::test]
async fn schedule_on_stopped_server_returns_transient_unavailable() {
    let mut server = configure_server().start().unwrap();
    let queue = open_queue(server.url()).await;
    queue.schedule(Timer::after("first", HOUR)).await.unwrap();
    server.kill();
    tokio::time::sleep(Duration::from_millis(200)).await;
    let error = queue.schedule(Timer::after("second", HOUR)).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Unavailable && !error.is_permanent(), "{error:?}");
}

#[tokio::test]
async fn schedule_reaches_new_master_after_failover_behind_proxy() {
    let old_master = configure_server().start().unwrap();
    let (new_master, proxy) = (start_replica(&old_master).await, Proxy::start(&old_master.url()).unwrap());
    let queue = open_queue(format!("{}?wait_replicas=1", proxy.url())).await;
    queue.schedule(Timer::after("first", HOUR)).await.unwrap();

    Admin::from_server(&new_master).run_command("REPLICAOF NO ONE");
    let mut admin = Admin::from_server(&old_master);
    admin.run_command(&format!("REPLICAOF 127.0.0.1 {}", new_master.port()));
    wait_until("the old master follows the new", || {
        admin.response_contains("INFO replication", "master_link_status:up")
    })
    .await;
    proxy.redirect(&new_master.address());
    assert_eq!(queue.schedule(Timer::after("first", HOUR)).await.unwrap(), Scheduled::Replaced);
}

#[tokio::test]
async fn write_that_times_out_waiting_for_connection_is_unavailable() {
    let mut server = configure_server().start().unwrap();
    let queue = open_queue(format!("{}?timeout=4s", server.url())).await;
    // The first write opens its own connection. A paused server accepts it, but never completes the handshake.
    server.pause();
    // Writes to one key are sent one at a time, so the last waits in the batcher for over half of its timeout.
    let writes = [0, 1000, 1500].map(async |delay_millis| {
        tokio::time::sleep(Duration::from_millis(delay_millis)).await;
        queue.schedule(Timer::after("order:1", HOUR)).await.unwrap_err()
    });
    for error in futures_util::future::join_all(writes).await {
        assert_eq!((error.kind(), error.reason()), (ErrorKind::Unavailable, Some(ErrorReason::TimedOut)), "{error:?}");
    }
    server.resume();
    assert_eq!(queue.schedule(Timer::after("order:1", HOUR)).await.unwrap(), Scheduled::Created);
}

#[tokio::test]
async fn server_and_connection_errors_have_redis_error_as_source() {
    let mut server = configure_server().start().unwrap();
    let queue = open_queue(server.url()).await;
    let fetch_source = async || {
        let error = queue.schedule(Timer::after("order:1", HOUR)).await.unwrap_err();
        error.source().and_then(|source| source.downcast_ref::<redis::RedisError>()).expect("a `RedisError`").clone()
    };
    Admin::from_server(&server).run_command("ACL SETUSER default -evalsha");
    assert_eq!(fetch_source().await.code(), Some("NOPERM"));
    server.kill();
    assert!(fetch_source().await.is_io_error());
}

#[tokio::test]
async fn error_chain_omits_arguments_of_unknown_command() {
    let server = configure_server().set("rename-command", "HELLO \"\"").start().unwrap();
    let error = assert_open_fails(format!("redis://:hunter2@{}", server.address()), "RESP3").await;
    let chain = expiry_core::backend::format_error_chain(&error);
    assert!(!chain.contains("hunter2"), "{chain}");
}
