//! Each wake mode delivers timers with a poll interval of one hour, and polling delivers them without any signal.
//!
//! A lease expiry also wakes a worker, so leases here last an hour too.

use std::time::Duration;

use expiry_core::Timer;

use crate::cluster::Cluster;
use crate::support::*;

/// Checks that another connection's timers are delivered, which requires a signal. There are several timers, so that
/// the worker's first claim cannot deliver them all.
async fn check_remote_wakeup(url: String) {
    let url = format!("{url}&poll=1h&queue={}", generate_queue_name());
    let (consumer, producer) = (open_queue(&url).await, open_queue(&url).await);
    let deliveries = DeliveryRecorder::with_lease(&consumer, HOUR);
    for (number, delay) in [300, 0, 100, 0, 100, 50, 0, 50].into_iter().enumerate() {
        let key = format!("order:{number}");
        producer.schedule(Timer::after(&key, Duration::from_millis(delay))).await.unwrap();
        deliveries.wait_for_keys(&[&key]).await;
    }
}

#[tokio::test]
async fn published_message_wakes_worker() {
    check_remote_wakeup(format!("{}?wake=sorted-set", get_shared_url())).await;
}

#[tokio::test]
async fn shadow_key_wakes_worker_with_keyspace_or_keyevent_notifications() {
    for classes in ["Kx", "Ex"] {
        let server = configure_server().set("notify-keyspace-events", classes).start().unwrap();
        check_remote_wakeup(format!("{}/3?wake=keyspace", server.url())).await;
    }
}

#[tokio::test]
async fn shadow_key_wakes_worker_when_config_is_blocked() {
    let server = configure_server().set("rename-command", "CONFIG \"\"").start().unwrap();
    check_remote_wakeup(format!("{}?wake=keyspace", server.url())).await;
}

#[tokio::test]
async fn signals_from_every_cluster_node_wake_worker() {
    for wake in ["sorted-set", "keyspace"] {
        check_remote_wakeup(format!("{}?wake={wake}", Cluster::shared().url())).await;
    }
}

#[tokio::test]
async fn delay_queue_mode_wakes_worker_without_pub_sub() {
    let server = configure_server().start().unwrap();
    let (mut admin, url) = (Admin::from_server(&server), format!("{}?wake=delay-queue&poll=1h", server.url()));
    let earlier_process = open_queue(&url).await;
    earlier_process.schedule(Timer::after("stored-first", Duration::from_millis(300))).await.unwrap();
    earlier_process.schedule(Timer::after("stored-second", Duration::from_millis(600))).await.unwrap();

    let queue = open_queue(&url).await;
    let deliveries = DeliveryRecorder::with_lease(&queue, HOUR);
    deliveries.wait_for_keys(&["stored-first"]).await;
    deliveries.wait_for_keys(&["stored-second"]).await;
    let other_handle = queue.queue("default").await.unwrap();
    for (key, handle) in [("own", &queue), ("other", &other_handle), ("other-again", &other_handle)] {
        handle.schedule(Timer::after(key, Duration::from_millis(100))).await.unwrap();
        deliveries.wait_for_keys(&[key]).await;
    }
    assert!(
        !admin.response_contains("INFO commandstats", "publish")
            && !admin.response_contains("INFO commandstats", "subscribe")
    );
}

#[tokio::test]
async fn polling_delivers_every_timer_when_no_signal_is_sent() {
    for wake in ["sorted-set", "keyspace", "delay-queue"] {
        let server = configure_server().start().unwrap();
        let (mut admin, url) = (Admin::from_server(&server), format!("{}?wake={wake}", server.url()));
        let (consumer, producer) = (open_queue(&url).await, open_queue(&url).await);
        redis::cmd("CONFIG").arg(&["SET", "notify-keyspace-events", ""]).exec(&mut admin.0).unwrap();
        admin.run_command("ACL SETUSER default -publish");

        let deliveries = DeliveryRecorder::with_lease(&consumer, HOUR);
        tokio::time::sleep(Duration::from_millis(300)).await;
        let keys =
            schedule_all(&producer, create_timers(100, |key| Timer::after(key, Duration::from_millis(50)))).await;
        deliveries.wait_for_keys(&keys).await;
    }
}

#[tokio::test]
async fn worker_resubscribes_and_loses_no_timer_after_repeated_disconnects() {
    for wake in ["sorted-set", "keyspace"] {
        let server = configure_server().start().unwrap();
        let (mut admin, url) = (Admin::from_server(&server), format!("{}?wake={wake}&poll=1h", server.url()));
        let (consumer, producer) = (open_queue(&url).await, open_queue(&url).await);
        let (deliveries, load) = (DeliveryRecorder::with_lease(&consumer, HOUR), WriteLoad::start_producers(&producer));
        for _ in 0..5 {
            wait_until("a subscriber is disconnected", || admin.run_query::<u8>("CLIENT KILL TYPE pubsub") > 0).await;
        }
        load.wait_for_progress().await;
        deliveries.wait_for_keys(&load.stop_producers().await.0).await;

        for key in ["afterwards", "and-again"] {
            producer.schedule(Timer::after(key, Duration::from_millis(100))).await.unwrap();
            deliveries.wait_for_keys(&[key]).await;
        }
    }
}

#[tokio::test]
async fn schedule_signals_only_earliest_timer_within_horizon() {
    let server = configure_server().start().unwrap();
    let (mut admin, queue) = (Admin::from_server(&server), open_queue(server.url()).await);
    queue.schedule(Timer::after("far", HOUR)).await.unwrap();
    assert!(!admin.response_contains("INFO commandstats", "cmdstat_publish"));

    queue.schedule(Timer::after("head", Duration::from_millis(10_000))).await.unwrap();
    queue.schedule(Timer::after("behind", Duration::from_millis(20_000))).await.unwrap();
    assert!(admin.response_contains("INFO commandstats", "cmdstat_publish:calls=1,"));
}
