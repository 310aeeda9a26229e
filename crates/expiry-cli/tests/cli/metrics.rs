//! The library's metrics, as Prometheus reads them.

use std::assert_matches;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use expiry::Timer;
use expiry_testkit::{Ports, Proxy};
use metrics_exporter_prometheus::PrometheusBuilder;
use rustix::process::Signal;

use crate::fixture::{BLOCKING_SCRIPT, FUTURE, Fixture, PAST, Process, test_on_each_backend, wait_until};

test_on_each_backend!(worker_counts_each_outcome);

struct MonitoredWorker {
    worker: Process,
    address: String,
    queue: String,
    _ports: Ports,
}

impl MonitoredWorker {
    fn spawn_worker(fixture: &Fixture, options: &[&str]) -> Self {
        let ports = Ports::reserve().unwrap();
        let address = format!("127.0.0.1:{}", ports.main);
        let worker = fixture.spawn_command("monitored", &[&["work", "--metrics", &address], options].concat());
        Self { worker, address, queue: fixture.queue().to_owned(), _ports: ports }
    }

    fn scrape_metrics(&self) -> String {
        let mut response = String::new();
        if let Ok(mut stream) = TcpStream::connect(&self.address) {
            stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
            stream.read_to_string(&mut response).unwrap();
        }
        response
    }

    fn read_metric(&self, name: &str) -> Option<f64> {
        parse_metric(&self.scrape_metrics(), name, &self.queue)
    }
}

fn parse_metric(response: &str, name: &str, queue: &str) -> Option<f64> {
    let series = format!("{name}{{queue=\"{queue}\"}} ");
    response.lines().find_map(|line| line.strip_prefix(&series)?.parse().ok())
}

fn worker_counts_each_outcome(fixture: &Fixture) {
    for key in ["good", "fine", "bad"] {
        fixture.run_successfully(&["schedule", key, "--in", "0s"]);
    }
    fixture.run_successfully(&["schedule", "stale", "--at", PAST]);
    let program = ["--", "sh", "-c", r#"[ "$EXPIRY_KEY" != bad ]"#];
    let monitored = MonitoredWorker::spawn_worker(
        fixture,
        &[&["--max-attempts=2", "--discard-if-later-than=1h"][..], &program].concat(),
    );
    wait_until("one timer is dead", || monitored.read_metric("expiry_dead_total") == Some(1.0));
    wait_until("two timers are done", || monitored.read_metric("expiry_done_total") == Some(2.0));
    for (name, count) in [
        ("expiry_retried_total", 1.0),
        ("expiry_discarded_total", 1.0),
        ("expiry_snoozed_total", 0.0),
        ("expiry_lost_leases_total", 0.0),
        ("expiry_failed_claims_total", 0.0),
        ("expiry_lateness_seconds_count", 3.0),
    ] {
        assert_eq!(monitored.read_metric(name), Some(count), "{name}");
    }
    let bucket = format!("expiry_lateness_seconds_bucket{{queue=\"{}\",le=\"300\"}} 3\n", fixture.queue());
    assert!(monitored.scrape_metrics().contains(&bucket));
}

#[test]
fn gauges_report_backlog() {
    let fixture = Fixture::with_sqlite();
    fixture.import_timers(5, PAST);
    fixture.write_file("dead.jsonl", format!(r#"{{"key":"d","deadline":"{FUTURE}","state":"dead"}}"#));
    fixture.run_successfully(&["import", "dead.jsonl"]);
    let monitored = MonitoredWorker::spawn_worker(&fixture, &["--concurrency=1", "--", "sh", "-c", BLOCKING_SCRIPT]);
    wait_until("the gauges are set", || monitored.read_metric("expiry_dead_timers") == Some(1.0));
    assert_matches!(monitored.read_metric("expiry_pending_timers"), Some(4.0 | 5.0));
    assert!(monitored.read_metric("expiry_oldest_due_seconds") > Some(86_400.0));
}

#[test]
fn frozen_worker_counts_lost_lease() {
    // Not on SQLite, where a frozen process may hold the one write lock.
    let fixture = Fixture::from_shared_server("REDIS");
    fixture.import_timers(1, PAST);
    let monitored = MonitoredWorker::spawn_worker(&fixture, &["--lease=2s", "--", "sh", "-c", BLOCKING_SCRIPT]);
    wait_until("the program starts", || fixture.resolve_path("started").exists());
    monitored.worker.send_signal(Signal::STOP);
    wait_until("another worker has finished the timer", || {
        !fixture.run_successfully(&["work", "--until-idle"]).is_empty()
    });
    fixture.write_file("go", "");
    monitored.worker.send_signal(Signal::CONT);
    wait_until("the lost lease is counted", || monitored.read_metric("expiry_lost_leases_total") == Some(1.0));
    assert_eq!(monitored.read_metric("expiry_done_total"), Some(0.0));
}

#[test]
fn worker_counts_failed_claims_and_recovers_after_outage() {
    let proxy = Proxy::start(&expiry_testkit::url("POSTGRES")).unwrap();
    let fixture = Fixture::from_url(&proxy.url());
    let monitored = MonitoredWorker::spawn_worker(&fixture, &[]);
    wait_until("the worker has connected", || monitored.read_metric("expiry_done_total").is_some());
    proxy.refuse();
    proxy.close_connections();
    wait_until("claims fail", || monitored.read_metric("expiry_failed_claims_total") > Some(0.0));
    proxy.clear_faults();
    fixture.import_timers(1, PAST);
    wait_until("the worker finishes a timer", || monitored.read_metric("expiry_done_total") == Some(1.0));
}

/// A worker never schedules or cancels, so these two counters are read from an in-process recorder.
#[tokio::test]
async fn write_counters_count_only_effective_writes() {
    let recorder = PrometheusBuilder::new().install_recorder().unwrap();
    for fixture in
        [Fixture::from_url("wheel://"), Fixture::from_shared_server("POSTGRES"), Fixture::from_shared_server("REDIS")]
    {
        let queue = expiry::connect(&fixture.url).await.unwrap();
        let timer = |key| Timer::after(key, Duration::from_hours(1));
        queue.schedule(timer("a")).await.unwrap();
        queue.schedule_many(vec![timer("a"), timer("b"), timer("b").keep_existing()]).await.unwrap();
        queue.cancel("a").await.unwrap();
        queue.cancel_many(vec!["a".into(), "b".into()]).await.unwrap();
        let counts = ["scheduled", "cancelled"]
            .map(|name| parse_metric(&recorder.render(), &format!("expiry_{name}_total"), fixture.queue()));
        assert_eq!(counts, [Some(3.0), Some(2.0)], "{queue:?}");
    }
}
