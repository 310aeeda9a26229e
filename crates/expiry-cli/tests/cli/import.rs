//! `import` reports the result of every line.

use std::io::Write;
use std::process::Stdio;

use expiry_testkit::Proxy;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::fixture::{FUTURE, Fixture, PAST, build_timer_lines, test_on_each_backend, wait_until};

test_on_each_backend!(import_keeps_existing_timers_without_replace_flag);

fn import_keeps_existing_timers_without_replace_flag(fixture: &Fixture) {
    fixture.run_successfully(&["schedule", "t0", "--at", PAST]);
    fixture.write_file("in.jsonl", build_timer_lines(0..2, FUTURE) + &build_timer_lines(1..2, PAST));
    let deadlines = || ["t0", "t1"].map(|key| fixture.run_json(&["get", key])["deadline"].clone());

    assert_eq!(
        fixture.run_successfully(&["import", "in.jsonl"]),
        "imported 1 of 3: 1 created, 2 kept as they were (--replace overwrites)\n"
    );
    assert_eq!(deadlines(), [PAST, FUTURE]);
    assert_eq!(fixture.run_successfully(&["import", "in.jsonl", "--replace"]), "imported 3 of 3: 3 replaced\n");
    assert_eq!(deadlines(), [FUTURE, PAST]);
}

#[test]
fn import_reports_each_invalid_line_and_imports_valid_lines() {
    let build_line_with = |fields: &str| format!(r#"{{"key":"k","deadline":"{FUTURE}",{fields}}}"#).into_bytes();
    let invalid_lines: [(Vec<u8>, &str); 16] = [
        (b"k,secret".into(), "expected a JSON object"),
        (br#"["k","secret"]"#.into(), "jq -c"),
        (br#"{"key":"k","payload":"secret"#.into(), "truncated"),
        (br#"{"key":"k"}"#.into(), "`deadline` is missing"),
        (br#"{"key":"k","deadline":"2030-06-01T12:00:00"}"#.into(), "no offset"),
        (br#"{"key":"k","deadline":1906545600}"#.into(), "RFC 3339"),
        (br#"{"key":"","deadline":"2030-06-01T12:00:00Z"}"#.into(), "key is empty"),
        (b"{\"key\":\"caf\xe9\"}".into(), "not UTF-8"),
        (build_line_with(r#""paylod":"secret""#), "unknown field `paylod`"),
        (build_line_with(r#""key":"again""#), "duplicate field"),
        (build_line_with(r#""payload_base64":"secret!""#), "base64"),
        (build_line_with(r#""payload":"secret","payload_base64":"AA==""#), "not both"),
        (build_line_with(r#""state":"done""#), "unknown state"),
        (build_line_with(r#""attempts":-1"#), "non-negative integer"),
        (build_line_with(&format!(r#""payload":"{}""#, "secret".repeat(50_000))), "256 KiB"),
        (build_line_with(&format!(r#""payload":"{}""#, "secret".repeat(500_000))), "2 MiB"),
    ];
    let fixture = Fixture::with_sqlite();
    let line_groups = invalid_lines.iter().enumerate().map(|(index, (line, _))| {
        [line, &b"\n\n"[..], build_timer_lines(index..index + 1, FUTURE).as_bytes()].concat()
    });
    fixture.write_file("in.jsonl", line_groups.flatten().collect::<Vec<_>>());

    let result = fixture.run_command(&["import", "in.jsonl"]);
    assert_eq!((result.status, &*result.stdout), (Some(1), "imported 16 of 32: 16 created, 16 rejected\n"));
    assert_eq!(result.stderr.lines().count(), invalid_lines.len());
    for (index, (report, (_, cause))) in result.stderr.lines().zip(&invalid_lines).enumerate() {
        assert!(report.starts_with(&format!("line {}: ", 3 * index + 1)) && report.contains(cause), "{report}");
        assert!(!report.contains("secret"), "{report}");
    }
    assert_eq!(fixture.run_json(&["stats"])["pending"], 16);
}

#[test]
fn import_accepts_alternative_encodings_and_value_formats() {
    let canonical_line =
        r#"{"key":"42","deadline":"2999-01-01T00:00:00Z","payload":"{\"é\": 1.50}","state":"dead","attempts":3}"#;
    let noncanonical_line = r#"{"attempts":3.0,"state":"Dead","key":42,"payload":{"é": 1.50},"last_error":null,"deadline":"2999-01-01 01:00:00+01"}"#;
    let utf16 = format!("\u{feff}{canonical_line}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for file in [
        canonical_line.into(),
        format!("\u{feff}{canonical_line}\r\n\r\n").into_bytes(),
        utf16,
        noncanonical_line.into(),
    ] {
        let fixture = Fixture::with_sqlite();
        fixture.write_file("in.jsonl", file);
        fixture.run_successfully(&["import", "in.jsonl"]);
        assert_eq!(
            fixture.run_json(&["export"]),
            json!({"key": "42", "deadline": FUTURE, "payload": r#"{"é": 1.50}"#, "state": "dead", "attempts": 3, "claimed": true})
        );
    }
}

#[test]
fn import_streams_slow_input_and_prints_summary_on_signal() {
    let fixture = Fixture::with_sqlite();
    fixture.import_timers(0, FUTURE);
    let mut import =
        fixture.spawn_command_with("import", &["import", "-"], |command| _ = command.stdin(Stdio::piped()));
    write!(import.0.stdin.as_ref().unwrap(), "{}{{\"key\":", build_timer_lines(0..3, FUTURE)).unwrap();
    wait_until("the complete lines are imported", || fixture.run_json(&["stats"])["pending"] == 3);
    import.send_signal(Signal::INT);
    assert_eq!(import.wait_for_exit(), Some(1));
    assert_eq!(fixture.read_file("import.out"), "imported 3 of 3: 3 created; nothing after line 3 was imported\n");
}

#[test]
fn import_reports_lost_response_as_unknown_and_completes_on_rerun() {
    let fixture = Fixture::from_shared_server("REDIS");
    let proxy = Proxy::start(&expiry_testkit::url("REDIS")).unwrap();
    let url = format!("{}?queue={}&timeout=3s", proxy.url(), fixture.queue());
    let args = ["--url", &url, "--json", "import", "-"];
    let mut import = fixture.spawn_command_with("import", &args, |command| _ = command.stdin(Stdio::piped()));
    let mut stdin = import.0.stdin.take().unwrap();
    // The report of an invalid line shows that the previous write has received its response.
    stdin.write_all(build_timer_lines(0..10, FUTURE).as_bytes()).unwrap();
    wait_until("ten timers are imported", || fixture.run_json(&["stats"])["pending"] == 10);
    stdin.write_all(b"bad\n").unwrap();
    wait_until("line 11 is read", || fixture.read_file("import.err").contains("line 11"));

    proxy.lose_replies();
    stdin.write_all(build_timer_lines(10..15, FUTURE).as_bytes()).unwrap();
    assert_eq!(import.wait_for_exit(), Some(1));
    assert_eq!(
        serde_json::from_str::<Value>(&fixture.read_file("import.out")).unwrap(),
        json!({"created": 10, "replaced": 0, "recorded": 0, "kept": 0, "rejected": 1, "failed": 0, "unknown": 5,
               "lines_read": 16, "complete": false})
    );
    assert!(fixture.read_file("import.err").contains("lines 12 to 16: "), "{}", fixture.read_file("import.err"));

    fixture.import_timers(20, FUTURE);
    assert_eq!(fixture.run_json(&["stats"])["pending"], 20);
}
