//! URLs that list several hosts.

use expiry_core::{ErrorKind, Timer};
use expiry_testkit::{Kind, Proxy, Server};

use super::{connect_pool, execute_sql, get_server_url};
use crate::support::{Deliveries, HOUR, assert_mentions, build_overdue_timer, connect, wait_until, with_option};

#[tokio::test]
async fn connect_timeout_ends_attempt_on_frozen_host() {
    let proxy = Proxy::start(&get_server_url()).unwrap();
    proxy.stall();
    let error = connect(&with_option(&proxy.url(), "connect_timeout=1&timeout=60s")).await.unwrap_err();
    assert_eq!((error.kind(), error.is_permanent()), (ErrorKind::Unavailable, false), "{error}");
    assert_mentions(&error, "connect timeout of 1s");
}

#[tokio::test]
async fn host_list_skips_unusable_hosts_and_follows_promotion() {
    let (mut primary, mut standby) = (Server::start(Kind::Postgres).unwrap(), Server::start(Kind::Postgres).unwrap());
    // The same schema and queue on both servers, as replication would leave them.
    connect(&standby.url()).await.unwrap();
    std::fs::write(standby.directory().join("data/standby.signal"), "").unwrap();
    standby.restart().unwrap();
    let [frozen, refused] = [(); 2].map(|()| Proxy::start(&primary.url()).unwrap());
    frozen.stall();
    refused.refuse();
    let build_url = |ports: &[u16], options: &str| {
        let hosts: Vec<_> = ports.iter().map(|port| format!("127.0.0.1:{port}")).collect();
        format!("postgres://postgres:local-test@{}/postgres?{options}", hosts.join(","))
    };

    for (ports, options, expected) in [
        (&[standby.port()][..], "target_session_attrs=primary", "is a standby"),
        (&[standby.port()], "target_session_attrs=read-write", "is read-only"),
        (&[refused.port(), standby.port()], "", "refused"),
        (&[refused.port(), standby.port()], "", "is read-only"),
    ] {
        let error = connect(&build_url(ports, options)).await.unwrap_err();
        assert_mentions(&error, expected);
        assert!(!error.is_permanent(), "{error}");
    }
    let error = connect(&build_url(&[refused.port(), primary.port()], "password=hunter2")).await.unwrap_err();
    assert!(error.is_permanent() && !format!("{error:?}").contains("hunter2"), "{error:?}");

    let ports = [frozen.port(), refused.port(), standby.port(), primary.port()];
    let scheduler = connect(&build_url(&ports, "connect_timeout=60")).await.unwrap();
    let mut deliveries = Deliveries::start_worker(scheduler.clone());
    scheduler.schedule(build_overdue_timer("before")).await.unwrap();
    assert_eq!(deliveries.next().await.key, "before");

    primary.kill();
    let promoted = connect_pool(&standby.url()).await;
    execute_sql(&promoted, "SELECT pg_promote()".to_owned()).await;
    wait_until("a write succeeds", async || scheduler.schedule(Timer::after("later", HOUR)).await.is_ok()).await;
    assert!(connect(&standby.url()).await.unwrap().get("later").await.unwrap().is_some());
    let find_listener = "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE query LIKE 'LISTEN%')";
    let is_listening = async || sqlx::query_scalar(find_listener).fetch_one(&promoted).await.unwrap();
    wait_until("the listener is on the new primary", is_listening).await;
}
