use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use expiry_core::{ErrorKind, Scheduled, Timer};
use expiry_testkit::{Certificates, Proxy, Server};
use futures_util::future::join_all;

use super::{KIND, TestDatabase, build_tls_options};
use crate::support::{Deliveries, HOUR, connect, from_millis, wait_until, with_option};

/// Over TLS, since starting a second private server for that would take as long again.
#[tokio::test]
async fn server_restart_under_load_loses_no_acknowledged_timer() {
    let certificates = Certificates::generate().unwrap();
    let server = certificates.configure_server_tls(Server::builder(KIND)).start().unwrap();
    let untrusted_certificates = Certificates::generate().unwrap();
    let untrusted =
        connect(&with_option(&server.url(), &build_tls_options(&untrusted_certificates.ca_path()))).await.unwrap_err();
    assert!(untrusted.to_string().contains("certificate"), "{untrusted:?}");

    let timers = connect(&with_option(&server.url(), &build_tls_options(&certificates.ca_path()))).await.unwrap();
    let mut deliveries = Deliveries::start_worker(timers.clone());
    let (acknowledged, failed, is_finished) = (AtomicUsize::new(0), AtomicUsize::new(0), AtomicBool::new(false));
    let caller = async |caller: usize| {
        let mut keys = Vec::new();
        for number in (0..).take_while(|_| !is_finished.load(Ordering::SeqCst)) {
            let key = format!("{caller}:{number}");
            let result = timers.schedule(Timer::after(&key, from_millis(300))).await;
            assert!(!result.as_ref().is_err_and(|error| error.is_permanent()), "{result:?}");
            if result.is_ok() { &acknowledged } else { &failed }.fetch_add(1, Ordering::SeqCst);
            keys.extend(result.ok().map(|_| key));
            tokio::time::sleep(from_millis(5)).await;
        }
        keys
    };
    let restart = async {
        let more_are_acknowledged = async || {
            let target_count = acknowledged.load(Ordering::SeqCst) + 1000;
            wait_until("callers make progress", async || acknowledged.load(Ordering::SeqCst) >= target_count).await;
        };
        more_are_acknowledged().await;
        let mut server = server;
        let restarted = tokio::task::spawn_blocking(move || {
            server.kill();
            server.restart().map(|()| server)
        });
        let server = restarted.await.unwrap().unwrap();
        more_are_acknowledged().await;
        is_finished.store(true, Ordering::SeqCst);
        server
    };
    let (keys, _server) = tokio::join!(join_all((0..16).map(caller)), restart);

    assert!(failed.load(Ordering::SeqCst) > 0, "no call failed during the outage");
    let mut missing: HashSet<_> = keys.into_iter().flatten().collect();
    while !missing.is_empty() {
        missing.remove(deliveries.next().await.key.as_str());
    }
}

#[tokio::test]
async fn write_error_is_outcome_unknown_if_response_is_lost_and_unavailable_if_unsent() {
    let database = TestDatabase::new().await;
    let proxy = Proxy::start(&database.url).unwrap();
    connect(&database.url).await.unwrap();
    let timers = connect(&proxy.url()).await.unwrap();
    timers.schedule(Timer::after("warm", HOUR)).await.unwrap();

    proxy.lose_replies();
    assert_eq!(
        timers.schedule(Timer::after("unacknowledged", HOUR)).await.unwrap_err().kind(),
        ErrorKind::OutcomeUnknown
    );
    proxy.refuse();
    assert_eq!(timers.schedule(Timer::after("unsent", HOUR)).await.unwrap_err().kind(), ErrorKind::Unavailable);
    proxy.clear_faults();
    assert_eq!(timers.get("unsent").await.unwrap(), None);
}

#[tokio::test]
async fn schedule_many_during_outage_returns_error_with_each_result() {
    let database = TestDatabase::new().await;
    let proxy = Proxy::start(&database.url).unwrap();
    let timers = connect(&proxy.url()).await.unwrap();
    let create_timers = || ["a", "b", "c"].map(|key| Timer::after(key, HOUR)).into();
    proxy.refuse();
    // This read discards the idle connections, on which a write's outcome would be unknown.
    timers.get("a").await.unwrap_err();

    let error = timers.schedule_many(create_timers()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    let kinds: Vec<_> = error.results().iter().map(|result| result.as_ref().unwrap_err().kind()).collect();
    assert_eq!(kinds, [ErrorKind::Unavailable; 3]);
    assert!(std::error::Error::source(&error).is_some_and(|source| source.is::<sqlx::Error>()), "{error:?}");
    proxy.clear_faults();
    assert_eq!(timers.schedule_many(create_timers()).await.unwrap(), [Scheduled::Created; 3]);
}
