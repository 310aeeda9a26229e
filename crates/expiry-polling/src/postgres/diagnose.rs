//! The settings and states of a PostgreSQL server that lose or delay timers.

use std::time::Duration;

use expiry_core::Finding;
use sqlx::Postgres;

use crate::session::Session;

/// Whether `expiry_timers` or one of its partitions is unlogged, which a crash empties.
pub const HAS_UNLOGGED_TABLE: &str = "
    EXISTS (SELECT FROM pg_class WHERE relpersistence = 'u'
        AND (oid = to_regclass('expiry_timers') OR pg_partition_root(oid) = to_regclass('expiry_timers')))";

const SELECT_SCHEMAS: &str = "
    SELECT relnamespace::regnamespace::text, pg_table_is_visible(oid) FROM pg_class
    WHERE relname = 'expiry_timers' AND relkind IN ('r', 'p') ORDER BY 2 DESC, 1 LIMIT 4";

/// The age in seconds of the oldest transaction that blocks vacuum, among those whose start time is visible.
const SELECT_OLDEST_TRANSACTION: &str = "
    SELECT coalesce(date_part('epoch', now() - least(
        (SELECT min(xact_start) FROM pg_stat_activity WHERE datname = current_database()
            AND backend_type = 'client backend' AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL)),
        (SELECT min(prepared) FROM pg_prepared_xacts WHERE database = current_database())
    )), 0)::bigint";

/// Another role's transaction shows its transaction ids, but not when it started.
const SELECT_HIDDEN_TRANSACTIONS: &str = "
    SELECT pid, coalesce(backend_xmin, backend_xid)::text, age(coalesce(backend_xmin, backend_xid))
    FROM pg_stat_activity WHERE datname = current_database() AND usesysid IS NOT NULL AND backend_type IS NULL
        AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL)
    ORDER BY 3 DESC";

const SELECT_REPLICATION: &str = "
    SELECT current_setting('synchronous_standby_names') <> '' AND current_setting('synchronous_commit') NOT IN ('off', 'local'),
        EXISTS (SELECT pid FROM pg_stat_replication EXCEPT SELECT active_pid FROM pg_replication_slots WHERE slot_type = 'logical')";

/// `diagnose` warns of a transaction that has been open for this long.
const OLD_TRANSACTION_SECONDS: i64 = 300;

/// A hidden transaction is reported if it is still open after `observation_time`.
pub async fn check_server(
    session: &mut Session<'_, Postgres>,
    observation_time: Duration,
) -> sqlx::Result<Vec<Finding>> {
    let sql = format!(
        "SELECT current_setting('fsync')::bool, current_setting('synchronous_commit') <> 'off', {HAS_UNLOGGED_TABLE},
            current_setting('autovacuum')::bool, current_setting('transaction_read_only')::bool"
    );
    let (fsync, synchronous, is_unlogged, autovacuum, read_only): (bool, bool, bool, bool, bool) =
        session.read_tuple(sql).await?;
    let durability = match (fsync, synchronous) {
        _ if is_unlogged => {
            Finding::problem("durability", "a crash empties an unlogged table", "ALTER TABLE expiry_timers SET LOGGED")
        }
        (true, true) => Finding::ok("durability", "every commit is flushed to disk"),
        (false, _) => Finding::problem("durability", "a power loss can corrupt the database", "set fsync to on"),
        (_, false) => Finding::problem("durability", "a crash can lose commits", "set synchronous_commit to on"),
    };
    let role = match read_only {
        false => Finding::ok("role", "the server accepts writes"),
        true => Finding::problem("role", "the server is read-only", "connect to the primary"),
    };
    let vacuum = match (autovacuum, describe_old_transaction(session, observation_time).await?) {
        (true, None) => Finding::ok("vacuum", "autovacuum is on, and no old transaction blocks it"),
        (false, _) => {
            Finding::warning("vacuum", "autovacuum is off, so deleted rows accumulate", "set autovacuum to on")
        }
        (_, Some(transaction)) => Finding::warning(
            "vacuum",
            format!("{transaction}, so deleted rows accumulate"),
            "end it, and set idle_in_transaction_session_timeout",
        ),
    };
    let replication = check_replication(session).await?;
    Ok([durability, role, replication, vacuum].into_iter().chain(check_search_path(session).await?).collect())
}

async fn describe_old_transaction(
    session: &mut Session<'_, Postgres>,
    observation_time: Duration,
) -> sqlx::Result<Option<String>> {
    let (age_seconds,): (i64,) = session.read_tuple(SELECT_OLDEST_TRANSACTION).await?;
    if age_seconds >= OLD_TRANSACTION_SECONDS {
        return Ok(Some(format!("a transaction has been open for {age_seconds} s")));
    }
    let first_sample: Vec<(i32, String, i32)> = session.read_tuples(SELECT_HIDDEN_TRANSACTIONS).await?;
    if first_sample.is_empty() {
        return Ok(None);
    }
    tokio::time::sleep(observation_time).await;
    let second_sample: Vec<(i32, String, i32)> = session.read_tuples(SELECT_HIDDEN_TRANSACTIONS).await?;
    let still_open =
        second_sample.iter().find(|(pid, xid, _)| first_sample.iter().any(|first| (&first.0, &first.1) == (pid, xid)));
    Ok(still_open.map(|(pid, _, age)| {
        format!("another role's transaction (pid {pid}, {age} transaction ids old) has been open for at least {observation_time:?}")
    }))
}

async fn check_replication(session: &mut Session<'_, Postgres>) -> sqlx::Result<Finding> {
    const CHECK: &str = "replication";
    let (is_synchronous, has_standby): (bool, bool) = session.read_tuple(SELECT_REPLICATION).await?;
    Ok(match (is_synchronous, has_standby) {
        (true, _) => Finding::ok(CHECK, "commits wait for a synchronous standby"),
        (false, true) => Finding::warning(
            CHECK,
            "commits do not wait for the standby, so a failover can lose timers",
            "set synchronous_standby_names, and synchronous_commit to on",
        ),
        (false, false) => Finding::ok(CHECK, "no standby is connected"),
    })
}

/// Processes whose `search_path` differs can each create tables, and then never see each other's timers.
async fn check_search_path(session: &mut Session<'_, Postgres>) -> sqlx::Result<Option<Finding>> {
    let schemas: Vec<(String, bool)> = session.read_tuples(SELECT_SCHEMAS).await?;
    let [(current, true), others @ ..] = &schemas[..] else { return Ok(None) };
    let message = format!("the tables are in schema {current}");
    if others.is_empty() {
        return Ok(Some(Finding::ok("search_path", message)));
    }
    let others: Vec<_> = others.iter().map(|(schema, _)| schema.as_str()).collect();
    Ok(Some(Finding::warning(
        "search_path",
        format!("{message}, and there is another expiry_timers in {}", others.join(", ")),
        "if they are meant to be one store, give every process the same schema with options=-csearch_path%3DSCHEMA",
    )))
}
