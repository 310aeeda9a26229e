//! Each error is reported promptly, on one line, and without the password.

use std::net::TcpListener;
use std::time::{Duration, Instant};

use expiry_testkit::Ports;

use crate::fixture::Fixture;

const PASSWORD: &str = "hunter2";

#[track_caller]
fn assert_one_line_error(fixture: &Fixture, args: &[&str], status: i32, cause: &str) {
    let started_at = Instant::now();
    let result = fixture.run_command(args);
    assert!(started_at.elapsed() < Duration::from_secs(10), "{args:?} took {:?}", started_at.elapsed());
    assert_eq!(
        (result.status, &*result.stdout, result.stderr.lines().count()),
        (Some(status), "", 1),
        "{args:?}: {result:?}"
    );
    assert!(result.stderr.starts_with("error: ") && result.stderr.contains(cause), "{args:?}: {result:?}");
    assert!(!result.stderr.contains(PASSWORD), "{args:?}: {result:?}");
}

fn build_server_urls(port: u16) -> [String; 3] {
    ["postgres", "mysql", "redis"].map(|scheme| format!("{scheme}://app:{PASSWORD}@127.0.0.1:{port}/0"))
}

#[test]
fn invalid_url_is_reported_as_usage_error() {
    let (fixture, ports) = (Fixture::with_sqlite(), Ports::reserve().unwrap());
    let host = format!("127.0.0.1:{}", ports.main);
    for (url, cause) in [
        (format!("app:{PASSWORD}@{host}"), "must begin with a scheme"),
        (format!("postgress://app:{PASSWORD}@{host}/shop"), "unknown URL scheme"),
        (format!("postgres://app:{PASSWORD}@{host}/shop?qeue=a"), "qeue"),
        (format!("postgres://app:{PASSWORD}@{host}x/shop"), "port"),
        (format!("postgres://app:{PASSWORD}?{PASSWORD}@{host}/shop"), "%3F"),
        (format!("postgres://app:{PASSWORD}/shop"), "port"),
        (format!("postgres://app@{host}/shop?password=a&{PASSWORD}"), "%26"),
        (format!("redis://app:{PASSWORD}@{host}?queue=a+b"), "queue name"),
        (String::new(), "must begin with a scheme"),
    ] {
        assert_one_line_error(&fixture, &["--url", &url, "stats"], 2, cause);
    }
    assert_one_line_error(&fixture, &["import", &format!("postgres://app:{PASSWORD}@{host}/shop")], 2, "--url");
}

#[test]
fn refused_connection_is_reported_with_address() {
    let (fixture, ports) = (Fixture::with_sqlite(), Ports::reserve().unwrap());
    for url in build_server_urls(ports.main) {
        for command in ["stats", "doctor"] {
            assert_one_line_error(&fixture, &["--url", &url, command], 1, &format!("127.0.0.1:{}", ports.main));
        }
    }
}

#[test]
fn unresponsive_server_is_reported_with_address() {
    let (fixture, listener) = (&Fixture::with_sqlite(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = listener.local_addr().unwrap();
    std::thread::scope(|threads| {
        for url in build_server_urls(address.port()) {
            threads.spawn(move || assert_one_line_error(fixture, &["--url", &url, "stats"], 1, &address.to_string()));
        }
    });
}

#[test]
fn incorrect_password_is_reported_without_its_value() {
    let url = expiry_testkit::url("POSTGRES");
    let url = format!("postgres://postgres:{PASSWORD}@{}", url.rsplit('@').next().unwrap());
    assert_one_line_error(&Fixture::from_url(&url), &["stats"], 1, "password");
}

#[test]
fn non_database_file_is_reported_and_left_unchanged() {
    let (fixture, text) = (Fixture::with_sqlite(), "order,deadline\n".repeat(100));
    fixture.write_file("timers.db", &text);
    assert_one_line_error(&fixture, &["stats"], 1, "not a database");
    assert_one_line_error(&fixture, &["schedule", "a", "--in", "1h"], 1, "timers.db");
    assert_eq!(fixture.read_file("timers.db"), text);
}

#[test]
fn invalid_argument_is_reported_as_usage_error() {
    let fixture = Fixture::with_sqlite();
    assert_one_line_error(&fixture, &["schedule", "a", "--at", "2030-06-01T12:00:00"], 2, "no offset");
    assert_one_line_error(&fixture, &["schedule", "a", "--in", "30"], 2, "such as 250ms");
    assert_one_line_error(&fixture, &["schedule", "a", "--in", "-5m"], 2, "such as 250ms");
    assert_one_line_error(&fixture, &["schedule", "a", "--in", "5000000d"], 2, "year 9999");
    assert_one_line_error(&fixture, &["schedule", "", "--in", "1h"], 2, "key is empty");
    assert_one_line_error(&fixture, &["--queue", "a&b", "stats"], 2, "queue name");
    assert_one_line_error(&fixture, &["work", "--", "./missing"], 2, "not an executable");
    assert!(!fixture.resolve_path("timers.db").exists());
    assert_one_line_error(&fixture, &["work", "--lease", "0s"], 2, "lease");
}

#[test]
fn help_and_usage_omit_password() {
    let ports = Ports::reserve().unwrap();
    let [url, ..] = build_server_urls(ports.main);
    let fixture = Fixture::from_url(&url);
    for args in [&["--help"][..], &[], &[&url, "stats"], &["stats", &url], &["stats", &format!("--json={url}")]] {
        let result = fixture.run_command(args);
        let output = result.stdout + &result.stderr;
        assert!(output.contains("Usage") && !output.contains(PASSWORD), "{args:?}: {output}");
    }
}
