//! A thousand payments race their deadlines, with the timers on each backend.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use tokio::task::JoinSet;

use super::fixture::{Client, Fixture};
use super::{is_closed, parse_pay_by, place_order};

const CUSTOMER_COUNT: i64 = 25;
const ORDERS_PER_CUSTOMER: i64 = 40;
const INITIAL_STOCK: i64 = 5000;

#[tokio::test(flavor = "multi_thread")]
async fn payment_and_closing_are_exclusive_on_sqlite() {
    race_payments_against_deadlines(None).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn payment_and_closing_are_exclusive_on_wheel() {
    race_payments_against_deadlines(Some("wheel://")).await;
}

#[cfg(feature = "postgres")]
#[tokio::test(flavor = "multi_thread")]
async fn payment_and_closing_are_exclusive_on_postgres() {
    race_payments_against_deadlines(Some(
        &std::env::var("EXPIRY_TEST_POSTGRES_URL").expect("`cargo xtask test` sets the server's URL"),
    ))
    .await;
}

#[cfg(feature = "redis")]
#[tokio::test(flavor = "multi_thread")]
async fn payment_and_closing_are_exclusive_on_redis() {
    race_payments_against_deadlines(Some(
        &std::env::var("EXPIRY_TEST_REDIS_URL").expect("`cargo xtask test` sets the server's URL"),
    ))
    .await;
}

async fn race_payments_against_deadlines(timers_url: Option<&str>) {
    let directory = tempfile::tempdir().unwrap();
    let fixture = Fixture::start_shop(directory.path(), timers_url, Duration::from_millis(250)).await;
    let client = fixture.client;
    client.post_json("/stock/teapot", json!({ "quantity": INITIAL_STOCK })).await;

    let customers: JoinSet<_> = (0..CUSTOMER_COUNT).map(|customer| place_and_pay_orders(client, customer)).collect();
    let payments: Vec<_> = customers.join_all().await.into_iter().flatten().collect();
    assert_eq!(payments.len(), 1000);

    // Once no timer is left, nothing can change an order any more.
    tokio::time::timeout(Duration::from_mins(1), async {
        while fixture.shop.timeouts.0.stats().await.unwrap() != expiry::Stats::default() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    })
    .await
    .expect("every timer finishes");

    let (mut paid, mut sold) = (0, 0);
    for Payment { order, quantity, status } in payments {
        let order = client.get(&order).await;
        match (status, order["status"].as_str(), order["refund_due"].as_bool()) {
            (200, Some("paid"), Some(false)) => (paid, sold) = (paid + 1, sold + quantity),
            (409, Some("closed"), Some(true)) => {}
            _ => panic!("the payment got {status}, and the order is {order}"),
        }
    }
    println!("{paid} of 1000 payments won");
    assert!(0 < paid && paid < 1000, "there was no race: {paid} payments won");
    assert_eq!(client.get("/stock/teapot").await["quantity"], INITIAL_STOCK - sold);
    fixture.shut_down().await;
}

struct Payment {
    order: String,
    quantity: i64,
    status: u16,
}

async fn place_and_pay_orders(client: Client, customer: i64) -> Vec<Payment> {
    let mut payments = Vec::new();
    for round in 0..ORDERS_PER_CUSTOMER {
        let quantity = 1 + round % 3;
        let (order, placed) = place_order(client, quantity).await;
        // All but two rounds pay within 20 ms of the deadline. Those two guarantee one paid and one closed order on any
        // machine.
        match (round + customer) % ORDERS_PER_CUSTOMER {
            0 => {}
            1 => drop(client.poll_until(&order, is_closed).await),
            step => {
                let pay_at = parse_pay_by(&placed) + SignedDuration::from_millis(step - 20);
                tokio::time::sleep(Timestamp::now().duration_until(pay_at).try_into().unwrap_or_default()).await;
            }
        }
        payments.push(Payment { status: client.post_without_body(&format!("{order}/pay")).await, order, quantity });
    }
    payments
}
