//! The helpers beside the `dyn` trait, and the tools for an application's tests.

use std::assert_matches;
use std::time::{Duration, UNIX_EPOCH};

use expiry::testing::{FailingScheduler, Operation, set_paused_clock};
use expiry::{
    Deadline, Error, ErrorKind, Expired, ExpirySchedulerExt, HandlerError, HandlerOutcome, Interruption, ListQuery,
    State, Timer, Worker,
};
use futures_util::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::fixture::{RunningWorker, create_backlog};

/// 2027-03-01T00:00:00Z
const MARCH_SECONDS: i64 = 1_803_859_200;

#[test]
fn chrono_time_and_jiff_values_convert_to_same_deadlines() {
    // Each time is one nanosecond past the second, and rounds up.
    let expected = Deadline::at(UNIX_EPOCH + Duration::from_millis(MARCH_SECONDS as u64 * 1000 + 1));
    let (nanos, timestamp) =
        (i128::from(MARCH_SECONDS) * 1_000_000_000 + 1, jiff::Timestamp::new(MARCH_SECONDS, 1).unwrap());
    let deadlines: [Deadline; _] = [
        chrono::DateTime::parse_from_rfc3339("2027-03-01T08:00:00.000000001+08:00").unwrap().into(),
        time::OffsetDateTime::from_unix_timestamp_nanos(nanos).unwrap().into(),
        time::UtcDateTime::from_unix_timestamp_nanos(nanos).unwrap().into(),
        timestamp.into(),
        timestamp.to_zoned_datetime(jiff::tz::TimeZone::UTC).into(),
    ];
    assert_eq!(deadlines, [expected; 5]);
    assert_eq!(Timer::new("order", jiff::Timestamp::MIN).deadline, Deadline::at(UNIX_EPOCH));

    for (minutes, expected) in [(30, Duration::from_mins(30)), (-30, Duration::ZERO)] {
        let delays: [Deadline; _] = [
            chrono::TimeDelta::minutes(minutes).into(),
            time::Duration::minutes(minutes).into(),
            jiff::SignedDuration::from_mins(minutes).into(),
        ];
        assert_eq!(delays, [Deadline::after(expected); 3]);
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Reminder {
    meeting_id: u32,
}

#[tokio::test(start_paused = true)]
async fn invalid_json_payload_goes_dead_with_reason_and_no_payload_text() {
    let queue = create_backlog(0).await;
    let create_timer = |key: &str| Timer::after(key, Duration::ZERO);
    let cases = [
        (r#"{"meeting_id": "secret, expected x"}"#, "expected u32 at line 1 column 35"),
        (r#"{"secret": 1}"#, "missing field `meeting_id`"),
        ("secret", "expected value at line 1 column 1"),
    ];
    queue.schedule(create_timer("valid").json_payload(&Reminder { meeting_id: 7 }).unwrap()).await.unwrap();
    queue.schedule_many_from(cases.map(|(payload, reason)| create_timer(reason).payload(payload))).await.unwrap();
    assert_eq!(
        queue.get("valid").await.unwrap().unwrap().parse_json::<Reminder>().unwrap(),
        Reminder { meeting_id: 7 }
    );

    let handler = async |expired: Expired| {
        assert_eq!(expired.parse_json::<Reminder>()?.meeting_id, 7);
        Ok(())
    };
    assert_eq!(Worker::new(queue.clone()).run_until_idle(handler).await.unwrap().done, 1);
    for (_, reason) in cases {
        let timer = queue.get(reason).await.unwrap().unwrap();
        let error = timer.last_error.unwrap();
        assert_eq!((timer.state, timer.attempts), (State::Dead, 1));
        assert!(error.contains("Reminder") && error.contains(reason) && !error.contains("secret"), "{error}");
    }
}

#[test]
fn parse_json_omits_text_of_custom_error() {
    #[derive(Debug)]
    struct Address;

    impl<'de> Deserialize<'de> for Address {
        fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            let text = String::deserialize(deserializer)?;
            Err(serde::de::Error::custom(format_args!("invalid address, expected an @ in {text}")))
        }
    }

    let mut expired = Expired::new("meeting:7");
    expired.payload = r#""secret""#.into();
    let error = expired.parse_json::<Address>().unwrap_err().to_string();
    assert!(error.contains("invalid value") && !error.contains("secret"), "{error}");
}

#[tokio::test]
async fn list_stream_reads_every_page_and_ends_after_error() {
    let queue = FailingScheduler::new(create_backlog(250).await);
    let query = ListQuery { prefix: "order:1".into(), limit: 7, ..ListQuery::default() };
    assert_eq!(queue.list_stream(query.clone()).try_collect::<Vec<_>>().await.unwrap().len(), 111);
    queue.fail_always(Operation::Read, Error::unavailable("connection refused"));
    assert_matches!(queue.list_stream(query).collect::<Vec<_>>().await[..], [Err(_)]);
}

#[tokio::test(start_paused = true)]
async fn paused_clock_advances_from_fixed_date() {
    let date = UNIX_EPOCH + Duration::from_secs(MARCH_SECONDS as u64);
    set_paused_clock(date).unwrap();
    let queue = create_backlog(0).await;
    queue.schedule(Timer::at("coupon", date + Duration::from_hours(1))).await.unwrap();
    sleep(Duration::from_mins(20)).await;
    assert_eq!(expiry::now(), date + Duration::from_mins(20));
    assert_eq!(queue.get("coupon").await.unwrap().unwrap().remaining_time(), Duration::from_mins(40));
}

#[tokio::test]
async fn set_paused_clock_rejects_running_clock() {
    assert_eq!(set_paused_clock(UNIX_EPOCH).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn handler_error_exposes_its_outcome() {
    let delay = Duration::from_mins(5);
    assert_eq!(HandlerError::snooze(delay).outcome(), &HandlerOutcome::Snooze(delay.into()));
    assert_eq!(HandlerError::fatal("unknown order").outcome(), &HandlerOutcome::Fatal("unknown order".into()));
    assert_eq!(HandlerError::from("declined").outcome(), &HandlerOutcome::Retry("declined".into()));
}

#[tokio::test(start_paused = true)]
async fn check_interruption_reports_cancel_and_end_of_run() {
    let (queue, (sender, mut receiver)) = (create_backlog(1).await, tokio::sync::mpsc::unbounded_channel());
    let handler = expiry::with_state(sender, async |sender, expired: Expired| {
        while expired.check_interruption().is_none() {
            sleep(Duration::from_millis(100)).await;
        }
        Ok(sender.send((expired.check_interruption(), expired))?)
    });
    let _worker = RunningWorker::with_handler(Worker::new(queue.clone()), handler);
    sleep(Duration::from_secs(1)).await;
    assert!(receiver.is_empty());
    queue.cancel("order:0").await.unwrap();
    sleep(Duration::from_millis(400)).await;
    let (interruption, expired) = receiver.try_recv().unwrap();
    assert_eq!(interruption, Some(Interruption::Cancelled));
    assert_eq!(expired.wait_for_interruption().await, Interruption::LeaseLost);
}
