//! PostgreSQL 13 and later. The most frequent calls are one statement each, using the functions in `schema/postgres/`.
//! Only `LISTEN` depends on session state.

mod bytea;
mod claim_watermark;
mod diagnose;
mod driver;
mod listener;
mod statements;

use std::time::Duration;

use expiry_core::backend::transition::Phase;
use expiry_core::backend::{Batching, Millis, StoreClaims, StoreUrl, WakeupTimer, async_trait, ceil_millis};
use expiry_core::{Claim, ClaimRequest, Deadline, Finding, Result, Token};
use sqlx::{Pool, Postgres};

use self::claim_watermark::ClaimWatermark;
use self::diagnose::HAS_UNLOGGED_TABLE;
use self::driver::ROW_SECURITY_FIX;
use crate::claim::{CLAIM_TAG, LOCKED_ROW_RETRY_DELAY, report_if_unreadable};
use crate::connector::Endpoint;
use crate::dialect::{Dialect, NewTimer, ReadQuery, Removal, UnsupportedSetting, WriteQuery, match_found_keys};
use crate::driver::{Driver as _, Statement};
use crate::row::{DEAD, Row};
use crate::schema::Scripts;
use crate::session::{Session, decode_clock};

/// Inserts one timer unless its key exists. It notifies if the timer is due within $5 ms, and sets a lock timeout if $6
/// is true.
const INSERT_ONE: &str = "
    INSERT INTO expiry_timers (queue, timer_key, due, payload)
    SELECT $1, $2, CASE WHEN $3 >= 0 THEN $3
        ELSE least(ceil(date_part('epoch', statement_timestamp()) * 1000)::bigint - 1 - $3, 253402300799999) END, $4
    WHERE CASE WHEN $6 THEN set_config('lock_timeout', '25ms', true) <> '' ELSE true END
    ON CONFLICT DO NOTHING
    RETURNING CASE WHEN due <= date_part('epoch', statement_timestamp()) * 1000 + $5
        THEN pg_notify('expiry', queue || ' ' || due)::text END";

#[async_trait]
impl Dialect for Postgres {
    type ClaimState = ClaimWatermark;

    const POLL_INTERVAL: Duration = Duration::from_secs(1);
    const BATCHING: Batching = Batching { max_writes: 500, max_bytes: 4 << 20, max_in_flight: 3, overlap_at: 24 };
    const SCRIPTS: Scripts = crate::schema::POSTGRES;
    const HAS_NOTIFICATIONS: bool = true;

    fn build_read_sql(queue: i32, query: ReadQuery<'_>) -> String {
        statements::build_read_sql(queue, query)
    }

    fn build_write_sql(_shared: &Self::Shared, queue: i32, query: WriteQuery<'_>) -> String {
        statements::build_write_sql(queue, query)
    }

    fn format_table_by_state(queue: i32, states: &str) -> String {
        // PostgreSQL takes no index hints, but only one index has this order.
        format!("(SELECT * FROM expiry_timers WHERE queue = {queue} AND {states} ORDER BY state, due OFFSET 0) held")
    }

    fn format_bytes(bytes: &[u8]) -> String {
        format!(r"E'\\x{}'::bytea", hex::encode(bytes))
    }

    fn parse_url(url: &mut StoreUrl, _create: bool) -> Result<Endpoint<Self>> {
        crate::url::postgres::parse_endpoint(url)
    }

    async fn find_unsupported_setting(session: &mut Session<'_, Self>) -> sqlx::Result<Option<UnsupportedSetting>> {
        let sql = "SELECT relname FROM pg_class \
            WHERE relname IN ('expiry_timers', 'expiry_queues', 'expiry_schema', 'expiry_migrations') \
            AND pg_table_is_visible(oid) AND row_security_active(oid)";
        let table =
            session.read_rows(sql).await?.first().map(|row| sqlx::Row::try_get::<String, _>(row, 0)).transpose()?;
        Ok(table.map(|table| UnsupportedSetting {
            description: format!("row-level security on {table} applies to this role, so it can hide timers"),
            fix: ROW_SECURITY_FIX,
        }))
    }

    async fn read_intact_version(session: &mut Session<'_, Self>) -> sqlx::Result<u32> {
        // `pg_dump -t` omits functions, and the SQL of version 1 replaces them with ones that lack this setting.
        let sql = "SELECT count(DISTINCT proname) FROM pg_proc \
            WHERE proname IN ('expiry_insert', 'expiry_remove', 'expiry_claim', 'expiry_oldest') \
            AND pg_function_is_visible(oid) AND 'row_security=off' = ANY (proconfig)";
        Ok(if session.read_int(sql).await? == Some(4) { u32::MAX } else { 1 })
    }

    async fn initialize_database(session: &mut Session<'_, Self>) -> sqlx::Result<bool> {
        let sql = format!("SELECT current_setting('synchronous_commit') <> 'off' AND NOT {HAS_UNLOGGED_TABLE}");
        session.read_tuple(sql).await.map(|(is_durable,)| is_durable)
    }

    async fn diagnose(session: &mut Session<'_, Self>) -> sqlx::Result<Vec<Finding>> {
        let observation_time = Duration::from_secs(1).min(session.database.settings.timeout / 8);
        diagnose::check_server(session, observation_time).await
    }

    async fn insert_timers(session: &mut Session<'_, Self>, timers: &[NewTimer<'_>]) -> sqlx::Result<Vec<bool>> {
        let encode_deadline = |timer: &NewTimer<'_>| match timer.deadline {
            Deadline::At(time) => time.0 as i64,
            Deadline::After(delay) => -1 - ceil_millis(delay) as i64,
        };
        let (queue, notify_horizon_millis, limits_lock_wait) =
            (session.queue, session.notify_horizon_millis(), !session.is_joined());
        if let [timer] = timers {
            let insert =
                sqlx::query(INSERT_ONE).bind(queue).bind(timer.key).bind(encode_deadline(timer)).bind(timer.payload);
            let inserted = insert
                .bind(notify_horizon_millis)
                .bind(limits_lock_wait)
                .execute(session.start_autocommit().await)
                .await?;
            return Ok(vec![inserted.rows_affected() == 1]);
        }
        let keys: Vec<_> = timers.iter().map(|timer| timer.key).collect();
        let existing_keys: Vec<Vec<u8>> = sqlx::query_scalar("SELECT expiry_insert($1, $2, $3, $4, $5)")
            .bind(queue)
            .bind(&keys)
            .bind(timers.iter().map(encode_deadline).collect::<Vec<_>>())
            .bind(timers.iter().map(|timer| timer.payload).collect::<Vec<_>>())
            .bind(notify_horizon_millis)
            .fetch_all(session.start_autocommit().await)
            .await?;
        Ok(match_found_keys(keys.into_iter(), &existing_keys).into_iter().map(|exists| !exists).collect())
    }

    async fn remove_timers(session: &mut Session<'_, Self>, removals: &[Removal<'_>]) -> sqlx::Result<Vec<bool>> {
        let (keys, tokens): (Vec<_>, Vec<_>) = removals.iter().map(|removal| (removal.key, removal.token)).unzip();
        // Fetches all rows, because a commit error arrives after the first row.
        let remove =
            sqlx::query_scalar("SELECT expiry_remove($1, $2, $3)").bind(session.queue).bind(&keys).bind(tokens);
        let removed: Vec<Vec<Vec<u8>>> = remove.fetch_all(session.start_autocommit().await).await?;
        Ok(match_found_keys(keys.into_iter(), removed.first().ok_or(sqlx::Error::RowNotFound)?))
    }

    async fn claim_timers(
        session: &mut Session<'_, Self>,
        watermark: &ClaimWatermark,
        request: ClaimRequest,
        token: Token,
    ) -> sqlx::Result<Option<StoreClaims>> {
        const DUE_ROWS_ARE_LOCKED: Option<i64> = Some(1);
        const LEASE_HAS_EXPIRED: Option<i64> = Some(2);

        let start_time = watermark.start_time();
        let mut rows =
            sqlx::query(sqlx::AssertSqlSafe(format!("{CLAIM_TAG} SELECT * FROM expiry_claim($1, $2, $3, $4, $5, $6)")))
                .bind(session.queue)
                .bind(request.limit as i32)
                .bind(ceil_millis(request.lease) as i64)
                .bind(token.0 as i64)
                .bind(start_time.unwrap_or(i64::MIN))
                .bind(session.notify_horizon_millis())
                .fetch_all(session.start_autocommit().await)
                .await?;
        let summary = rows.pop().ok_or(sqlx::Error::RowNotFound)?;
        let (store_time, status) = (decode_clock(Self::read_int(&summary, 2)?), Self::read_int(&summary, 3)?);
        if status == LEASE_HAS_EXPIRED {
            return Ok(None);
        }
        if let (Some(claimed_until), Some(elapsed_micros)) =
            (Self::read_int(&summary, 4)?, Self::read_int(&summary, 5)?)
        {
            watermark.advance(start_time, claimed_until, rows.len(), elapsed_micros);
        }
        let now = Millis::floor(store_time);
        let next_due = Self::read_int(&summary, 1)?.map(|due| Millis(due as u64));
        let mut next_due =
            next_due.into_iter().chain((status == DUE_ROWS_ARE_LOCKED).then(|| now + LOCKED_ROW_RETRY_DELAY)).min();

        let mut timers = Vec::with_capacity(rows.len());
        for row in &rows {
            let row = Row::read::<Self>(row)?;
            report_if_unreadable(&row);
            let key = row.key();
            match row.record {
                Some(record) if record.phase == Phase::Running(token) => {
                    let (deadline, attempt, expired_lease_count) =
                        (record.deadline, record.attempts, record.expired_lease_count);
                    timers.push(Claim { key, payload: record.payload, deadline, attempt, expired_lease_count, token });
                }
                _ => {
                    quarantine_row(session, &row.key, token).await?;
                    next_due = Some(now);
                }
            }
        }
        timers.sort_by_key(|claim| claim.deadline);
        // If every claimed row was unreadable, the general path claims the rows after them.
        Ok((rows.is_empty() || !timers.is_empty()).then_some(StoreClaims {
            timers,
            store_time,
            next_due,
            is_partial: false,
        }))
    }

    async fn watch_queue(
        listener: &listener::Listener,
        watermark: &ClaimWatermark,
        pool: &Pool<Self>,
        queue: i32,
        wakeup_timer: WakeupTimer,
    ) {
        tokio::join!(
            listener.watch_queue(pool, queue, wakeup_timer.clone()),
            watermark.scan_below(pool, queue, &wakeup_timer)
        );
    }
}

async fn quarantine_row(session: &mut Session<'_, Postgres>, key: &[u8], token: Token) -> sqlx::Result<()> {
    let (queue, key, token) = (session.queue, Postgres::format_bytes(key), token.0 as i64);
    let sql = format!(
        "UPDATE expiry_timers SET state = {DEAD}, token = NULL \
         WHERE queue = {queue} AND timer_key IN ({key}) AND token = {token}"
    );
    session.run_autocommit(&Statement::new(sql)).await.map(drop)
}
