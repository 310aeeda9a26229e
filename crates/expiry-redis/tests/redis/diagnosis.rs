//! `diagnose` reports a problem unless a schedule, a claim and a settlement would work.

use expiry_core::{Severity, Timer};
use expiry_testkit::{Kind, Ports};

use crate::support::*;

async fn assert_write_problem(queue: &Queue, expected_fix: &str) {
    let writes = get_finding(queue, "writes").await;
    assert!(writes.severity == Severity::Problem && writes.fix.as_ref().unwrap().contains(expected_fix), "{writes:?}");
}

#[tokio::test]
async fn diagnose_reports_server_that_refuses_writes() {
    let (server, unused_ports) = (configure_server().start().unwrap(), Ports::reserve().unwrap());
    let (mut admin, queue) = (Admin::from_server(&server), open_queue(server.url()).await);
    let replicate = format!("REPLICAOF 127.0.0.1 {}", unused_ports.main);
    for (fault, repair, expected_fix) in [
        ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0", "`maxmemory`"),
        ("CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0", "`min-replicas-to-write`"),
        ("SET expiry:{default:0}:payloads text", "DEL expiry:{default:0}:payloads", "other application"),
        (&replicate, "REPLICAOF NO ONE", "master"),
    ] {
        // Redis 6.2 does not apply `min-replicas-to-write` to scripts, so writes work there.
        if matches!(get_server_kind(), Kind::Redis6) && fault.contains("min-replicas") {
            continue;
        }
        admin.run_command(fault);
        assert_write_problem(&queue, expected_fix).await;
        admin.run_command(repair);
        assert_eq!(get_finding(&queue, "writes").await.severity, Severity::Ok, "{repair}");
        assert_eq!(admin.run_query::<Vec<String>>("KEYS *"), ["expiry:{default:0}:queue"]);
    }
}

#[tokio::test]
async fn diagnose_reports_each_denied_command_and_leaves_no_entry() {
    let server = configure_server().start().unwrap();
    let (mut admin, queue) = (Admin::from_server(&server), open_queue(server.url()).await);
    queue.schedule(Timer::after("order:1", HOUR)).await.unwrap();
    for command in ["eval", "evalsha", "time", "zadd", "zrem", "zrangebyscore", "hset", "hdel", "hmget"] {
        admin.run_command(&format!("ACL SETUSER default -{command}"));
        assert_write_problem(&queue, "ACL").await;
        admin.run_command(&format!("ACL SETUSER default +{command}"));
        assert_eq!(admin.run_query::<Vec<String>>("ZRANGE expiry:{default:0}:index 0 -1"), ["order:1"]);
        assert_eq!(
            admin.run_query::<(u8, u8)>(
                "EVAL return{redis.call('DBSIZE'),redis.call('HLEN',KEYS[1])} 1 expiry:{default:0}:payloads"
            ),
            (3, 1)
        );
    }
}

#[tokio::test]
async fn diagnose_reports_renamed_command() {
    let server = configure_server().set("rename-command", "ZREM \"\"").start().unwrap();
    assert_write_problem(&open_queue(server.url()).await, "`rename-command`").await;
}
