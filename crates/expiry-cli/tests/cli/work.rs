//! `work` finishes a timer only once it has been handled.

use std::fs;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};

use crate::fixture::{BLOCKING_SCRIPT, Fixture, PAST, run_to_completion, test_on_each_backend, wait_until};

test_on_each_backend!(
    work_prints_line_at_deadline,
    work_passes_timer_to_program_without_shell_expansion,
    work_releases_timers_when_stdout_is_closed,
    timer_is_redelivered_after_worker_is_killed,
);

fn work_prints_line_at_deadline(fixture: &Fixture) {
    let mut worker = fixture.spawn_command("work", &["work"]);
    let scheduled_at = Instant::now();
    fixture.run_successfully(&["schedule", "a", "--in", "700ms", "--payload", "eu"]);
    wait_until("the timer fires", || fixture.read_file("work.out").ends_with('\n'));
    assert!(scheduled_at.elapsed() >= Duration::from_millis(700));
    assert_eq!(worker.terminate_and_wait(), Some(0));

    let line: Value = serde_json::from_str(&fixture.read_file("work.out")).unwrap();
    assert_eq!([&line["key"], &line["payload"], &line["attempt"]], [&json!("a"), &json!("eu"), &json!(1)]);
    assert!(line["late_ms"].is_u64() && line["deadline"].is_string());
    assert_eq!(fixture.run_command(&["get", "a"]).status, Some(1));
}

fn work_passes_timer_to_program_without_shell_expansion(fixture: &Fixture) {
    let key = "$(touch oops); 'x'";
    fixture.write_file("in.jsonl", json!({"key": key, "deadline": PAST, "payload_base64": "AP8K"}).to_string());
    fixture.run_successfully(&["import", "in.jsonl"]);
    let script = r#"cat > payload; echo "$EXPIRY_KEY|$EXPIRY_QUEUE|$EXPIRY_DEADLINE|$EXPIRY_ATTEMPT|$0""#;
    let printed = fixture.run_successfully(&["work", "--until-idle", "--", "sh", "-c", script, "$HOME *"]);
    assert_eq!(printed, format!("{key}|{}|{PAST}|1|$HOME *\n", fixture.queue()));
    assert_eq!(fs::read(fixture.resolve_path("payload")).unwrap(), b"\0\xff\n");
    assert!(!fixture.resolve_path("oops").exists());
    assert_eq!(fixture.run_json(&["stats"])["pending"], 0);
}

fn work_releases_timers_when_stdout_is_closed(fixture: &Fixture) {
    fixture.import_timers(50, PAST);
    let (reader, mut writer) = std::io::pipe().unwrap();
    drop(reader);
    // A process that another test is starting may briefly hold the read end.
    while std::io::Write::write_all(&mut writer, b"\n").is_ok() {}
    let result = run_to_completion(fixture.build_command(&["work"]).stdout(writer));
    assert_eq!((result.status, &*result.stderr), (Some(0), ""));

    let redelivered = fixture.run_command(&["work", "--until-idle"]).parse_json_lines();
    assert_eq!(redelivered.iter().filter(|line| line["attempt"] == 1 && line["deadline"] == PAST).count(), 50);
}

fn timer_is_redelivered_after_worker_is_killed(fixture: &Fixture) {
    fixture.import_timers(1, PAST);
    let killed = fixture.spawn_command("killed", &["work", "--lease", "2s", "--", "sh", "-c", BLOCKING_SCRIPT]);
    wait_until("the program starts", || fixture.resolve_path("started").exists());
    drop(killed);
    let _worker = fixture.spawn_command("work", &["work"]);
    wait_until("the timer is redelivered", || fixture.read_file("work.out").contains(r#""attempt":2"#));
}

#[test]
fn stalled_reader_gets_complete_lines_and_other_timers_stay_pending() {
    let fixture = Fixture::with_sqlite();
    fixture.import_timers(3000, PAST);
    let mut worker = fixture.spawn_command_with("work", &["work"], |command| _ = command.stdout(Stdio::piped()));
    let (mut pipe, mut printed) = (worker.0.stdout.take().unwrap(), vec![0]);
    pipe.read_exact(&mut printed).unwrap();
    assert_eq!(worker.terminate_and_wait(), Some(0));

    pipe.read_to_end(&mut printed).unwrap();
    let printed = String::from_utf8(printed).unwrap();
    let first: Vec<Value> = printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let second = fixture.run_command(&["work", "--until-idle"]).parse_json_lines();
    let mut keys: Vec<_> = first.iter().chain(&second).map(|line| line["key"].as_str()).collect();
    keys.sort_unstable();
    keys.dedup();
    assert_eq!((keys.len(), first.len() + second.len()), (3000, 3000));
    assert!(!second.is_empty() && second.iter().all(|line| line["attempt"] == 1));
}

#[cfg(target_os = "linux")]
#[test]
fn full_disk_fails_command_and_keeps_timers() {
    let fixture = Fixture::with_sqlite();
    fixture.import_timers(5, PAST);
    for command in ["work", "export"] {
        let result = run_to_completion(
            fixture.build_command(&[command]).stdout(fs::File::options().write(true).open("/dev/full").unwrap()),
        );
        assert!(result.status == Some(1) && result.stderr.contains("cannot write the output"), "{result:?}");
    }
    assert_eq!(fixture.run_json(&["stats"])["due"], 5);
}

#[test]
fn signal_to_process_group_lets_running_program_finish() {
    for signal in [Signal::INT, Signal::TERM] {
        let fixture = Fixture::with_sqlite();
        fixture.import_timers(3, PAST);
        let args = ["work", "--concurrency", "1", "--", "sh", "-c", BLOCKING_SCRIPT];
        let mut worker = fixture.spawn_command_with("work", &args, |command| _ = command.process_group(0));
        wait_until("the program starts", || fixture.resolve_path("started").exists());
        kill_process_group(Pid::from_child(&worker.0), signal).unwrap();
        wait_until("the worker is stopping", || fixture.read_file("work.err").contains("signal again"));
        fixture.write_file("go", "");
        assert_eq!(worker.wait_for_exit(), Some(0));
        assert!(fixture.resolve_path("finished").exists());
        let remaining = fixture.run_command(&["export"]).parse_json_lines();
        assert!(remaining.len() == 2 && remaining.iter().all(|timer| timer["attempts"] == 0), "{remaining:?}");
    }
}

#[test]
fn interrupted_program_is_killed_with_its_children() {
    let script = format!("({BLOCKING_SCRIPT}) & wait");
    for (option, signal_count, status) in [("--timeout=2s", 0, 1), ("--grace=100ms", 1, 0), ("--grace=1h", 2, 1)] {
        let fixture = Fixture::with_sqlite();
        fixture.import_timers(1, PAST);
        let args = ["work", "--until-idle", option, "--", "sh", "-c", &script];
        let mut worker = fixture.spawn_command_with("work", &args, |command| _ = command.stdout(Stdio::piped()));
        wait_until("the program starts", || fixture.resolve_path("started").exists());
        if signal_count > 0 {
            worker.send_signal(Signal::TERM);
        }
        if signal_count > 1 {
            wait_until("the worker is stopping", || fixture.read_file("work.err").contains("signal again"));
            worker.send_signal(Signal::INT);
        }
        assert_eq!(worker.wait_for_exit(), Some(status), "{option}");
        fixture.write_file("go", "");
        // The read returns once every process that inherited the pipe has exited.
        worker.0.stdout.take().unwrap().read_to_end(&mut Vec::new()).unwrap();
        assert!(!fixture.resolve_path("finished").exists(), "{option}");
        assert_eq!(fixture.run_command(&["get", "t0"]).status, Some(0), "{option}");
    }
}

#[test]
fn deleted_program_stops_worker_and_consumes_no_attempt() {
    let fixture = Fixture::with_sqlite();
    fixture.import_timers(3, PAST);
    std::os::unix::fs::symlink("/bin/sh", fixture.resolve_path("sh")).unwrap();
    let result = fixture.run_command(&["work", "--concurrency", "1", "--", "./sh", "-c", "rm sh"]);
    assert!(result.status == Some(1) && result.stderr.contains("cannot run"), "{result:?}");
    let remaining = fixture.run_command(&["export"]).parse_json_lines();
    assert!(remaining.len() == 2 && remaining.iter().all(|timer| timer["attempts"] == 0), "{remaining:?}");
}

#[test]
fn invalid_shebang_stops_worker_and_consumes_no_attempt() {
    let fixture = Fixture::with_sqlite();
    fixture.write_file("text", "\u{feff}#!/bin/sh\n");
    // Copied by another process: a file cannot run while a child of some other test has it open for writing.
    let copy = std::process::Command::new("install")
        .args([fixture.resolve_path("text"), fixture.resolve_path("close")])
        .status();
    assert!(copy.unwrap().success());
    fixture.import_timers(3, PAST);
    let result = fixture.run_command(&["work", "--until-idle", "--", "./close"]);
    assert!(result.status == Some(1) && result.stderr.contains("#! line"), "{result:?}");
    let remaining = fixture.run_command(&["export"]).parse_json_lines();
    assert!(remaining.len() == 3 && remaining.iter().all(|timer| timer["attempts"] == 0), "{remaining:?}");
}

#[test]
fn program_that_ignores_large_payload_succeeds() {
    let fixture = Fixture::with_sqlite();
    fixture.write_file("in.jsonl", json!({"key": "a", "deadline": PAST, "payload": "x".repeat(256 << 10)}).to_string());
    fixture.run_successfully(&["import", "in.jsonl"]);
    fixture.run_successfully(&["work", "--until-idle", "--", "true"]);
    assert_eq!(fixture.run_command(&["get", "a"]).status, Some(1));
}

#[test]
fn run_span_contains_key_but_not_payload() {
    let fixture = Fixture::with_sqlite();
    fixture.run_successfully(&["schedule", "a", "--at", PAST, "--payload", "secret"]);
    let log = run_to_completion(
        fixture.build_command(&["work", "--until-idle", "--", "true"]).env("EXPIRY_LOG", "expiry=trace"),
    )
    .stderr;
    assert!(log.contains(&format!(r#"expiry.run{{queue="{}" key="a" attempt=1}}"#, fixture.queue())), "{log}");
    assert!(!log.contains("secret"), "{log}");
}
