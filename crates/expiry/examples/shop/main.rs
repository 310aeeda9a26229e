//! A shop's HTTP service with three queues: [`orders`] that close unless paid, [`meetings`] with reminders, and
//! [`coupons`] that expire at midnight.
//!
//! ```sh
//! SHOP_PAY_WITHIN=10s cargo run --example shop
//! curl localhost:3000/stock/teapot --json '{"quantity": 10}'
//! curl localhost:3000/orders --json '{"item": "teapot", "quantity": 2}'
//! curl localhost:3000/orders/1/pay -X POST
//! ```
//!
//! | variable | default | sets |
//! |---|---|---|
//! | `EXPIRY_URL` | the shop's own database | where timers are kept; `redis://…` needs `--features redis`, and so on |
//! | `SHOP_DB` | `shop.db` | the SQLite file of the shop's tables |
//! | `SHOP_LISTEN` | `127.0.0.1:3000` | the address; there is no login, so keep it local |
//! | `SHOP_PAY_WITHIN` | `30m` | how long an order stays open |
//!
//! In all three queues the row is the source of truth, and a timer only schedules a check of it. A timer that fires
//! twice or after a cancel therefore has no effect, and a sweep of the table can restore any missing timer.

mod coupons;
mod meetings;
mod orders;
mod response;
mod service;
mod shop;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result};
use expiry_core::backend::parse_duration;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::shop::{Settings, Shop};

#[tokio::main]
async fn main() -> Result<()> {
    tracing_subscriber::fmt().init();
    let read_variable = |name, default: &str| std::env::var(name).unwrap_or_else(|_| default.to_owned());
    let database = read_variable("SHOP_DB", "shop.db");
    let settings = Settings {
        timers_url: read_variable("EXPIRY_URL", &format!("sqlite://{database}")),
        database: database.into(),
        queue_prefix: "shop".to_owned(),
        pay_within: parse_duration(&read_variable("SHOP_PAY_WITHIN", "30m")).context("invalid SHOP_PAY_WITHIN")?,
    };
    let address = read_variable("SHOP_LISTEN", "127.0.0.1:3000");
    let listener = TcpListener::bind(&address).await.with_context(|| format!("cannot listen on {address}"))?;
    let shop = Shop::open(settings).await?;

    let shutdown = CancellationToken::new();
    tokio::spawn(cancel_on_signal(shutdown.clone()));
    tracing::info!("listening on http://{}", listener.local_addr()?);
    service::run_service(shop, listener, shutdown).await
}

async fn cancel_on_signal(shutdown: CancellationToken) -> std::io::Result<()> {
    let mut terminate = cfg_select! {
        unix => tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?,
        windows => tokio::signal::windows::ctrl_close()?,
    };
    tokio::select! {
        interrupted = tokio::signal::ctrl_c() => interrupted?,
        _ = terminate.recv() => {}
    }
    tracing::info!("finishing requests and handlers");
    shutdown.cancel();
    Ok(())
}
