//! Scheduling, inspecting and repairing.

use std::process::Stdio;

use serde_json::json;

use crate::fixture::{FUTURE, Fixture, PAST, run_to_completion, sort_lines, test_on_each_backend};

test_on_each_backend!(
    write_commands_print_write_result,
    list_applies_filters_and_limit_across_pages,
    dead_timers_are_listed_and_revived_by_retry
);

fn write_commands_print_write_result(fixture: &Fixture) {
    assert_eq!(fixture.run_successfully(&["schedule", "a", "--in", "30m"]), "created\n");
    assert_eq!(fixture.run_successfully(&["schedule", "a", "--in", "1h 30m", "--payload", "-eu"]), "replaced\n");
    assert_eq!(
        fixture.run_json(&["schedule", "a", "--in", "1s", "--keep-existing"]),
        json!({"key": "a", "result": "kept"})
    );
    assert_eq!(fixture.run_successfully(&["reschedule", "a", "--at", "2999-01-01T02:00:00+02:00"]), "moved\n");
    assert_eq!(fixture.run_successfully(&["reschedule", "b", "--in", "1h"]), "not-found\n");
    assert_eq!(
        fixture.run_json(&["get", "a"]),
        json!({"key": "a", "deadline": FUTURE, "payload": "-eu", "state": "pending", "attempts": 0, "next_claim": FUTURE})
    );
    assert_eq!(fixture.run_command(&["--queue", &format!("{}-other", fixture.queue()), "get", "a"]).status, Some(1));
    assert_eq!(fixture.run_successfully(&["cancel", "a", "b"]), "prevented  a\nnot-found  b\n");
    let missing = fixture.run_command(&["get", "a"]);
    assert_eq!((missing.status, &*missing.stdout), (Some(1), ""));
}

fn list_applies_filters_and_limit_across_pages(fixture: &Fixture) {
    fixture.import_timers(250, FUTURE);
    fixture.run_successfully(&["schedule", "overdue", "--at", PAST]);
    assert_eq!(fixture.run_successfully(&["list"]).lines().count(), 1 + 251);
    assert_eq!(fixture.run_successfully(&["--json", "list", "--prefix", "t24"]).lines().count(), 11);
    assert_eq!(fixture.run_successfully(&["--json", "list", "--limit", "130"]).lines().count(), 130);
    assert_eq!(fixture.run_successfully(&["list", "--state", "running"]), "");
    let stats = fixture.run_json(&["stats"]);
    assert_eq!([&stats["pending"], &stats["due"], &stats["running"], &stats["dead"]], [251, 1, 0, 0]);
    assert!(stats["oldest_due_ms"].as_u64().unwrap() > 86_400_000);
}

fn dead_timers_are_listed_and_revived_by_retry(fixture: &Fixture) {
    fixture.import_timers(12, PAST);
    let failing = fixture.run_command(&[
        "work",
        "--until-idle",
        "--max-attempts",
        "1",
        "--",
        "sh",
        "-c",
        "echo no stock >&2; exit 3",
    ]);
    assert_eq!(failing.status, Some(1));
    assert!(fixture.run_successfully(&["get", "t0"]).contains("last error  exit status: 3: no stock\n"));
    assert_eq!(fixture.run_successfully(&["list", "--state", "dead"]).matches("no stock").count(), 12);

    assert_eq!(fixture.run_successfully(&["retry", "t0"]), "revived\n");
    assert_eq!(fixture.run_successfully(&["retry", "t0", "x"]), "not-dead   t0\nnot-found  x\n");
    assert_eq!(
        sort_lines(&fixture.run_successfully(&["retry", "--all", "--prefix", "t1"])),
        ["revived  t1", "revived  t10", "revived  t11"]
    );
    assert_eq!(fixture.run_successfully(&["cancel", "t2"]), "too-late\n");
    assert_eq!(fixture.run_successfully(&["retry", "--all"]).lines().count(), 7);
    assert_eq!(fixture.run_successfully(&["work", "--until-idle"]).lines().count(), 11);
}

#[test]
fn output_escapes_control_characters() {
    let (fixture, text) = (Fixture::with_sqlite(), "a\x1b[2J\t\n\x7f\u{9b}\u{202e}\\é");
    fixture.run_successfully(&["schedule", text, "--at", PAST, "--payload", text]);
    assert_eq!(fixture.run_successfully(&["get", text]).matches(r"a\x1b[2J\t\n\x7f\u009b\u202e\\é").count(), 2);
    assert_eq!(fixture.run_json(&["get", text])["payload"], text);
    for args in [
        &["list"][..],
        &["--json", "list"],
        &["export"],
        &["retry", text, text],
        &["schedule", "k", "--at", text],
        &["import", text],
        &["work", "--until-idle"],
        &["get", text],
    ] {
        let result = fixture.run_command(args);
        let output = result.stdout + &result.stderr;
        assert!(output.contains("[2J") || output.contains('é'), "{args:?}: {output:?}");
        assert!(!output.contains(['\x1b', '\t', '\x7f', '\u{9b}', '\u{202e}']), "{args:?}: {output:?}");
    }
}

#[test]
fn closed_stdout_causes_no_error_and_command_completes() {
    let fixture = Fixture::with_sqlite();
    fixture
        .write_file("dead.jsonl", crate::fixture::build_timer_lines(0..300, PAST).replace('}', r#","state":"dead"}"#));
    fixture.run_successfully(&["import", "dead.jsonl"]);
    for args in [&["list"][..], &["export"], &["completions", "bash"], &["retry", "--all"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let result = run_to_completion(fixture.build_command(args).stdout(Stdio::from(writer)));
        assert_eq!((result.status, &*result.stderr), (Some(0), ""), "{args:?}");
    }
    assert_eq!(fixture.run_json(&["stats"])["dead"], 0);
}

#[test]
fn default_file_is_created_only_by_commands_that_add_timers() {
    let fixture = Fixture::with_sqlite();
    let run_without_url = |args: &[&str]| run_to_completion(fixture.build_command(args).env_remove("EXPIRY_URL"));
    for args in [&["stats"][..], &["list"], &["get", "a"], &["export"], &["doctor"], &["cancel", "a"]] {
        let result = run_without_url(args);
        assert!(result.status == Some(1) && format!("{result:?}").contains("expiry.db"), "{args:?}: {result:?}");
    }
    assert!(run_without_url(&["schema"]).stdout.contains("CREATE TABLE"));
    assert_eq!(run_without_url(&["import", "missing.jsonl"]).status, Some(1));
    assert!(!fixture.resolve_path("expiry.db").exists());
    assert_eq!(run_without_url(&["schedule", "a", "--in", "1h"]).stdout, "created\n");
    assert!(fixture.resolve_path("expiry.db").exists());
}

#[test]
fn in_memory_store_prints_warning() {
    for url in ["wheel://", "delay-queue://"] {
        let result = Fixture::from_url(url).run_command(&["schedule", "a", "--in", "1h"]);
        assert!(result.stdout == "created\n" && result.stderr.contains("discarded at exit"), "{result:?}");
    }
}

#[test]
fn every_command_has_examples_and_completions() {
    let fixture = Fixture::with_sqlite();
    let scripts = ["bash", "zsh", "fish"].map(|shell| fixture.run_successfully(&["completions", shell]));
    for name in "schedule cancel reschedule get list stats retry work import export doctor migrate schema".split(' ') {
        assert!(fixture.run_successfully(&[name, "--help"]).contains("\nExample"), "{name}");
        assert!(scripts.iter().all(|script| script.contains(name)), "{name}");
    }
}
