//! `export` and `import` transfer timers between stores unchanged.

use std::process::Stdio;

use base64::prelude::{BASE64_STANDARD, Engine};
use expiry::Timer;
use expiry_testkit::{Kind, Server};
use serde_json::Value;

use crate::fixture::{Fixture, run_to_completion, sort_lines};

#[test]
fn export_and_import_preserve_timers_across_stores() {
    assert_transfer_preserves_timers(
        5000,
        &[
            Fixture::with_sqlite(),
            Fixture::from_shared_server("POSTGRES"),
            Fixture::from_shared_server("REDIS"),
            Fixture::from_shared_server("MYSQL"),
        ],
    );
}

#[test]
#[ignore = "takes minutes without --release"]
fn export_and_import_preserve_million_timers() {
    let servers = [Kind::Postgres, Kind::Redis].map(|kind| Server::start(kind).unwrap());
    assert_transfer_preserves_timers(
        1_000_000,
        &[Fixture::with_sqlite(), Fixture::from_url(&servers[0].url()), Fixture::from_url(&servers[1].url())],
    );
}

fn assert_transfer_preserves_timers(count: usize, stores: &[Fixture]) {
    let mut rng = fastrand::Rng::with_seed(7);
    let original: String = (0..count).map(|number| generate_line(number, &mut rng)).collect();
    let summary = format!("imported {count} of {count}: {count} created\n");
    stores[0].write_file("in.jsonl", &original);
    assert_eq!(stores[0].run_successfully(&["import", "in.jsonl"]), summary);

    for (source, target) in stores.iter().zip(&stores[1..]) {
        let mut export = source.spawn_command_with("export", &["export"], |command| _ = command.stdout(Stdio::piped()));
        let import = run_to_completion(target.build_command(&["import", "-"]).stdin(export.0.stdout.take().unwrap()));
        assert_eq!((export.wait_for_exit(), import.status, &import.stdout), (Some(0), Some(0), &summary), "{import:?}");
    }

    let original = sort_lines(&original);
    for store in stores {
        assert_eq!(store.run_json(&["stats"])["dead"], count.div_ceil(10));
        let exported = store.run_successfully(&["export"]);
        let exported = sort_lines(&exported);
        assert_eq!(exported.iter().zip(&original).find(|(actual, expected)| actual != expected), None, "{}", store.url);
        assert_eq!(exported.len(), count);
    }
}

/// Generates a line in `export`'s format. Of every ten timers, one is dead, one awaits a retry and one has a binary
/// payload.
fn generate_line(number: usize, rng: &mut fastrand::Rng) -> String {
    let key = Value::from(match number {
        0 => "é".repeat(256),
        _ if number.is_multiple_of(7) => format!("'\"\\%_*\n\x1b 订单 {number} "),
        _ => format!("order:{:012}", number as u64 * 2_654_435_761 % 1_000_000_000_000),
    });
    let deadline = match number {
        0 | 1 => "9999-12-31T23:59:59.999Z".to_owned(),
        2 | 10 => "1970-01-01T00:00:00.000Z".to_owned(),
        _ => format!("{}-02-28T{:02}:59:07.{:03}Z", rng.u32(1970..=9999), rng.u32(..24), rng.u32(..1000)),
    };
    let payload = match number {
        3 => format!(r#""payload":{}"#, Value::from("\0".repeat(Timer::MAX_PAYLOAD_BYTES))),
        _ if number % 10 == 5 => {
            let bytes: Vec<_> = (0..rng.usize(..64)).map(|_| rng.u8(..)).chain([0xff]).collect();
            format!(r#""payload_base64":"{}""#, BASE64_STANDARD.encode(bytes))
        }
        _ => format!(r#""payload":"{}""#, (0..rng.usize(..128)).map(|_| rng.alphanumeric()).collect::<String>()),
    };
    let history = match number % 10 {
        0 => r#""state":"dead","attempts":25,"claimed":true,"last_error":"no \"stock\"\nleft""#,
        1 => r#""state":"pending","attempts":2,"claimed":true,"last_error":"timed out""#,
        2 => r#""state":"pending","attempts":0,"claimed":true"#,
        _ => r#""state":"pending","attempts":0"#,
    };
    format!("{{\"key\":{key},\"deadline\":\"{deadline}\",{payload},{history}}}\n")
}
