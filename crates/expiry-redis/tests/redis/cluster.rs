//! A cluster of three masters.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use expiry_core::{ClaimRequest, ErrorKind, Timer};
use expiry_testkit::Server;
use expiry_testkit::topology::redis_cluster::{
    SLOTS_PER_MASTER, create_cluster, enable_cluster, fetch_node_id, migrate_slot,
};

use crate::support::*;

pub struct Cluster {
    nodes: Vec<Server>,
}

impl Cluster {
    /// For tests that do not change the cluster. Its node timeout is long enough that no node is marked as failed under
    /// load.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<Cluster> = LazyLock::new(|| Cluster::start_nodes(3, 60_000));
        &SHARED
    }

    /// Nodes beyond the third get no slots.
    fn start_nodes(count: usize, node_timeout_millis: u64) -> Self {
        let builder = enable_cluster(configure_server(), Duration::from_millis(node_timeout_millis));
        let nodes: Vec<_> = (0..count).map(|_| builder.clone().start().unwrap()).collect();
        create_cluster(&nodes).unwrap();
        Self { nodes }
    }

    /// Names one node only, so that the client must discover the others.
    pub fn url(&self) -> String {
        format!("redis+cluster://{}", self.nodes[0].address())
    }

    /// The slot of a shard of the default queue, and the index of the node that initially serves it.
    fn locate_shard(&self, shard: usize) -> (usize, usize) {
        let slot: usize = Admin::from_server(&self.nodes[0]).run_query(&format!("CLUSTER KEYSLOT default:{shard}"));
        (slot, slot / SLOTS_PER_MASTER)
    }

    fn get_node_id(&self, node: usize) -> String {
        fetch_node_id(&self.nodes[node]).unwrap()
    }
}

#[tokio::test]
async fn shards_use_every_node_and_mismatched_scheme_is_rejected() {
    let cluster = Cluster::shared();
    let queue = open_queue(format!("{}?queue=spread", cluster.url())).await;
    schedule_all(&queue, create_timers(200, |key| Timer::after(key, HOUR))).await;
    assert_eq!(queue.stats().await.unwrap().pending, 200);
    let count_index_keys =
        |node| Admin::from_server(node).run_query::<Vec<String>>("KEYS expiry:{spread:*}:index").len();
    let counts: Vec<_> = cluster.nodes.iter().map(count_index_keys).collect();
    assert!(counts.iter().sum::<usize>() == 8 && !counts.contains(&0), "{counts:?}");

    assert_open_fails(cluster.nodes[0].url(), "redis+cluster://").await;
    assert_open_fails(get_shared_url().replace("redis://", "redis+cluster://"), "not part of a cluster").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn resharding_under_load_loses_no_timer_and_fails_no_call() {
    let cluster = Cluster::start_nodes(3, 60_000);
    let url = format!("{}?timeout=30s", cluster.url());
    let (consumer, producer) = (open_queue(&url).await, open_queue(&url).await);
    let (deliveries, load) = (DeliveryRecorder::start_worker(&consumer), WriteLoad::start_producers(&producer));
    for shard in 0..4 {
        load.wait_for_progress().await;
        let (slot, node) = cluster.locate_shard(shard);
        migrate_slot(slot, &cluster.nodes[node], &cluster.nodes[(node + 1) % 3]).unwrap();
    }
    load.wait_for_progress().await;
    let (acknowledged, errors) = load.stop_producers().await;
    assert!(errors.is_empty(), "{errors:?}");
    deliveries.wait_for_keys(&acknowledged).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn workers_resume_after_failover_of_only_seed_node() {
    let mut cluster = Cluster::start_nodes(4, 2000);
    let (mut master, mut replica) = (Admin::from_server(&cluster.nodes[0]), Admin::from_server(&cluster.nodes[3]));
    replica.run_command(&format!("CLUSTER REPLICATE {}", cluster.get_node_id(0)));
    for mut voter in cluster.nodes.iter().map(Admin::from_server) {
        wait_until("every node knows the replica", || voter.response_contains("CLUSTER NODES", "slave")).await;
    }
    let (consumer, producer) = (open_queue(cluster.url()).await, open_queue(cluster.url()).await);
    let deliveries = DeliveryRecorder::start_worker(&consumer);
    let replicated_keys =
        schedule_all(&producer, create_timers(200, |key| Timer::after(key, Duration::from_millis(3000)))).await;
    wait_until("the replica has them", || {
        master.run_command("PUBLISH replicated yes");
        let count_keys = |admin: &mut Admin| admin.run_query::<usize>("DBSIZE");
        replica.response_contains("INFO replication", "master_link_status:up")
            && count_keys(&mut replica) >= count_keys(&mut master)
    })
    .await;

    cluster.nodes[0].kill();
    let load = WriteLoad::start_producers(&producer);
    wait_until("the replica is promoted", || replica.response_contains("INFO replication", "role:master")).await;
    deliveries.wait_for_keys(&replicated_keys).await;
    load.wait_for_progress().await;
    deliveries.wait_for_keys(&load.stop_producers().await.0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn killed_node_fails_only_writes_to_its_shards() {
    let mut cluster = Cluster::start_nodes(3, 60_000);
    let queue = open_queue(cluster.url()).await;
    let (_, node) = cluster.locate_shard(1);
    cluster.nodes[node].kill();
    tokio::time::sleep(Duration::from_millis(200)).await;

    let timers = create_timers(100, |key| Timer::after(key, Duration::from_millis(10)));
    let results = queue.schedule_many(timers.clone()).await.unwrap_err().into_results();
    let mut accepted = Vec::new();
    for (timer, result) in timers.into_iter().zip(results) {
        match result {
            Ok(_) => accepted.push(timer.key),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Unavailable),
        }
    }
    assert!((1..100).contains(&accepted.len()), "{}", accepted.len());
    DeliveryRecorder::start_worker(&queue).wait_for_keys(&accepted).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn unresponsive_node_delays_no_write_to_healthy_shards() {
    let mut cluster = Cluster::start_nodes(3, 60_000);
    let queue = open_queue(format!("{}?timeout=10m", cluster.url())).await;
    let keys = schedule_all(&queue, create_timers(600, |key| Timer::after(key, HOUR))).await;
    let list_keys = |shard| {
        let mut admin = Admin::from_server(&cluster.nodes[cluster.locate_shard(shard).1]);
        admin.run_query::<Vec<String>>(&format!("ZRANGE expiry:{{default:{shard}}}:index 0 -1"))
    };
    let paused_node = cluster.locate_shard(1).1;
    let healthy_keys = list_keys((0..8).find(|shard| cluster.locate_shard(*shard).1 != paused_node).unwrap());
    cluster.nodes[paused_node].pause();

    let blocked_call = queue.schedule_many(keys.iter().map(|key| Timer::after(key, HOUR)).collect());
    let healthy_calls = async {
        for key in &healthy_keys {
            assert_eq!(queue.cancel(key).await.unwrap(), expiry_core::Cancelled::Prevented);
        }
    };
    tokio::select! {
        biased;
        _ = blocked_call => panic!("the paused node responded"),
        result = tokio::time::timeout(Duration::from_secs(20), healthy_calls) => result.expect("the writes were delayed"),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn partial_claim_is_released_when_unresponsive_node_returns() {
    let mut cluster = Cluster::start_nodes(3, 60_000);
    let queue = open_queue(format!("{}?timeout=3s", cluster.url())).await;
    schedule_all(&queue, create_timers(400, |key| Timer::at(key, std::time::UNIX_EPOCH))).await;
    let request = ClaimRequest { limit: 8, lease: HOUR };
    queue.backend().claim_timers(request).await.unwrap();
    let paused_node = cluster.locate_shard(1).1;
    cluster.nodes[paused_node].pause();
    // Only the first of these claims is sent to the paused node.
    let mut received_count = 8;
    for _ in 0..3 {
        received_count += queue.backend().claim_timers(request).await.unwrap().timers.len() as u64;
    }
    cluster.nodes[paused_node].resume();
    let mut admin = Admin::from_server(&cluster.nodes[paused_node]);
    wait_until("the delayed claim has run", || admin.run_query::<usize>("HLEN expiry:{default:1}:states") == 2).await;
    let deadline = Instant::now() + Duration::from_secs(20);
    while received_count < 400 {
        assert!(Instant::now() < deadline, "received {received_count} of 400 timers");
        let claims = queue.backend().claim_timers(ClaimRequest { limit: 400, lease: HOUR }).await;
        let timers = claims.map(|claims| claims.timers).unwrap_or_default();
        assert!(timers.iter().all(|claim| claim.attempt == 1));
        received_count += timers.len() as u64;
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn cluster_write_waits_for_lagging_replica_by_default() {
    let cluster = Cluster::start_nodes(4, 5000);
    let master_index = cluster.locate_shard(0).1;
    let (mut master, mut replica) =
        (Admin::from_server(&cluster.nodes[master_index]), Admin::from_server(&cluster.nodes[3]));
    replica.run_command(&format!("CLUSTER REPLICATE {}", cluster.get_node_id(master_index)));
    let url = format!("redis+cluster://{}?shards=1&timeout=4s", cluster.nodes[master_index].address());
    wait_until("the master lists its replica", || {
        master.run_command("SET {default:0}:replicated yes");
        let slots = format!("{:?}", master.run_query::<redis::Value>("CLUSTER SLOTS"));
        master.run_query::<u8>("WAIT 1 100") == 1 && slots.contains(&cluster.get_node_id(3))
    })
    .await;
    let (queue, opted_out) = (open_queue(&url).await, open_queue(format!("{url}&wait_replicas=0")).await);
    queue.schedule(Timer::after("confirmed", HOUR)).await.unwrap();

    replica.run_command("CLIENT PAUSE 60000 WRITE");
    let error = queue.schedule(Timer::after("unconfirmed", HOUR)).await.unwrap_err();
    assert!(error.kind() == ErrorKind::OutcomeUnknown && error.to_string().contains("1 of 1 replicas"), "{error:?}");
    opted_out.schedule(Timer::after("unconfirmed", HOUR)).await.unwrap();

    for mut admin in cluster.nodes[..3].iter().map(Admin::from_server) {
        admin.run_command(&format!("ACL SETUSER app on nopass {} +cluster|slots", read_documented_acl()));
    }
    let url = url.replace("://", "://app:@");
    assert!(assert_open_fails(&url, "+wait").await.is_access_denied());
    open_queue(format!("{url}&wait_replicas=0")).await;
}
