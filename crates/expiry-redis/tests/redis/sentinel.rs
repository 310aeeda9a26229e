//! A master, a replica and three sentinels.

use std::time::Duration;

use expiry_core::Timer;
use expiry_testkit::Server;
use expiry_testkit::topology::redis_sentinel::{format_url, start_sentinels};

use crate::support::*;

pub struct SentinelSet {
    pub master: Server,
    pub replica: Server,
    pub sentinels: Vec<Server>,
}

impl SentinelSet {
    pub async fn start_servers() -> Self {
        let master = configure_server().start().unwrap();
        let replica = start_replica(&master).await;
        let sentinels = start_sentinels(&master, 1).unwrap();
        Self { master, replica, sentinels }
    }

    pub fn url(&self) -> String {
        format_url(&self.sentinels)
    }
}

async fn check_recovery_from_master_failure(inject_fault: fn(&mut Server)) {
    let mut set = SentinelSet::start_servers().await;
    let url = format!("{}?wait_replicas=1&timeout=4s", set.url());
    let (consumer, producer) = (open_queue(&url).await, open_queue(&url).await);
    let (deliveries, load) = (DeliveryRecorder::start_worker(&consumer), WriteLoad::start_producers(&producer));
    load.wait_for_progress().await;

    inject_fault(&mut set.master);
    let (mut sentinel, port) = (Admin::from_server(&set.sentinels[0]), set.replica.port());
    wait_until("the replica is promoted", || {
        sentinel.run_query::<(String, u16)>("SENTINEL GET-MASTER-ADDR-BY-NAME main").1 == port
    })
    .await;
    let _new_replica = start_replica(&set.replica).await;
    load.wait_for_progress().await;
    deliveries.wait_for_keys(&load.stop_producers().await.0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn workers_deliver_every_timer_after_master_is_killed() {
    check_recovery_from_master_failure(Server::kill).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn workers_deliver_every_timer_after_master_freezes() {
    check_recovery_from_master_failure(Server::pause).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn queue_works_without_sentinels_and_invalid_sentinel_url_is_rejected() {
    let mut set = SentinelSet::start_servers().await;
    assert_open_fails(set.sentinels[0].url(), "redis+sentinel://").await;
    assert_open_fails(set.url().replace("/main", "/other"), "master's name").await;

    set.sentinels[0].kill();
    let queue = open_queue(set.url()).await;
    set.sentinels.clear();
    Admin::from_server(&set.master).run_command("CLIENT KILL TYPE normal");
    let deliveries = DeliveryRecorder::start_worker(&queue);
    queue.schedule(Timer::after("order:1", Duration::from_millis(1500))).await.unwrap();
    deliveries.wait_for_keys(&["order:1"]).await;
}
