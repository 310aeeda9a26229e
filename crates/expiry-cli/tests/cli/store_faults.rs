//! `work` survives a transient error of its store.

use expiry_testkit::Proxy;

use crate::fixture::{BLOCKING_SCRIPT, Fixture, PAST, wait_until};

/// A queue with due timers, and its URL through a proxy.
fn create_proxied_queue(server: &str, timer_count: usize) -> (Fixture, Proxy, String) {
    let (fixture, proxy) = (Fixture::from_shared_server(server), Proxy::start(&expiry_testkit::url(server)).unwrap());
    fixture.import_timers(timer_count, PAST);
    let url = format!("{}?queue={}&timeout=2s", proxy.url(), fixture.queue());
    (fixture, proxy, url)
}

#[test]
fn work_retries_until_the_server_accepts_connections() {
    for server in ["POSTGRES", "MYSQL", "REDIS"] {
        let (fixture, proxy, url) = create_proxied_queue(server, 1);
        proxy.refuse();
        let mut worker = fixture.spawn_command("work", &["--url", &url, "work"]);
        wait_until("the failure is logged", || fixture.read_file("work.err").ends_with('\n'));
        assert!(fixture.read_file("work.err").contains("retrying"), "{}", fixture.read_file("work.err"));
        proxy.clear_faults();
        wait_until("the timer fires", || fixture.read_file("work.out").contains("t0"));
        assert_eq!(worker.terminate_and_wait(), Some(0));
    }
}

#[test]
fn connection_retries_end_at_a_signal_or_the_until_idle_timeout() {
    let (fixture, proxy, url) = create_proxied_queue("REDIS", 1);
    proxy.refuse();
    let mut one_shot = fixture.spawn_command("one-shot", &["--url", &url, "work", "--until-idle"]);
    let mut service = fixture.spawn_command("service", &["--url", &url, "work"]);
    assert_eq!(one_shot.wait_for_exit(), Some(1));
    assert!(fixture.read_file("one-shot.err").contains("retrying"));
    wait_until("the failure is logged", || fixture.read_file("service.err").contains("retrying"));
    assert_eq!(service.terminate_and_wait(), Some(0));
}

#[test]
fn failed_worker_releases_the_timers_of_a_lost_claim() {
    let (fixture, proxy, url) = create_proxied_queue("REDIS", 2);
    let arguments =
        ["--url", &url, "work", "--until-idle", "--concurrency=1", "--lease=1h", "--", "sh", "-c", BLOCKING_SCRIPT];
    let mut worker = fixture.spawn_command("work", &arguments);
    wait_until("the first program starts", || fixture.resolve_path("started").exists());
    proxy.lose_replies();
    fixture.write_file("go", "");
    wait_until("the second timer is claimed", || fixture.run_json(&["get", "t1"])["claimed"] == true);
    // By the settlement's second timeout the claim has failed, and the worker is waiting to record its last outcome.
    wait_until("the settlement fails twice", || fixture.read_file("work.err").contains("failures=2"));
    proxy.clear_faults();
    assert_eq!(worker.wait_for_exit(), Some(1), "{}", fixture.read_file("work.err"));
    let timer = fixture.run_json(&["get", "t1"]);
    assert!(timer["state"] == "pending" && timer["attempts"] == 0, "{timer}");
}
