//! What `connect`, `capabilities` and `diagnose` report for a server's settings.

use expiry_core::{ErrorKind, Severity, Timer};
use expiry_testkit::Kind;

use crate::support::*;

#[tokio::test]
async fn connect_rejects_policy_that_can_evict_timers() {
    let server = configure_server().set("maxmemory-policy", "volatile-lru").set("maxmemory", "1gb").start().unwrap();
    let (mut admin, queue) = (Admin::from_server(&server), open_queue(server.url()).await);
    assert_eq!(get_finding(&queue, "eviction").await.severity, Severity::Ok);

    for policy in ["allkeys-lru", "allkeys-lfu", "allkeys-random"] {
        admin.run_command(&format!("CONFIG SET maxmemory-policy {policy}"));
        let error = assert_open_fails(server.url(), &format!("`maxmemory-policy` is {policy}")).await;
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert_eq!(get_finding(&queue, "eviction").await.severity, Severity::Problem);
    }
}

#[tokio::test]
async fn eviction_policy_without_maxmemory_is_accepted_with_warning() {
    let server = configure_server().set("maxmemory-policy", "allkeys-lru").start().unwrap();
    assert_eq!(get_finding(&open_queue(server.url()).await, "eviction").await.severity, Severity::Warning);
}

#[tokio::test]
async fn keyspace_mode_reports_missing_events_without_changing_setting() {
    let server = configure_server().set("notify-keyspace-events", "Eg").start().unwrap();
    assert_open_fails(format!("{}?wake=keyspace", server.url()), "`notify-keyspace-events`").await;
    let mut admin = Admin::from_server(&server);
    assert_eq!(admin.run_query::<(String, String)>("CONFIG GET notify-keyspace-events").1, "gE");

    admin.run_command("CONFIG SET notify-keyspace-events KA");
    let queue = open_queue(format!("{}?wake=keyspace", server.url())).await;
    assert_eq!(get_finding(&queue, "keyspace events").await.severity, Severity::Ok);
    admin.run_command("CONFIG SET notify-keyspace-events x");
    assert_eq!(get_finding(&queue, "keyspace events").await.severity, Severity::Problem);
}

#[tokio::test]
async fn durable_capability_matches_persistence_settings() {
    let server = configure_server().start().unwrap();
    let mut admin = Admin::from_server(&server);
    for (setting, durable, severity) in [
        ("appendfsync always", true, Severity::Ok),
        ("appendfsync everysec", false, Severity::Warning),
        ("appendonly no", false, Severity::Problem),
    ] {
        admin.run_command(&format!("CONFIG SET {setting}"));
        let queue = open_queue(server.url()).await;
        assert_eq!(queue.capabilities().durable, durable, "{setting}");
        assert_eq!(get_finding(&queue, "persistence").await.severity, severity, "{setting}");
    }
    assert_open_fails(format!("{}?wait_aof=true", server.url()), "`wait_aof`").await;
}

#[tokio::test]
async fn queue_is_not_durable_when_config_is_blocked() {
    let server = configure_server().set("appendfsync", "always").set("rename-command", "CONFIG \"\"").start().unwrap();
    let queue = open_queue(format!("{}?wake=keyspace", server.url())).await;
    assert!(!queue.capabilities().durable);
    assert_eq!(get_finding(&queue, "keyspace events").await.severity, Severity::Warning);
    assert_eq!(get_finding(&queue, "eviction").await.severity, Severity::Ok);
}

#[tokio::test]
async fn diagnose_passes_every_check_on_correctly_configured_server() {
    let server = configure_server().set("appendfsync", "always").start().unwrap();
    let findings = open_queue(server.url()).await.diagnose().await.unwrap();
    let checks: Vec<_> = findings.iter().map(|finding| finding.check).collect();
    assert_eq!(checks, ["eviction", "persistence", "keyspace events", "clock", "signals", "records", "writes"]);
    assert!(
        findings.iter().all(|finding| finding.check == "clock" || finding.severity == Severity::Ok),
        "{findings:?}"
    );
}

#[tokio::test]
async fn wait_aof_makes_queue_durable() {
    let mut server = configure_server().start().unwrap();
    let url = format!("{}?wait_aof=true&timeout=30s", server.url());
    if matches!(get_server_kind(), Kind::Redis6) {
        assert_open_fails(url, "needs 7.2").await;
        return;
    }
    let queue = open_queue(url).await;
    assert!(queue.capabilities().durable);
    queue.schedule(Timer::after("order:1", HOUR)).await.unwrap();
    assert!(Admin::from_server(&server).response_contains("INFO commandstats", "cmdstat_waitaof:calls=1,"));
    server.restart().unwrap();
    assert!(queue.get("order:1").await.unwrap().is_some());
}

#[tokio::test]
async fn write_without_replica_acknowledgement_is_outcome_unknown() {
    let master = configure_server().start().unwrap();
    let mut replica = start_replica(&master).await;
    assert_open_fails(replica.url(), "is a replica").await;
    let queue = open_queue(format!("{}?wait_replicas=1", master.url())).await;
    queue.schedule(Timer::after("order:1", HOUR)).await.unwrap();
    assert_eq!(Admin::from_server(&replica).run_query::<u8>("ZCARD expiry:{default:0}:index"), 1);

    replica.pause();
    let error = queue.schedule(Timer::after("order:2", HOUR)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);
    assert!(error.to_string().contains("0 of 1 replicas"), "{error}");

    // A repeated write changes nothing, but `Kept` would imply that the earlier, unconfirmed write is durable.
    let other = open_queue(format!("{}?wait_replicas=1", master.url())).await;
    let repeat_write = || other.schedule(Timer::after("order:2", HOUR).keep_existing());
    assert_eq!(repeat_write().await.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    replica.resume();
    assert_eq!(repeat_write().await.unwrap(), expiry_core::Scheduled::Kept);
    assert_eq!(Admin::from_server(&replica).run_query::<u8>("ZCARD expiry:{default:0}:index"), 2);
}

#[tokio::test]
async fn connect_uses_stored_shard_count_and_rejects_another() {
    let url = format!("{}?queue={}", get_shared_url(), generate_queue_name());
    let keys =
        schedule_all(&open_queue(format!("{url}&shards=4")).await, create_timers(40, |key| Timer::after(key, HOUR)))
            .await;
    assert_open_fails(format!("{url}&shards=2"), "created with shards=4").await;

    let queue = open_queue(url).await;
    for key in &keys {
        assert_eq!(queue.cancel(key).await.unwrap(), expiry_core::Cancelled::Prevented);
    }
}
