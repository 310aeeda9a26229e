//! The usual baseline: deadlines in the orders table, and a job that closes the overdue orders every 3 s.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use sqlx::PgPool;
use sqlx::postgres::PgPoolOptions;
use tokio_util::sync::CancellationToken;
use url::Url;

use super::{Handler, SystemCapabilities, TimerSystem};
use crate::Order;
use crate::job::{Metrics, build_metrics, not_applicable};
use crate::stores::format_client_url;

const SCAN_INTERVAL: Duration = Duration::from_secs(3);

const TABLE: &str = "CREATE TABLE orders (
    id text PRIMARY KEY, expires_ms bigint NOT NULL, details bytea NOT NULL, status text NOT NULL DEFAULT 'unpaid')";
const INDEX: &str = "CREATE INDEX ON orders (expires_ms) WHERE status = 'unpaid'";
const INSERT: &str = "INSERT INTO orders SELECT * FROM unnest($1::text[], $2::bigint[], $3::bytea[])";
const PAY: &str = "UPDATE orders SET status = 'paid' WHERE id = $1 AND status = 'unpaid'";
const POSTPONE: &str = "UPDATE orders SET expires_ms = $2 WHERE id = $1 AND status = 'unpaid'";
const CLOSE: &str = "UPDATE orders SET status = 'closed' WHERE status = 'unpaid' AND expires_ms <= $1 RETURNING id";
const COUNT: &str = "SELECT count(*) FROM orders WHERE status = 'unpaid'";

pub struct OrdersTable {
    pool: PgPool,
    scans: Mutex<Vec<Duration>>,
}

impl OrdersTable {
    pub async fn create(url: &str, indexed: bool) -> Result<Self> {
        if !url.starts_with("postgres") {
            return not_applicable("the scanning job needs a postgres:// URL");
        }
        let pool =
            PgPoolOptions::new().test_before_acquire(false).connect(&format_client_url(&Url::parse(url)?)).await?;
        sqlx::raw_sql(TABLE).execute(&pool).await?;
        if indexed {
            sqlx::raw_sql(INDEX).execute(&pool).await?;
        }
        Ok(Self { pool, scans: Mutex::default() })
    }
}

impl TimerSystem for OrdersTable {
    fn capabilities(&self) -> SystemCapabilities {
        SystemCapabilities { shared: true, ..SystemCapabilities::IN_PROCESS }
    }

    async fn open_second_queue(&self) -> Result<Self> {
        not_applicable("the scanning job has one table")
    }

    async fn schedule(&'static self, order: Order) -> Result<()> {
        self.schedule_many([order].into_iter()).await
    }

    async fn schedule_many(&self, orders: impl Iterator<Item = Order> + Send) -> Result<()> {
        let (ids, deadlines, details): (Vec<_>, Vec<_>, Vec<_>) = orders
            .map(|order| (order.key.into_string(), to_unix_millis(order.deadline), order.payload.to_vec()))
            .collect();
        sqlx::query(INSERT).bind(ids).bind(deadlines).bind(details).execute(&self.pool).await?;
        Ok(())
    }

    async fn cancel(&self, key: &str) -> Result<bool> {
        Ok(sqlx::query(PAY).bind(key).execute(&self.pool).await?.rows_affected() == 1)
    }

    async fn postpone_timer(&self, order: Order) -> Result<()> {
        let moved =
            sqlx::query(POSTPONE).bind(&*order.key).bind(to_unix_millis(order.deadline)).execute(&self.pool).await?;
        ensure!(moved.rows_affected() == 1, "no order to postpone");
        Ok(())
    }

    async fn count_unfinished(&self) -> Result<u64> {
        Ok(sqlx::query_scalar::<_, i64>(COUNT).fetch_one(&self.pool).await?.try_into()?)
    }

    async fn run_worker(&self, handler: Handler, stop: CancellationToken) -> Result<()> {
        // A table that has been in use for a while has statistics.
        sqlx::raw_sql("ANALYZE orders").execute(&self.pool).await?;
        let mut ticks = tokio::time::interval(SCAN_INTERVAL);
        while stop.run_until_cancelled(ticks.tick()).await.is_some() {
            let start = Instant::now();
            let closed: Vec<String> =
                sqlx::query_scalar(CLOSE).bind(to_unix_millis(SystemTime::now())).fetch_all(&self.pool).await?;
            self.scans.lock().push(start.elapsed());
            closed.iter().for_each(|key| handler.notify_start(key));
        }
        Ok(())
    }

    fn extra_metrics(&self) -> Metrics {
        let scans = self.scans.lock();
        let mean = scans.iter().sum::<Duration>().checked_div(scans.len() as u32);
        mean.map(|mean| build_metrics([("scan_ms", mean.as_secs_f64() * 1e3)])).unwrap_or_default()
    }
}

fn to_unix_millis(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}
