//! The shop, over HTTP.

mod fixture;
mod race;

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tempfile::tempdir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use self::fixture::{Client, Fixture};

const HALF_HOUR: Duration = Duration::from_mins(30);

/// The new order's path, and the order.
async fn place_order(client: Client, quantity: i64) -> (String, Value) {
    let order = client.post_json("/orders", json!({ "item": "teapot", "quantity": quantity })).await;
    (format!("/orders/{}", order["id"]), order)
}

fn parse_pay_by(order: &Value) -> Timestamp {
    order["pay_by"].as_str().unwrap().parse().unwrap()
}

fn is_closed(order: &Value) -> bool {
    order["status"] == "closed"
}

#[tokio::test]
async fn payment_keeps_stock_reserved_and_cancels_timer() {
    let directory = tempdir().unwrap();
    let fixture = Fixture::start_shop(directory.path(), None, HALF_HOUR).await;
    let client = fixture.client;
    client.post_json("/stock/teapot", json!({ "quantity": 3 })).await;
    let (order, placed) = place_order(client, 2).await;
    assert_eq!(
        fixture.shop.timeouts.0.get("order:1").await.unwrap().unwrap().deadline,
        std::time::SystemTime::try_from(parse_pay_by(&placed)).unwrap()
    );
    assert_eq!(client.send_request("POST", "/orders", json!({ "item": "teapot", "quantity": 2 })).await.0, 409);

    for _ in 0..2 {
        assert_eq!(client.post_json(&format!("{order}/pay"), Value::Null).await["status"], "paid");
    }
    assert_eq!(fixture.shop.timeouts.0.get("order:1").await.unwrap(), None);
    assert_eq!(client.post_without_body(&format!("{order}/extend")).await, 409);
    assert_eq!(client.post_without_body("/orders/2/pay").await, 404);
    assert_eq!(client.get("/stock/teapot").await["quantity"], 1);
    fixture.shut_down().await;
}

#[tokio::test]
async fn extended_order_closes_at_new_deadline_and_late_payment_is_refunded() {
    let directory = tempdir().unwrap();
    let fixture = Fixture::start_shop(directory.path(), None, Duration::from_secs(4)).await;
    let client = fixture.client;
    client.post_json("/stock/teapot", json!({ "quantity": 3 })).await;
    let (order, placed) = place_order(client, 2).await;
    let extended = client.post_json(&format!("{order}/extend"), Value::Null).await;
    assert_eq!(parse_pay_by(&extended), parse_pay_by(&placed) + Duration::from_secs(4));
    assert_eq!(client.post_without_body(&format!("{order}/extend")).await, 409);

    client.poll_until(&order, is_closed).await;
    assert!(Timestamp::now() >= parse_pay_by(&extended));
    assert_eq!(client.post_without_body(&format!("{order}/pay")).await, 409);
    assert_eq!(client.get(&order).await["refund_due"], true);
    assert_eq!(client.get("/stock/teapot").await["quantity"], 3);
    fixture.shut_down().await;
}

#[tokio::test]
async fn reminder_fires_in_time_zone_of_meeting() {
    let directory = tempdir().unwrap();
    let fixture = Fixture::start_shop(directory.path(), None, HALF_HOUR).await;
    let client = fixture.client;
    let meeting =
        |date: &str, time: &str, zone| json!({ "title": "Fitting", "date": date, "time": time, "zone": zone });

    // New York's clocks go from 02:00 to 03:00 that night.
    let future_meeting = client.post_json("/meetings", meeting("2100-03-14", "03:05", "America/New_York")).await;
    assert_eq!(future_meeting["remind_at"], "2100-03-14T06:50:00Z");
    for (date, zone) in [("2100-03-14", "America/New_York"), ("2100-03-14", "Mars/Base"), ("2020-01-01", "UTC")] {
        assert_eq!(
            client.send_request("POST", "/meetings", meeting(date, "02:30", zone)).await.0,
            422,
            "{date} {zone}"
        );
    }

    let remind_at = Timestamp::from_second(Timestamp::now().as_second() + 2).unwrap();
    let local = (remind_at + SignedDuration::from_mins(15)).in_tz("Asia/Kathmandu").unwrap();
    client
        .post_json("/meetings", meeting(&local.date().to_string(), &local.time().to_string(), "Asia/Kathmandu"))
        .await;
    let reminded = client.poll_until("/meetings/2", |meeting| meeting["reminder"].is_string()).await;
    assert!(Timestamp::now() >= remind_at);
    assert_eq!(reminded["reminder"], format!("Fitting starts at {} (Asia/Kathmandu)", local.strftime("%H:%M")));

    assert!(fixture.shop.reminders.0.get("meeting:1").await.unwrap().is_some());
    assert_eq!(client.send_request("DELETE", "/meetings/1", Value::Null).await, (200, future_meeting));
    assert_eq!(fixture.shop.reminders.0.get("meeting:1").await.unwrap(), None);
    fixture.shut_down().await;
}

#[tokio::test]
async fn coupons_expire_at_midnight_in_their_time_zone() {
    let directory = tempdir().unwrap();
    let fixture = Fixture::start_shop(directory.path(), None, HALF_HOUR).await;
    let client = fixture.client;
    let coupon = |code: &str, last_day| json!({ "code": code, "last_day": last_day, "zone": "Asia/Tokyo" });

    assert_eq!(client.post_json("/coupons", coupon("GOOD", "2100-05-31")).await["expires_at"], "2100-05-31T15:00:00Z");
    for number in 0..50 {
        client.post_json("/coupons", coupon(&format!("OLD{number}"), "2020-05-31")).await;
    }
    for number in 0..50 {
        client.poll_until(&format!("/coupons/OLD{number}"), |coupon| coupon["status"] == "expired").await;
    }
    assert_eq!(client.post_without_body("/coupons/OLD0/redeem").await, 409);
    assert_eq!(
        [
            client.post_without_body("/coupons/GOOD/redeem").await,
            client.post_without_body("/coupons/GOOD/redeem").await
        ],
        [200, 409]
    );
    assert_eq!(client.send_request("POST", "/coupons", coupon("GOOD", "2100-05-31")).await.0, 409);
    fixture.shut_down().await;
}

#[tokio::test]
async fn restart_restores_in_memory_timers_by_sweep() {
    let directory = tempdir().unwrap();
    let fixture = Fixture::start_shop(directory.path(), Some("wheel://"), Duration::from_secs(3)).await;
    fixture.client.post_json("/stock/teapot", json!({ "quantity": 1 })).await;
    fixture.client.post_json("/coupons", json!({ "code": "A", "last_day": "2100-01-01", "zone": "UTC" })).await;
    fixture
        .client
        .post_json("/meetings", json!({ "title": "", "date": "2100-01-01", "time": "09:00", "zone": "UTC" }))
        .await;
    let (order, _) = place_order(fixture.client, 1).await;
    fixture.shut_down().await;

    let fixture = Fixture::start_shop(directory.path(), Some("wheel://"), HALF_HOUR).await;
    fixture.client.poll_until(&order, is_closed).await;
    for (queue, key) in [(&fixture.shop.coupons, "A"), (&fixture.shop.reminders, "meeting:1")] {
        let swept = async {
            while queue.0.get(key).await.unwrap().is_none() {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(30), swept).await.expect(key);
    }
    fixture.shut_down().await;
}

#[tokio::test]
async fn shutdown_waits_for_request_in_progress() {
    let directory = tempdir().unwrap();
    let fixture = Fixture::start_shop(directory.path(), None, HALF_HOUR).await;
    let mut stream = TcpStream::connect(fixture.client.0).await.unwrap();
    let head = "POST /stock/teapot HTTP/1.1\r\nhost: shop\r\ncontent-type: application/json\r\ncontent-length: 14";
    stream.write_all(format!("{head}\r\nexpect: 100-continue\r\n\r\n").as_bytes()).await.unwrap();
    // The server asks for the body once the request has reached its handler.
    stream.read_u8().await.unwrap();

    let finish_request = async {
        tokio::time::sleep(Duration::from_millis(300)).await;
        stream.write_all(br#"{"quantity":7}"#).await.unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).await.unwrap();
        response
    };
    let ((), response) = tokio::join!(fixture.shut_down(), finish_request);
    assert!(response.ends_with(r#"{"quantity":7}"#), "{response}");
}
