//! `doctor` detects each fault and prints its fix.

use expiry_testkit::{Kind, Server};
use serde_json::Value;

use crate::fixture::{BLOCKING_SCRIPT, FUTURE, Fixture, PAST, test_on_each_backend, wait_until};

test_on_each_backend!(doctor_distinguishes_slow_worker_from_missing_worker);

/// Returns the exit status of `doctor`, and its finding for the check `name`.
fn run_doctor_check(fixture: &Fixture, name: &str) -> (Option<i32>, Value) {
    let result = fixture.run_command(&["--json", "doctor"]);
    let finding = result.parse_json_lines().into_iter().find(|finding| finding["check"] == name);
    (result.status, finding.unwrap_or_else(|| panic!("no {name} in {result:?}")))
}

#[track_caller]
fn assert_finding(fixture: &Fixture, name: &str, severity: &str, expected_text: &str) {
    let (status, finding) = run_doctor_check(fixture, name);
    assert_eq!((status, &finding["severity"]), (Some((severity == "problem").into()), &severity.into()), "{finding}");
    assert!(
        finding.to_string().contains(expected_text) && finding["fix"].is_string() == (severity != "ok"),
        "{finding}"
    );
}

fn doctor_distinguishes_slow_worker_from_missing_worker(fixture: &Fixture) {
    fixture.run_successfully(&["schedule", "later", "--at", FUTURE]);
    assert_finding(fixture, "backlog", "ok", "none overdue");
    fixture.import_timers(3, PAST);
    assert_finding(fixture, "backlog", "problem", "start a worker");
    let _worker = fixture.spawn_command("work", &["work", "--concurrency=1", "--", "sh", "-c", BLOCKING_SCRIPT]);
    wait_until("the program starts", || fixture.resolve_path("started").exists());
    assert_finding(fixture, "backlog", "warning", "add workers");
}

#[test]
fn doctor_reports_refused_login_as_problem() {
    let address = expiry_testkit::url("POSTGRES").rsplit_once('@').unwrap().1.to_owned();
    assert_finding(
        &Fixture::from_url(&format!("postgres://postgres:incorrect@{address}")),
        "connection",
        "problem",
        "password",
    );
}

#[test]
fn doctor_reports_dead_timers_as_warning() {
    let fixture = Fixture::with_sqlite();
    fixture.import_timers(2, PAST);
    fixture.run_command(&["work", "--until-idle", "--max-attempts=1", "--", "false"]);
    assert_finding(&fixture, "dead timers", "warning", "expiry retry --all");
}

#[test]
fn doctor_reports_unsafe_redis_settings_as_problems() {
    let server = Server::builder(Kind::Redis).set("appendonly", "no").start().unwrap();
    let set_config = |name, value| {
        let output =
            server.build_tool_command("redis-cli").args(["-u", &server.url(), "config", "set", name, value]).output();
        assert_eq!(output.unwrap().stdout, b"OK\n");
    };
    let fixture = Fixture::from_url(&format!("{}?allow_data_loss=true", server.url()));
    fixture.run_successfully(&["schedule", "order:1", "--in", "1h"]);
    assert_finding(&fixture, "persistence", "problem", "appendonly yes");

    set_config("notify-keyspace-events", "");
    assert_finding(
        &Fixture::from_url(&format!("{}?wake=keyspace", server.url())),
        "connection",
        "problem",
        "notify-keyspace-events",
    );
    set_config("maxmemory", "1gb");
    set_config("maxmemory-policy", "allkeys-lru");
    assert_finding(&fixture, "connection", "problem", "noeviction");
}

#[test]
fn doctor_accepts_printed_schema_and_rejects_newer_version() {
    let server = Server::start(Kind::Postgres).unwrap();
    let fixture = Fixture::from_url(&server.url());
    let run_psql = |sql: &str| {
        let output = server.build_tool_command("psql").args(["-d", &server.url(), "-c", sql]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    };
    let without_schema = fixture.run_command(&["doctor"]);
    assert!(
        without_schema.status == Some(1) && format!("{without_schema:?}").contains("expiry schema"),
        "{without_schema:?}"
    );

    run_psql(&fixture.run_successfully(&["schema"]));
    fixture.import_timers(1, FUTURE);
    assert_finding(&fixture, "schema", "ok", "version");
    run_psql("INSERT INTO expiry_schema VALUES (99)");
    assert_finding(&fixture, "connection", "problem", "version 99");
}
