//! URLs, logins, TLS and the builder.

use std::time::{Duration, Instant};

use expiry_core::backend::{StoreUrl, format_error_chain};
use expiry_core::{Capability, ClaimRequest, ErrorKind, ExpiryScheduler, Severity, Timer};
use expiry_redis::{Builder, Wake, check_url};
use expiry_testkit::{Kind, Ports, Server};

use crate::support::*;

pub async fn assert_delivers_timer(queue: &Queue) {
    let deliveries = DeliveryRecorder::start_worker(queue);
    queue.schedule(Timer::after("order:1", Duration::from_millis(20))).await.unwrap();
    deliveries.wait_for_keys(&["order:1"]).await;
}

#[tokio::test]
async fn invalid_url_returns_one_line_error_without_password() {
    let ports = Ports::reserve().unwrap();
    for (url, cause) in [
        ("redis://:hunter2@", "expected a host"),
        ("redis://:hunter2", "expected a host"),
        ("redis+unix://:hunter2@HOST", "absolute path"),
        ("redis+unix:///redis.sock?pass=hun&ter2", "%26"),
        ("redis://:hunter2@HOST/#insecure", "`tls_ca`"),
        ("redis://:hunter2@HOST?protocol=4", "resp2 or resp3"),
        ("redis://:hunter2@127.0.0.1:port", "expected a host"),
        ("redis://:hunter2@HOST/first", "database number"),
        ("redis://:hunter2@HOST,HOST", "several hosts"),
        ("redis://:hun?ter2@HOST", "%3F"),
        ("redis://:hunter2@HOST?qeue=a", "\"qeue\""),
        ("redis://:hunter2@HOST?wake=magic", "sorted-set, keyspace or delay-queue"),
        ("redis://:hunter2@HOST?shards=0", "1 to 256"),
        ("redis://:hunter2@HOST?tls_ca=ca.pem", "\"tls_ca\""),
        ("redis+ring://:hunter2@HOST", "unknown scheme"),
        ("redis+sentinel://:hunter2@HOST", "name the master"),
    ] {
        let url = url.replace("HOST", &format!("127.0.0.1:{}", ports.main));
        let error = assert_open_fails(&url, cause).await;
        let check_error = StoreUrl::parse(&url).and_then(check_url).unwrap_err();
        assert_eq!(format!("{check_error:?}"), format!("{error:?}"));
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{url}");
        assert!(!format!("{error:?}").contains("ter2"), "{error:?}");
    }
}

#[tokio::test]
async fn connect_to_missing_or_unresponsive_server_fails_within_ten_seconds() {
    let (unused_ports, mut paused_server) = (Ports::reserve().unwrap(), configure_server().start().unwrap());
    paused_server.pause();
    let mut checks = Vec::new();
    for port in [unused_ports.main, paused_server.port()] {
        for (scheme, path) in [("redis", ""), ("redis+cluster", ""), ("redis+sentinel", "/main")] {
            checks.push(async move {
                let (address, started_at) = (format!("127.0.0.1:{port}"), Instant::now());
                let error = assert_open_fails(format!("{scheme}://app:hunter2@{address}{path}"), &address).await;
                assert_eq!(error.kind(), ErrorKind::Unavailable);
                assert!(!format!("{error:?}").contains("hunter2"), "{error:?}");
                assert!(started_at.elapsed() < Duration::from_secs(10));
            });
        }
    }
    futures_util::future::join_all(checks).await;
}

#[tokio::test]
async fn documented_acl_works_and_invalid_password_is_permanent_error() {
    check_documented_acl(configure_server().start().unwrap()).await;
}

#[tokio::test]
async fn documented_acl_works_on_redis_6_2() {
    check_documented_acl(Server::start(Kind::Redis6).unwrap()).await;
}

async fn check_documented_acl(server: Server) {
    let mut admin = Admin::from_server(&server);
    admin.run_command(&format!("ACL SETUSER app on >hunter2@/: {}", read_documented_acl()));
    admin.run_command("ACL SETUSER default resetpass >other");

    let queue = open_queue(format!("redis://app:hunter2%40%2F%3A@{}", server.address())).await;
    assert_delivers_timer(&queue).await;
    queue.list(Default::default()).await.unwrap();
    assert_eq!(get_finding(&queue, "signals").await.severity, Severity::Ok);
    assert_eq!(get_finding(&queue, "writes").await.severity, Severity::Ok);
    assert!(!format!("{queue:?}").contains("hunter2"));

    admin.run_command("ACL SETUSER app resetchannels");
    assert_eq!(get_finding(&queue, "signals").await.severity, Severity::Warning);

    for (rule, options) in [("-zrangebyscore", "/1"), ("-evalsha", "")] {
        admin.run_command(&format!("ACL SETUSER app {rule}"));
        let error = queue.backend().claim_timers(ClaimRequest { limit: 1, lease: HOUR }).await.unwrap_err();
        assert!(error.is_access_denied(), "{rule}: {error:?}");
        let url = format!("redis://app:hunter2%40%2F%3A@{}{options}", server.address());
        assert!(assert_open_fails(url, "lacks a permission").await.is_access_denied(), "{rule}");
    }

    for login in ["app:hunter2@", ":hunter2@", ""] {
        let error = assert_open_fails(format!("redis://{login}{}", server.address()), "login was refused").await;
        assert!(error.is_access_denied() && !format!("{error:?}").contains("hunter2"), "{error:?}");
        assert!(!format_error_chain(&error).contains("hunter2"));
    }
}

#[cfg(feature = "tls")]
#[tokio::test]
async fn tls_verifies_server_and_client_certificates() {
    use expiry_testkit::Certificates;

    let (trusted_certificates, other_certificates) =
        (Certificates::generate().unwrap(), Certificates::generate().unwrap());
    let server =
        trusted_certificates.configure_server_tls(configure_server()).set("tls-auth-clients", "yes").start().unwrap();
    let (url, dir) = (server.url(), server.directory().display().to_string());
    let identity = format!("tls_cert={dir}/cert.pem&tls_key={dir}/key.pem");

    let queue = open_queue(format!("{url}?tls_ca={dir}/ca.pem&{identity}")).await;
    assert_delivers_timer(&queue).await;
    assert_eq!(get_finding(&queue, "signals").await.severity, Severity::Ok);

    assert_open_fails(format!("{url}?tls_ca={}&{identity}", other_certificates.ca_path().display()), "certificate")
        .await;
    assert_open_fails(format!("{url}?tls_ca={dir}/ca.pem"), "cannot connect").await;
    assert_open_fails(format!("{url}?tls_ca={dir}/missing.pem"), "`tls_ca`").await;
    assert_open_fails(format!("redis://{}", server.address()), "cannot connect").await;
}

#[tokio::test]
async fn builder_with_application_client_opens_same_queue_as_url() {
    let (client, name) = (redis::Client::open(get_shared_url()).unwrap(), generate_queue_name());
    let built_queue = Builder::new(client).queue(&name).wake(Wake::DelayQueue).shards(2).connect().await.unwrap();
    built_queue.schedule(Timer::after("order:1", HOUR).payload("eu")).await.unwrap();

    let url_queue = open_queue(format!("{}?queue={name}&shards=2", get_shared_url())).await;
    assert_eq!(url_queue.get("order:1").await.unwrap().unwrap().payload, "eu");
}

#[tokio::test]
async fn connections_close_when_last_queue_closes() {
    let server = configure_server().start().unwrap();
    let (mut admin, first) = (Admin::from_server(&server), open_queue(server.url()).await);
    let second = first.queue("second").await.unwrap();
    first.close().await.unwrap();
    assert_delivers_timer(&second).await;

    second.close().await.unwrap();
    wait_until("only this test is connected", || admin.response_contains("INFO clients", "connected_clients:1\r"))
        .await;
}

#[tokio::test]
async fn urls_of_redis_cli_and_redis_crate_open_same_queue() {
    let server =
        configure_server().set("unixsocket", "{dir}/redis.sock").set("requirepass", "hunter2").start().unwrap();
    let (address, socket) = (server.address(), server.directory().join("redis.sock").display().to_string());
    open_queue(format!("redis://:hunter2@{address}/2")).await.schedule(Timer::after("stored", HOUR)).await.unwrap();
    for url in [
        format!("redis+unix://{socket}?db=2&pass=hunter2"),
        format!("unix://{socket}?db=2&user=default&pass=hunter2&protocol=resp3"),
        format!("valkey+unix://:hunter2@{socket}?db=2"),
        format!("valkey://default:hunter2@{address}/2?protocol=2"),
        format!("redis://hunter2@{address}/2"),
    ] {
        let queue = open_queue(&url).await;
        assert!(queue.get("stored").await.unwrap().is_some(), "{url}");
        assert_delivers_timer(&queue).await;
    }
    let error = assert_open_fails(format!("redis://:hunter2@{address}/99"), "no database").await;
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}

#[tokio::test]
async fn busy_or_loading_server_is_transient_error_at_connect_and_in_calls() {
    // Redis 6.2 lacks the second setting.
    let server =
        Server::builder(Kind::Redis).set("lua-time-limit", "1").set("loading-process-events-interval-bytes", "1024");
    let mut server = server.set("key-load-delay", "100000").set("rdbcompression", "no").start().unwrap();
    let (mut admin, mut script_client) = (Admin::from_server(&server), Admin::from_server(&server));
    let queue = open_queue(server.url()).await;
    let assert_transient = async |url: &str, code| {
        for error in
            [assert_open_fails(url, code).await, queue.schedule(Timer::after("order:1", HOUR)).await.unwrap_err()]
        {
            assert!(error.kind() == ErrorKind::Unavailable && !error.is_permanent(), "{code}: {error:?}");
        }
    };

    let endless_script = redis::cmd("EVAL").arg(("while true do end", 0)).get_packed_command();
    script_client.0.send_packed_command(&endless_script).unwrap();
    wait_until("the server is busy", || redis::cmd("PING").exec(&mut admin.0).is_err()).await;
    assert_transient(&server.url(), "BUSY").await;
    admin.run_command("SCRIPT KILL");
    script_client.0.recv_response().unwrap();

    // A full resynchronization loads these keys at `key-load-delay` microseconds each.
    let master =
        Server::builder(Kind::Redis).set("repl-diskless-sync-delay", "0").set("rdbcompression", "no").start().unwrap();
    let fill = "for i = 1, 600 do redis.call('SET', i, string.rep('x', 2000)) end";
    redis::cmd("EVAL").arg((fill, 0)).exec(&mut Admin::from_server(&master).0).unwrap();
    admin.run_command(&format!("REPLICAOF 127.0.0.1 {}", master.port()));
    wait_until("the server is loading", || admin.response_contains("INFO persistence", "\nloading:1")).await;
    assert_transient(&server.url(), "is a replica").await;
    server.kill();
}

#[test]
fn check_url_returns_capabilities_without_server() {
    let ports = Ports::reserve().unwrap();
    for (scheme, suffix, resolution_millis) in [
        ("redis", "?require=durable", 1),
        ("redis+cluster", "?wake=delay-queue", 250),
        ("redis+sentinel", "/main?wake=keyspace&poll=2s", 2000),
    ] {
        let url = StoreUrl::parse(&format!("{scheme}://127.0.0.1:{}{suffix}", ports.main)).unwrap();
        let capabilities = check_url(url).unwrap();
        assert!(!capabilities.durable && capabilities.shared && capabilities.keyed && capabilities.verdicts);
        assert_eq!(capabilities.resolution, Duration::from_millis(resolution_millis));
    }
}

#[tokio::test]
async fn require_option_applies_from_url_and_builder() {
    let server = configure_server().set("appendfsync", "everysec").start().unwrap();
    let url = format!("{}?require=durable,keyed", server.url());
    let create_builder = || Builder::new(redis::Client::open(server.url()).unwrap()).require([Capability::Durable]);
    for error in [try_open_queue(&url).await.unwrap_err(), create_builder().connect().await.unwrap_err()] {
        assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("requires durable,"), "{error:?}");
    }
    Admin::from_server(&server).run_command("CONFIG SET appendfsync always");
    assert!(open_queue(&url).await.capabilities().durable);
    assert!(create_builder().connect().await.unwrap().capabilities().durable);
}
