//! The last release's command and this one share a store, as in a rolling deploy or after a rollback.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

use crate::fixture::{
    BLOCKING_SCRIPT, FUTURE, Fixture, PAST, Process, build_timer_lines, run_to_completion, sort_lines, wait_until,
};
use crate::test_database::TestDatabase;

/// Generates each test for an empty SQLite file, PostgreSQL database, MySQL database and Redis queue.
macro_rules! test_on_empty_stores {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use super::*;
            #[test] fn sqlite() { $test(&Fixture::with_sqlite()) }
            #[test] fn postgres() { $test(&Fixture::from_url(&TestDatabase::create("POSTGRES").url)) }
            #[test] fn mysql() { $test(&Fixture::from_url(&TestDatabase::create("MYSQL").url)) }
            #[test] fn redis() { $test(&Fixture::from_url(&expiry_testkit::url("REDIS"))) }
        }
    )+};
}

test_on_empty_stores!(
    timers_stored_by_release_are_unchanged_and_fire,
    release_keeps_working_through_migration,
    release_reuses_keys_in_a_store_of_the_new_command,
);

fn build_released_command(fixture: &Fixture, arguments: &[&str]) -> Command {
    let mut command = Command::new(expiry_testkit::install_released_binary().unwrap());
    command
        .args(arguments)
        .current_dir(fixture.resolve_path(""))
        .env("EXPIRY_URL", &fixture.url)
        .env_remove("EXPIRY_LOG");
    command.stdin(Stdio::null());
    command
}

/// Returns the standard output.
#[track_caller]
fn run_released(fixture: &Fixture, arguments: &[&str], expected_status: i32) -> String {
    let result = run_to_completion(&mut build_released_command(fixture, arguments));
    assert_eq!(result.status, Some(expected_status), "{arguments:?}: {result:?}");
    result.stdout
}

/// Starts the released command with a pipe as its input, and its output in `NAME.out` and `NAME.err`.
fn start_released(fixture: &Fixture, name: &str, arguments: &[&str]) -> Process {
    let create_file = |extension| File::create(fixture.resolve_path(name).with_extension(extension)).unwrap();
    let mut command = build_released_command(fixture, arguments);
    Process(command.stdin(Stdio::piped()).stdout(create_file("out")).stderr(create_file("err")).spawn().unwrap())
}

/// Parses JSON Lines in which no key occurs twice.
#[track_caller]
fn parse_timers(text: &str) -> BTreeMap<String, Value> {
    let timers = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let timers: BTreeMap<_, _> = timers.map(|timer| (timer["key"].as_str().unwrap().to_owned(), timer)).collect();
    assert_eq!(timers.len(), text.lines().count(), "{text}");
    timers
}

fn timers_stored_by_release_are_unchanged_and_fire(fixture: &Fixture) {
    let import_timers = |state: &str| {
        let keys = [format!("{state} '\"\\%_*{{}}\n\x1b 订单 "), format!("{state:·<255}")];
        let timers = keys.map(|key| json!({"key": key, "deadline": PAST, "payload_base64": "AP/+XCcK"}).to_string());
        fixture.write_file("in.jsonl", timers.join("\n"));
        run_released(fixture, &["import", "in.jsonl"], 0);
    };
    import_timers("running");
    let program = format!("echo >> runs; {BLOCKING_SCRIPT}");
    let lease_holder =
        start_released(fixture, "holder", &["work", "--concurrency=2", "--lease=4s", "--", "sh", "-c", &program]);
    wait_until("both programs start", || fixture.read_file("runs").len() == 2);
    import_timers("dead");
    run_released(fixture, &["work", "--until-idle", "--max-attempts=1", "--", "false"], 1);
    import_timers("retrying");
    run_released(fixture, &["work", "--until-idle", "--", "false"], 1);
    import_timers("pending");
    run_released(fixture, &["schedule", "future", "--at", FUTURE], 0);
    let expected = run_released(fixture, &["export"], 0);

    // This opens the store as an application does, which applies any migration.
    fixture.run_successfully(&["import", "-"]);
    assert_eq!(sort_lines(&fixture.run_successfully(&["export"])), sort_lines(&expected));
    let stats = fixture.run_json(&["stats"]);
    assert_eq!([&stats["pending"], &stats["running"], &stats["dead"]], [5, 2, 2]);

    drop(lease_holder);
    assert_eq!(fixture.run_successfully(&["retry", "--all"]).lines().count(), 2);
    let mut worker = fixture.spawn_command("work", &["work"]);
    wait_until("the due timers fire", || fixture.read_file("work.out").lines().count() >= 8);
    assert_eq!(worker.terminate_and_wait(), Some(0));
    let stored_timers = parse_timers(&expected);
    for (key, fired) in parse_timers(&fixture.read_file("work.out")) {
        let stored = &stored_timers[&key];
        let attempt_count = if stored["state"] == "dead" { 0 } else { stored["attempts"].as_u64().unwrap() };
        let expected = [&json!("AP/+XCcK"), &json!(PAST), &json!(attempt_count + 1)];
        assert_eq!([&fired["payload_base64"], &fired["deadline"], &fired["attempt"]], expected, "{key:?}");
    }
    assert_eq!(Vec::from_iter(parse_timers(&fixture.run_successfully(&["export"])).into_keys()), ["future"]);
}

fn release_keeps_working_through_migration(fixture: &Fixture) {
    run_released(fixture, &["import", "-"], 0);
    migrate_under_released_load(fixture, fixture);
}

#[test]
fn release_keeps_working_through_migration_with_only_the_released_grants() {
    let database = TestDatabase::create("POSTGRES");
    let (owner, role) = (Fixture::from_url(&database.url), &database.name);
    database.execute(&run_released(&owner, &["schema"], 0));
    database.execute(&format!(
        "CREATE ROLE {role} LOGIN PASSWORD 'test';
         GRANT SELECT, INSERT, UPDATE, DELETE ON expiry_timers, expiry_queues, expiry_schema TO {role}"
    ));
    let application =
        Fixture::from_url(&format!("postgres://{role}:test@{}", database.url.rsplit_once('@').unwrap().1));
    run_released(&application, &["import", "-"], 0);
    for arguments in [&["stats"][..], &["doctor"], &["schedule", "a", "--at", PAST]] {
        let result = application.run_command(arguments);
        assert!(result.status == Some(1) && format!("{result:?}").contains("expiry migrate"), "{result:?}");
    }
    migrate_under_released_load(&application, &owner);
}

/// Runs `migrate` as `owner` while a released producer and worker of `application` are connected and busy.
fn migrate_under_released_load(application: &Fixture, owner: &Fixture) {
    let mut worker = start_released(application, "worker", &["work"]);
    let mut producer = start_released(application, "producer", &["import", "-"]);
    let (mut input, mut timer_count) = (producer.0.stdin.take().unwrap(), 0);
    let mut schedule_timers = || {
        input.write_all(build_timer_lines(timer_count..timer_count + 5, PAST).as_bytes()).unwrap();
        timer_count += 5;
        timer_count
    };
    let wait_for_deliveries = |expected_count| {
        wait_until("every timer fires", || application.read_file("worker.out").lines().count() >= expected_count);
    };
    wait_for_deliveries(schedule_timers());

    let mut migration = owner.spawn_command("migrate", &["--json", "migrate"]);
    while migration.0.try_wait().unwrap().is_none() {
        schedule_timers();
        std::thread::sleep(Duration::from_millis(10));
    }
    assert_eq!(migration.wait_for_exit(), Some(0), "{}", owner.read_file("migrate.err"));
    let expected = json!({"previous_version": 1, "version": if owner.url.starts_with("postgres") { 2 } else { 1 }});
    assert_eq!(serde_json::from_str::<Value>(&owner.read_file("migrate.out")).unwrap(), expected);

    wait_for_deliveries(schedule_timers());
    drop(input);
    assert_eq!((producer.wait_for_exit(), worker.terminate_and_wait()), (Some(0), Some(0)));
    assert_eq!(parse_timers(&application.read_file("worker.out")).len(), timer_count);
    assert_eq!(application.read_file("worker.err") + &application.read_file("producer.err"), "");

    run_released(application, &["schedule", "from-release", "--at", PAST], 0);
    assert!(application.run_successfully(&["work", "--until-idle"]).contains("from-release"));
    application.run_successfully(&["schedule", "to-release", "--at", PAST]);
    assert!(run_released(application, &["work", "--until-idle"], 0).contains("to-release"));
    assert_eq!(application.run_successfully(&["export"]), "");
}

fn release_reuses_keys_in_a_store_of_the_new_command(fixture: &Fixture) {
    let keys = ["cancelled", "finished", "replaced"];
    for key in keys {
        fixture.run_successfully(&["schedule", key, "--at", PAST, "--payload", "first"]);
    }
    // Each timer gets attempts and a last error from the new command, which must not reach its successor.
    assert_eq!(fixture.run_command(&["work", "--until-idle", "--max-attempts=1", "--", "false"]).status, Some(1));
    assert_eq!(run_released(fixture, &["cancel", "cancelled"], 0), "too-late\n");
    assert_eq!(run_released(fixture, &["retry", "finished"], 0), "revived\n");
    assert_eq!(parse_timers(&run_released(fixture, &["work", "--until-idle"], 0))["finished"]["payload"], "first");
    for (key, expected) in keys.into_iter().zip(["created\n", "created\n", "replaced\n"]) {
        assert_eq!(run_released(fixture, &["schedule", key, "--at", PAST, "--payload", "second"], 0), expected);
        let timer = fixture.run_json(&["get", key]);
        assert!(timer["state"] == "pending" && timer["attempts"] == 0 && timer["last_error"].is_null(), "{timer}");
    }

    let fired = parse_timers(&fixture.run_successfully(&["work", "--until-idle"]));
    assert_eq!(Vec::from_iter(fired.keys()), keys);
    assert!(fired.values().all(|timer| timer["payload"] == "second" && timer["attempt"] == 1), "{fired:?}");
    assert_eq!(run_released(fixture, &["export"], 0), "");
}
