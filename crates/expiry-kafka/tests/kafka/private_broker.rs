//! A private broker with logins, ACLs and a topic policy, behind a proxy. Its tests run one at a time.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::Result;
use bytes::BufMut;
use expiry_core::{ClaimRequest, ErrorKind, Outcome, Settled, Settlement, Severity, Timer, Token};
use expiry_testkit::{Kind, Proxy, Server};
use futures_util::future::join_all;
use parking_lot::Mutex;

use crate::support::*;

// Codes of the Kafka protocol.
const CREATE_ACLS: i16 = 30;
const DELETE_ACLS: i16 = 31;
const TOPIC: i8 = 2;
const GROUP: i8 = 3;
const ALL: i8 = 2;
const READ: i8 = 3;
const WRITE: i8 = 4;
const DESCRIBE_CONFIGS: i8 = 10;
const DENY: i8 = 2;
const ALLOW: i8 = 3;

/// A resource type, a resource name and an operation.
type Acl = (i8, &'static str, i8);

/// The `rdkafka` crate has no calls for ACLs. Version 1 of both requests has the same layout.
fn send_acl_request(server: &Server, api_key: i16, (resource_type, name, operation): Acl, permission: i8) {
    let put_string = |request: &mut Vec<u8>, text: &str| {
        request.put_i16(text.len() as i16);
        request.put_slice(text.as_bytes());
    };
    let (mut request, version, correlation_id, entry_count, literal_pattern) = (Vec::new(), 1, 0, 1, 3);
    request.put_i16(api_key);
    request.put_i16(version);
    request.put_i32(correlation_id);
    put_string(&mut request, "test");
    request.put_i32(entry_count);
    request.put_i8(resource_type);
    put_string(&mut request, name);
    request.put_i8(literal_pattern);
    put_string(&mut request, "User:app");
    put_string(&mut request, "*");
    request.put_i8(operation);
    request.put_i8(permission);

    // The internal listener has no login, and its anonymous user is a super user.
    let mut stream = TcpStream::connect(("127.0.0.1", server.port() + 1)).unwrap();
    stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    stream.write_all(&[&(request.len() as u32).to_be_bytes()[..], &request].concat()).unwrap();
    // The length, correlation id, throttle time and entry count precede the error code.
    let mut response = [0; 18];
    stream.read_exact(&mut response).unwrap();
    assert_eq!(response[16..], [0, 0], "the error code of request {api_key}");
}

const BLOCKING_THREAD_COUNT: usize = 8;

struct Broker {
    server: Server,
    /// The broker advertises its address to clients.
    proxy: Proxy,
}

/// Never dropped: the server ends with the test process.
static BROKER: LazyLock<Mutex<Broker>> = LazyLock::new(|| Mutex::new(start_broker().unwrap()));

fn start_broker() -> Result<Broker> {
    let login = r#"org.apache.kafka.common.security.plain.PlainLoginModule required user_app="secret";"#;
    let server = Server::builder(Kind::Kafka)
        .java_option("-XX:TieredStopAtLevel=1")
        .set("advertised.listeners", "CLIENT://127.0.0.1:{port-1},INTERNAL://127.0.0.1:{port+1}")
        .set("listener.security.protocol.map", "CLIENT:SASL_PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT")
        .set("sasl.enabled.mechanisms", "PLAIN")
        .set("listener.name.client.plain.sasl.jaas.config", login)
        .set("authorizer.class.name", "org.apache.kafka.metadata.authorizer.StandardAuthorizer")
        .set("super.users", "User:ANONYMOUS")
        .start()?;
    for resource_type in [TOPIC, GROUP] {
        send_acl_request(&server, CREATE_ACLS, (resource_type, "*", ALL), ALLOW);
    }
    Ok(Broker { proxy: Proxy::start_on(server.port() - 1, &server.address())?, server })
}

fn run_on_broker(test: impl AsyncFnOnce(&Broker) -> Result<()>) -> Result<()> {
    let broker = BROKER.lock();
    broker.proxy.clear_faults();
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.max_blocking_threads(BLOCKING_THREAD_COUNT).enable_all().build()?;
    let result = runtime.block_on(async {
        wait_until("the ACLs apply", async || broker.open_queue("partitions=1").await.is_ok()).await;
        test(&broker).await
    });
    runtime.shutdown_background();
    result
}

impl Broker {
    fn get_url(&self, password: &str, options: &str) -> String {
        format!("kafka://app:{password}@127.0.0.1:{}?sasl=plain&{options}", self.proxy.port())
    }

    async fn open_queue(&self, options: &str) -> expiry_core::Result<Queue> {
        connect(&self.get_url("secret", &format!("timeout=30s&{options}"))).await
    }

    fn deny_access(&self, acl: Acl) {
        send_acl_request(&self.server, CREATE_ACLS, acl, DENY);
    }

    fn restore_access(&self, acl: Acl) {
        send_acl_request(&self.server, DELETE_ACLS, acl, DENY);
    }

    /// Returns the path of a partition's first log segment, and the position of `bytes` in it.
    fn find_in_log(&self, partition: &str, bytes: &[u8]) -> Option<(std::path::PathBuf, usize)> {
        let path = self.server.directory().join(format!("data/{partition}/00000000000000000000.log"));
        let position = std::fs::read(&path).unwrap().windows(bytes.len()).position(|window| window == bytes)?;
        Some((path, position))
    }
}

async fn list_problems(queue: &Queue) -> Vec<&'static str> {
    let findings = queue.diagnose().await.unwrap().into_iter();
    findings.filter(|finding| finding.severity == Severity::Problem).map(|finding| finding.check).collect()
}

#[test]
fn refused_login_is_access_denied() -> Result<()> {
    run_on_broker(async |broker| {
        let error = connect(&broker.get_url("invalid", "timeout=30s")).await.unwrap_err();
        assert!(error.is_access_denied(), "{error:?}");
        Ok(())
    })
}

#[test]
fn calls_recover_after_permission_is_restored() -> Result<()> {
    run_on_broker(async |broker| {
        let queue = broker.open_queue("queue=revoked&partitions=1").await?;
        let schedule_timer = async || queue.schedule(Timer::after("order", NOW)).await;
        schedule_timer().await?;
        let acls = [(TOPIC, "expiry.revoked.commands", ALL), (GROUP, "expiry.revoked", READ)];
        acls.into_iter().for_each(|acl| broker.deny_access(acl));
        wait_until("a write is denied", async || schedule_timer().await.is_err()).await;
        for error in [schedule_timer().await.unwrap_err(), claim_all(&queue).await.unwrap_err()] {
            assert!(error.is_access_denied(), "{error:?}");
        }

        acls.into_iter().for_each(|acl| broker.restore_access(acl));
        wait_until("a write succeeds", async || schedule_timer().await.is_ok()).await;
        wait_until("the timer is claimed", async || claim_keys(&queue).await.is_ok_and(|keys| keys == ["order"])).await;
        Ok(queue.close().await?)
    })
}

#[test]
fn write_is_outcome_unknown_when_permission_is_revoked_during_retry() -> Result<()> {
    run_on_broker(async |broker| {
        let queue = broker.open_queue("queue=retry&partitions=1").await?;
        queue.schedule(Timer::after("first", HOUR)).await?;
        broker.proxy.lose_replies();
        let revoke_access = async {
            let is_stored = async || broker.find_in_log("expiry.retry.commands-0", b"stored-order").is_some();
            wait_until("the first attempt is stored", is_stored).await;
            broker.deny_access((TOPIC, "expiry.retry.commands", WRITE));
            // The broker applies an ACL shortly after the controller has confirmed it.
            tokio::time::sleep(Duration::from_secs(1)).await;
            broker.proxy.clear_faults();
        };
        let (result, ()) = tokio::join!(queue.schedule(Timer::after("stored-order", HOUR)), revoke_access);
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutcomeUnknown, "{error}");
        assert_message_contains(&error, "TopicAuthorizationFailed");

        for queue in [queue, broker.open_queue("queue=retry").await?] {
            let error = queue.schedule(Timer::after("refused", HOUR)).await.unwrap_err();
            assert!(error.is_access_denied(), "{error:?}");
        }
        Ok(())
    })
}

#[test]
fn diagnose_reports_each_missing_permission() -> Result<()> {
    run_on_broker(async |broker| {
        let queue = broker.open_queue("queue=doctor&partitions=1").await?;
        for (acl, expected) in [
            ((TOPIC, "expiry.doctor.commands", WRITE), "schedule"),
            ((TOPIC, "expiry.doctor.state", WRITE), "claim"),
            ((GROUP, "expiry.doctor", READ), "consumer group"),
        ] {
            broker.deny_access(acl);
            wait_until(&format!("{expected} is a problem"), async || list_problems(&queue).await == [expected]).await;
            broker.restore_access(acl);
        }
        wait_until("no problem is left", async || list_problems(&queue).await.is_empty()).await;
        Ok(())
    })
}

#[test]
fn unreadable_topic_settings_are_retried_and_then_reported() -> Result<()> {
    run_on_broker(async |broker| {
        assert!(broker.open_queue("queue=hidden&partitions=1").await?.capabilities().durable);
        let acl = (TOPIC, "expiry.hidden.commands", DESCRIBE_CONFIGS);
        broker.deny_access(acl);
        let url = broker.get_url("secret", "queue=hidden");
        wait_until("the queue is not durable", async || !connect(&url).await.unwrap().capabilities().durable).await;
        assert_eq!(list_problems(&connect(&url).await?).await, ["topic settings"]);

        let restore_access = async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            broker.restore_access(acl);
        };
        let (queue, ()) = tokio::join!(broker.open_queue("queue=hidden"), restore_access);
        assert!(queue?.capabilities().durable);
        Ok(())
    })
}

#[test]
fn corrupt_batch_stops_only_its_partition_and_is_diagnosed() -> Result<()> {
    run_on_broker(async |broker| {
        let queue = broker.open_queue("queue=corrupt&partitions=2").await?;
        // "order:42" and "order:43" belong to partition 1, and "é" to partition 0.
        for key in ["order:42", "order:43", "é"] {
            queue.schedule(Timer::after(key, NOW)).await?;
        }
        // The first batch is the handle's record with no operations. A larger corrupt batch can abort librdkafka; see
        // docs/kafka.md.
        const FIRST_VALUE_POSITION: u64 = 67;
        let (path, _) = broker.find_in_log("expiry.corrupt.commands-1", b"order:42").unwrap();
        std::fs::File::options().write(true).open(path)?.write_all_at(b"????", FIRST_VALUE_POSITION)?;

        let list_problems = queue.diagnose().await?.into_iter().filter(|finding| finding.severity == Severity::Problem);
        let messages = Vec::from_iter(list_problems.map(|finding| finding.message));
        let expected = "partition 1 of expiry.corrupt.commands has a corrupt or unreadable batch";
        assert!(messages.len() == 1 && messages[0].contains(expected), "{messages:?}");
        assert_message_contains(&queue.stats().await.unwrap_err(), expected);

        let mut claimed_keys = Vec::new();
        let claim_timers = async || {
            let Ok(claims) = queue.backend().claim_timers(ClaimRequest { limit: 10, lease: HOUR }).await else {
                return false;
            };
            assert!(claims.is_catching_up, "the corrupt batch was skipped");
            claimed_keys.extend(claims.timers.into_iter().map(|claim| claim.key.to_string()));
            !claimed_keys.is_empty()
        };
        wait_until("the intact partition is served", claim_timers).await;
        assert_eq!(claimed_keys, ["é"]);
        Ok(queue.close().await?)
    })
}

#[test]
fn settlement_is_stored_and_never_reported_stale_when_replay_is_slow() -> Result<()> {
    run_on_broker(async |broker| {
        let owner = broker.open_queue("queue=slow&partitions=1").await?;
        owner.schedule(Timer::after("order", NOW)).await?;
        let claim = claim_all(&owner).await?.remove("order").unwrap();
        owner.close().await?;

        let former_owner = broker.open_queue("queue=slow").await?;
        // A first replay opens connections and takes more than 10 round trips, which exceeds its 3 s.
        broker.proxy.delay(Duration::from_millis(300));
        let create_settlement = |token| Settlement { key: claim.key.clone(), token, outcome: Outcome::Done };
        let results = former_owner
            .backend()
            .settle_claims(vec![create_settlement(claim.token), create_settlement(Token(1))])
            .await?;
        broker.proxy.clear_faults();

        assert!(!matches!(results[0], Ok(Settled::Stale)), "{results:?}");
        let error = results[1].as_ref().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);
        assert_message_contains(error, "replay of partition 0 exceeded 3s");
        assert_eq!(former_owner.get("order").await?, None);
        Ok(())
    })
}

#[test]
fn reads_in_outage_leave_blocking_threads_free() -> Result<()> {
    run_on_broker(async |broker| {
        let queue = broker.open_queue("queue=outage&partitions=1").await?;
        broker.proxy.refuse();
        let reads = join_all((0..4 * BLOCKING_THREAD_COUNT).map(|_| queue.get("order")));
        let run_host_task = async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            tokio::time::timeout(Duration::from_secs(15), tokio::task::spawn_blocking(|| {})).await
        };
        tokio::select! {
            results = reads => panic!("the reads should wait for the broker: {results:?}"),
            result = run_host_task => Ok(result.expect("a blocking thread should be free")?),
        }
    })
}
