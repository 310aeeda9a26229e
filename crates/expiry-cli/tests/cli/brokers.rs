//! The log-based backends, whose writes all return `recorded`.

use crate::fixture::{Fixture, PAST, build_timer_lines, wait_until};

fn assert_timers_are_recorded_and_delivered(fixture: &Fixture) {
    assert_eq!(fixture.run_successfully(&["schedule", "a", "--in", "1s"]), "recorded\n");
    fixture.write_file("in.jsonl", build_timer_lines(0..3, PAST));
    assert_eq!(fixture.run_successfully(&["import", "in.jsonl"]), "imported 3 of 3: 3 recorded\n");
    let mut worker = fixture.spawn_command("work", &["work"]);
    wait_until("all four timers fire", || fixture.read_file("work.out").lines().count() == 4);
    assert_eq!(worker.terminate_and_wait(), Some(0));
    let findings = fixture.run_command(&["--json", "doctor"]).parse_json_lines();
    assert!(findings.iter().any(|finding| finding["severity"] == "ok"), "{findings:?}");
}

#[cfg(feature = "kafka")]
#[test]
fn kafka_records_delivers_and_cancels_timers() {
    let fixture = Fixture::from_url(&format!("{}?partitions=2", expiry_testkit::url("KAFKA")));
    assert_timers_are_recorded_and_delivered(&fixture);
    fixture.run_successfully(&["schedule", "b", "--in", "1h", "--payload", "eu"]);
    assert_eq!(fixture.run_json(&["get", "b"])["payload"], "eu");
    assert_eq!(fixture.run_successfully(&["cancel", "b"]), "recorded\n");
    assert_eq!(fixture.run_successfully(&["export"]), "");
}

#[cfg(feature = "rocketmq")]
#[test]
fn rocketmq_delivers_timers_and_rejects_keyed_commands() {
    let fixture = Fixture::from_shared_server("ROCKETMQ");
    assert_timers_are_recorded_and_delivered(&fixture);
    for args in [&["cancel", "a"][..], &["get", "a"], &["import", "in.jsonl", "--replace"]] {
        let result = fixture.run_command(args);
        assert!(
            result.status == Some(1) && result.stderr.lines().count() == 1 && result.stderr.contains("key"),
            "{result:?}"
        );
    }
}
