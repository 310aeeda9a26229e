//! The checks of `diagnose` that all databases share.

use std::time::Duration;

use expiry_core::backend::transition::Op;
use expiry_core::backend::{CallDeadline, Caller, Millis, Store, Write, WriteError};
use expiry_core::{ClaimRequest, Deadline, Error, Finding, Key, Outcome, Result, Timer, Token};
use tokio::time::{sleep, timeout};

use crate::database::Database;
use crate::dialect::{Dialect, ReadQuery};
use crate::migration::{self, SchemaState};
use crate::registry::PROBE_QUEUE_ID;
use crate::session::Session;

const WRITE_CHECK: &str = "writes";
/// The delay of a probe's timers, so that a concurrent probe does not claim them. A later probe claims and deletes the
/// timers of one that was killed.
const PROBE_DELAY: Duration = Duration::from_mins(10);
const LOCK_RETRY_DELAY: Duration = Duration::from_millis(50);

pub async fn check_server<D: Dialect>(session: &mut Session<'_, D>) -> sqlx::Result<Vec<Finding>> {
    let mut findings = vec![match migration::read_state(session).await? {
        SchemaState::Migrated(0) => Finding::problem("schema", "the tables are missing", "run `expiry migrate`"),
        SchemaState::Migrated(version) if version < migration::get_latest_version::<D>() => {
            let message = format!("all or part of migration {} is missing", version + 1);
            Finding::problem("schema", message, "run `expiry migrate`")
        }
        SchemaState::Migrated(version) => Finding::ok("schema", format!("version {version}")),
        SchemaState::Incompatible(version) => {
            Finding::problem("schema", format!("version {version} is unknown"), "upgrade expiry")
        }
    }];
    if D::SERVER_STATE_COLUMNS.is_some() {
        findings.push(Finding::clock_skew(session.read_with_clock(String::new()).await?.1));
    }
    if let Some(setting) = D::find_unsupported_setting(session).await? {
        findings.push(Finding::problem("settings", setting.description, setting.fix));
    }
    findings.extend(D::diagnose(session).await?);
    Ok(findings)
}

/// Schedules, claims and settles timers of `probe_store`, whose queue no worker reads.
pub async fn check_writes<D: Dialect>(
    database: &Database<D>,
    probe_store: &impl Store,
    deadline: CallDeadline,
) -> Finding {
    // A health check should report a stalled commit well before the call's timeout.
    let probe_timeout = deadline.shorten_for_step().remaining_time().min(deadline.timeout() / 2);
    let (message, fix) = match timeout(probe_timeout, run_probe(database, probe_store, deadline)).await {
        Ok(Ok(())) => return Finding::ok(WRITE_CHECK, "a test timer was scheduled, claimed and settled"),
        Ok(Err(error)) => (error.to_string(), "correct the cause that this error names"),
        Err(_) => (
            format!("a test timer was not scheduled, claimed and settled within {probe_timeout:.1?}"),
            "look for a lock on expiry_timers, a stalled disk or an absent synchronous standby",
        ),
    };
    Finding::problem(WRITE_CHECK, message, fix)
}

async fn run_probe<D: Dialect>(database: &Database<D>, store: &impl Store, deadline: CallDeadline) -> Result<()> {
    // Otherwise each run of a periodic check would leave one more connection waiting on the server.
    wait_for_stalled_statements(database, deadline).await?;
    let token = Token::random();
    let keys = ["a", "b"].map(|suffix| Key::from(format!("doctor:{:x}:{suffix}", token.0)));
    let timers = keys.iter().map(|key| Write::from(Timer::after(key, PROBE_DELAY)));
    apply_writes(store, Caller::Application, timers, deadline)
        .await
        .map_err(|error| error.with_context("cannot schedule"))?;
    let result = claim_and_settle(store, &keys[0], token, deadline).await;
    let cancellations = keys.map(|key| Write { key, op: Op::Cancel });
    let cancelled = apply_writes(store, Caller::Application, cancellations, deadline).await;
    result.and(cancelled.map_err(|error| error.with_context("cannot cancel")))
}

async fn claim_and_settle(store: &impl Store, key: &Key, token: Token, deadline: CallDeadline) -> Result<()> {
    if store.get_timer(key, deadline).await?.is_none() {
        return Err(Error::unavailable(
            "a timer that was scheduled is not stored; check the table's triggers and rules",
        ));
    }
    let make_due = Write { key: key.clone(), op: Op::Reschedule(Deadline::At(Millis(0))) };
    apply_writes(store, Caller::Application, [make_due], deadline)
        .await
        .map_err(|error| error.with_context("cannot reschedule"))?;
    let claims = store.claim_timers(ClaimRequest { limit: 100, lease: PROBE_DELAY }, token, deadline).await;
    let claims = claims.map_err(|error| error.with_context("cannot claim"))?.timers;
    let settlements = claims.into_iter().map(|claim| Write { key: claim.key, op: Op::Settle(token, Outcome::Done) });
    apply_writes(store, Caller::Worker, settlements, deadline)
        .await
        .map_err(|error| error.with_context("cannot settle"))
}

/// Applies `writes`, repeating those whose rows are locked.
async fn apply_writes(
    store: &impl Store,
    caller: Caller,
    writes: impl IntoIterator<Item = Write>,
    deadline: CallDeadline,
) -> Result<()> {
    let mut writes: Vec<_> = writes.into_iter().collect();
    loop {
        let results = store.write_batch(&writes, caller, deadline).await;
        let mut locked_writes = Vec::new();
        for (write, result) in writes.into_iter().zip(results) {
            match result {
                Ok(_) => {}
                Err(WriteError::Locked) => locked_writes.push(write),
                Err(WriteError::Failed(error)) => return Err(error),
            }
        }
        if locked_writes.is_empty() {
            return Ok(());
        }
        writes = locked_writes;
        sleep(LOCK_RETRY_DELAY).await;
    }
}

/// Returns when no commit of this role has waited for half of the call's timeout.
async fn wait_for_stalled_statements<D: Dialect>(database: &Database<D>, deadline: CallDeadline) -> Result<()> {
    let sql = D::build_read_sql(PROBE_QUEUE_ID, ReadQuery::CountStalledCommits { min_age: deadline.timeout() / 2 });
    if sql.is_empty() {
        return Ok(());
    }
    loop {
        let mut session = Session::open(database, Caller::Application, PROBE_QUEUE_ID, deadline).await?;
        let result = session.read_int(&sql).await;
        if session.finish_call(result).await?.unwrap_or(0) == 0 {
            return Ok(());
        }
        sleep(LOCK_RETRY_DELAY).await;
    }
}
