//! Only `schedule`, `import` and `work` create a queue, and `migrate` creates only tables.

use serde_json::json;

use crate::fixture::{FUTURE, Fixture, test_on_each_backend};
use crate::test_database::TestDatabase;

test_on_each_backend!(commands_report_a_missing_queue_and_do_not_create_it);

fn commands_report_a_missing_queue_and_do_not_create_it(fixture: &Fixture) {
    fixture.import_timers(1, FUTURE);
    let url = format!("{}-typo&create=true&migrate=true", fixture.url);
    let run_command = |arguments: &[&str]| fixture.run_command(&[&["--url", &url], arguments].concat());
    let message = format!("queue \"{}-typo\" does not exist", fixture.queue());
    assert_eq!(run_command(&["migrate"]).status, Some(0));

    for (arguments, expected_output) in [
        (&["cancel", "t0"][..], "not-found\n"),
        (&["cancel", "t0", "t1"], "not-found  t0\nnot-found  t1\n"),
        (&["--json", "reschedule", "t0", "--in", "1h"], "{\"key\":\"t0\",\"result\":\"not-found\"}\n"),
        (&["retry", "t0"], "not-found\n"),
        (&["retry", "--all"], ""),
    ] {
        let result = run_command(arguments);
        assert_eq!((result.status, &*result.stdout), (Some(0), expected_output), "{arguments:?}: {result:?}");
        assert!(
            result.stderr.starts_with("warning: ") && result.stderr.contains(&message),
            "{arguments:?}: {result:?}"
        );
    }
    for arguments in [&["get", "t0"][..], &["list"], &["stats"], &["export"]] {
        let result = run_command(arguments);
        assert!(result.status == Some(1) && result.stderr.contains(&message), "{arguments:?}: {result:?}");
    }
    let result = run_command(&["doctor"]);
    assert!(result.status == Some(1) && result.stdout.starts_with("problem"), "{result:?}");
    assert!(result.stdout.contains(&message) && result.stdout.contains("--queue"), "{result:?}");
}

#[test]
fn only_migrate_creates_missing_tables_without_a_queue() {
    let (databases, sqlite) = (["POSTGRES", "MYSQL"].map(TestDatabase::create), Fixture::with_sqlite());
    sqlite.write_file("timers.db", "");
    for fixture in databases.iter().map(|database| Fixture::from_url(&database.url)).chain([sqlite]) {
        let url = format!("{}&create=true&migrate=true", fixture.url);
        for arguments in [&["cancel", "a"][..], &["stats"], &["doctor"]] {
            let result = fixture.run_command(&[&["--url", &url], arguments].concat());
            let output = format!("{}{}", result.stdout, result.stderr);
            assert!(result.status == Some(1) && output.contains("`expiry migrate`"), "{arguments:?}: {result:?}");
        }
        let output = fixture.run_successfully(&["migrate"]);
        let version: u32 = output.strip_prefix("created the schema at version ").unwrap().trim().parse().unwrap();
        assert_eq!(fixture.run_json(&["migrate"]), json!({"previous_version": version, "version": version}));
        assert!(fixture.run_command(&["stats"]).stderr.contains("does not exist"));
    }
}

#[test]
fn migrate_reports_version_1_on_a_store_without_a_schema() {
    assert_eq!(Fixture::from_shared_server("REDIS").run_successfully(&["migrate"]), "already at version 1\n");
}
