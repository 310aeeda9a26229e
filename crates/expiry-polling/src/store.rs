//! One queue of one database, as a [`Store`].

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use expiry_core::backend::transition::WriteResult;
use expiry_core::backend::{
    Backoff, CallDeadline, Caller, LeaseSearch, Millis, Store, StoreClaims, StoreConfig, WakeupTimer, Write,
    WriteError, async_trait,
};
use expiry_core::{
    Capabilities, Capability, ClaimRequest, Error, ErrorKind, ErrorReason, Finding, ListQuery, Page, Result, Stats,
    TimerInfo, Token,
};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::database::Database;
use crate::dialect::{Dialect, MAX_CLAIM};
use crate::list::{self, Cursor};
use crate::session::Session;
use crate::{claim, diagnose, inspect, migration, registry, write};

const LOCK_RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(250));
/// How long workers only poll after the listener has closed its connection to free it for claims.
const LISTENER_RESTART_DELAY: Duration = Duration::from_secs(30);

/// Evaluates `$call` with a session, and retries after a lock conflict until shortly before `$deadline`.
///
/// It is a macro because the future of an async closure cannot be required to be `Send`.
macro_rules! run_with_lock_retries {
    ($database:expr, $caller:expr, $queue:expr, $deadline:expr, |$session:ident| $call:expr) => {{
        let retry_until = $deadline.shorten_for_step().expires_at();
        let mut failure_count = 0;
        loop {
            let mut owned_session = Session::open(&$database, $caller, $queue, $deadline).await?;
            let $session = &mut owned_session;
            let result = $call;
            match owned_session.finish_attempt(result).await {
                Ok(value) => break Ok(value),
                Err(WriteError::Failed(error)) => break Err(error),
                Err(WriteError::Locked) => failure_count += 1,
            }
            let retry_at = Instant::now() + LOCK_RETRY_BACKOFF.compute_delay(failure_count);
            if retry_at >= retry_until {
                let error = $deadline.create_timeout_error("expiry's tables, which another transaction has locked");
                break Err(error.with_context($database.location()));
            }
            sleep_until(retry_at).await;
        }
    }};
}

pub fn compute_capabilities<D: Dialect>(poll_interval: Duration, is_durable: bool) -> Capabilities {
    let resolution = if D::HAS_NOTIFICATIONS { Duration::from_millis(1) } else { poll_interval };
    Capabilities::with_all_flags(resolution).with_flag(Capability::Durable, is_durable)
}

pub struct SqlStore<D: Dialect> {
    pub database: Arc<Database<D>>,
    pub id: i32,
    name: String,
    is_durable: bool,
    /// The number of open stores on this database. The last one to close also closes the connections.
    open_store_count: Arc<AtomicUsize>,
    claim_state: D::ClaimState,
    /// Whether the last claim stopped at its limit.
    has_backlog: AtomicBool,
    list_row_limit: AtomicUsize,
    /// Wakes this handle's workers. Set when the first one starts.
    wakeup_timer: OnceLock<WakeupTimer>,
}

impl<D: Dialect> SqlStore<D> {
    pub async fn open(database: Arc<Database<D>>, name: &str, deadline: CallDeadline) -> Result<Self> {
        let caller = Caller::Application;
        let setting =
            run_with_lock_retries!(database, caller, 0, deadline, |session| D::find_unsupported_setting(session)
                .await)?;
        if let Some(setting) = setting {
            let location = database.location();
            return Err(Error::unsupported(format_args!("{location}: {}; {}", setting.description, setting.fix)));
        }
        migration::ensure_current(&database, deadline).await?;
        let is_durable =
            run_with_lock_retries!(database, caller, 0, deadline, |session| D::initialize_database(session).await)?;
        Self::resolve_queue(database, name, is_durable, Arc::default(), deadline).await
    }

    /// Finds or registers the queue `name`, and opens its store.
    async fn resolve_queue(
        database: Arc<Database<D>>,
        name: &str,
        is_durable: bool,
        open_store_count: Arc<AtomicUsize>,
        deadline: CallDeadline,
    ) -> Result<Self> {
        let id = run_with_lock_retries!(database, Caller::Application, 0, deadline, |session| match database
            .settings
            .create
        {
            true => registry::register_queue(session, name).await.map(Some),
            false => registry::find_queue_id(session, name).await,
        })?;
        let id = id.ok_or_else(|| Error::queue_not_found(name, database.location()))?;
        open_store_count.fetch_add(1, Ordering::SeqCst);
        Ok(Self::new(database, id, name, is_durable, open_store_count))
    }

    fn new(
        database: Arc<Database<D>>,
        id: i32,
        name: &str,
        is_durable: bool,
        open_store_count: Arc<AtomicUsize>,
    ) -> Self {
        Self {
            database,
            id,
            name: name.to_owned(),
            is_durable,
            open_store_count,
            claim_state: Default::default(),
            has_backlog: false.into(),
            list_row_limit: usize::MAX.into(),
            wakeup_timer: OnceLock::new(),
        }
    }

    /// Claims on one connection. A response is useless after `request.lease` has expired, so with a short lease the
    /// timeout is shorter than the call's, and a worker abandons an unresponsive server sooner.
    async fn claim_with_timeout(
        &self,
        request: ClaimRequest,
        token: Token,
        deadline: CallDeadline,
    ) -> Result<StoreClaims> {
        let claim_timeout = request.lease.max(deadline.timeout() / 2);
        timeout(claim_timeout, self.claim_with_retries(request, token, deadline)).await.unwrap_or_else(|_| {
            self.database.connections.idle.drain();
            let location = self.database.location();
            Err(Error::outcome_unknown(format_args!("{location}: no response to a claim within {claim_timeout:?}"))
                .with_reason(ErrorReason::TimedOut))
        })
    }

    async fn claim_with_retries(
        &self,
        request: ClaimRequest,
        token: Token,
        deadline: CallDeadline,
    ) -> Result<StoreClaims> {
        let (claims, limit) = run_with_lock_retries!(self.database, Caller::Worker, self.id, deadline, |session| {
            let limit = request.limit.min(MAX_CLAIM).min(session.max_rows_per_statement());
            let request = ClaimRequest { limit, ..request };
            let result = match D::claim_timers(session, &self.claim_state, request, token).await.transpose() {
                Some(result) => result,
                None => claim::claim_timers(session, request, token).await,
            };
            result.map(|claims| (claims, limit))
        })?;
        if claims.timers.len() < limit {
            return Ok(claims);
        }
        self.has_backlog.store(true, Ordering::Relaxed);
        Ok(StoreClaims { next_due: Some(Millis(0)), ..claims })
    }
}

#[async_trait]
impl<D: Dialect> Store for SqlStore<D> {
    fn capabilities(&self) -> Capabilities {
        compute_capabilities::<D>(self.database.settings.poll_interval, self.is_durable)
    }

    fn config(&self) -> StoreConfig {
        StoreConfig { poll_interval: self.database.settings.poll_interval, batching: D::BATCHING }
    }

    async fn write_batch(
        &self,
        batch: &[Write],
        caller: Caller,
        deadline: CallDeadline,
    ) -> Vec<Result<WriteResult, WriteError>> {
        write::apply_writes(&self.database, self.id, batch, caller, deadline, self.wakeup_timer.get()).await
    }

    async fn claim_timers(&self, request: ClaimRequest, token: Token, deadline: CallDeadline) -> Result<StoreClaims> {
        let claim_up_to = |limit: usize| self.claim_with_timeout(ClaimRequest { limit, ..request }, token, deadline);
        // A statement uses only one CPU core of the server, so a backlog is claimed by two concurrent statements.
        let has_backlog = self.has_backlog.swap(false, Ordering::Relaxed);
        if D::HAS_SINGLE_WRITER || !has_backlog || request.limit <= MAX_CLAIM {
            return claim_up_to(request.limit).await;
        }
        match tokio::join!(claim_up_to(request.limit / 2), claim_up_to(request.limit.div_ceil(2))) {
            (Ok(mut claims), Ok(other)) => {
                claims.timers.extend(other.timers);
                claims.timers.sort_by_key(|claim| claim.deadline);
                let next_due = claims.next_due.into_iter().chain(other.next_due).min();
                Ok(StoreClaims { store_time: claims.store_time.max(other.store_time), next_due, ..claims })
            }
            // These timers are leased, so they must be returned. If the error persists, the next claim reports it.
            (Ok(claims), Err(error)) | (Err(error), Ok(claims)) if !claims.timers.is_empty() => {
                let is_partial = error.kind() == ErrorKind::OutcomeUnknown;
                Ok(StoreClaims { next_due: Some(Millis(0)), is_partial, ..claims })
            }
            (_, Err(error)) if error.kind() == ErrorKind::OutcomeUnknown => Err(error),
            (Err(error), _) | (_, Err(error)) => Err(error),
        }
    }

    async fn find_leases(&self, tokens: &[Token], deadline: CallDeadline) -> Result<LeaseSearch> {
        let leases = run_with_lock_retries!(self.database, Caller::Worker, self.id, deadline, |session| {
            claim::find_leases(session, tokens).await
        })?;
        Ok(LeaseSearch { leases, is_complete: true })
    }

    async fn watch_queue(&self, wakeup_timer: WakeupTimer) {
        let wakeup_timer = self.wakeup_timer.get_or_init(|| wakeup_timer);
        let (shared, connections) = (&self.database.shared, &self.database.connections);
        loop {
            let listen = D::watch_queue(
                shared,
                &self.claim_state,
                &connections.connector.template,
                self.id,
                wakeup_timer.clone(),
            );
            tokio::select! {
                () = listen => return,
                () = connections.connection_needed.notified() => {}
            }
            tracing::warn!(
                address = self.database.address(),
                "the server's connection limit is reached; workers poll instead of listening for {LISTENER_RESTART_DELAY:?}"
            );
            sleep(LISTENER_RESTART_DELAY).await;
        }
    }

    async fn get_timer(&self, key: &str, deadline: CallDeadline) -> Result<Option<TimerInfo>> {
        run_with_lock_retries!(self.database, Caller::Application, self.id, deadline, |session| {
            inspect::get_timer(session, key).await
        })
    }

    async fn list_timers(&self, query: &ListQuery, deadline: CallDeadline) -> Result<Page> {
        let cursor = Cursor::from_query(query)?;
        run_with_lock_retries!(self.database, Caller::Application, self.id, deadline, |session| {
            list::list_timers(session, query, cursor.clone(), &self.list_row_limit).await
        })
    }

    async fn count_timers(&self, deadline: CallDeadline) -> Result<Stats> {
        run_with_lock_retries!(self.database, Caller::Application, self.id, deadline, |session| {
            inspect::read_stats(session).await
        })
    }

    async fn diagnose_queue(&self, deadline: CallDeadline) -> Result<Vec<Finding>> {
        let database = self.database.clone();
        let mut findings = run_with_lock_retries!(database, Caller::Application, self.id, deadline, |session| {
            diagnose::check_server(session).await
        })?;
        let probe_store = Self::new(database, registry::PROBE_QUEUE_ID, &self.name, self.is_durable, Arc::default());
        findings.push(diagnose::check_writes(&self.database, &probe_store, deadline).await);
        Ok(findings)
    }

    async fn open_queue(&self, name: &str, deadline: CallDeadline) -> Result<Self> {
        Self::resolve_queue(self.database.clone(), name, self.is_durable, self.open_store_count.clone(), deadline).await
    }

    async fn close_queue(&self) {
        if self.open_store_count.fetch_sub(1, Ordering::SeqCst) == 1 {
            self.database.connections.close_all().await;
        }
    }
}

impl<D: Dialect> fmt::Debug for SqlStore<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(D::NAME).field("address", &self.database.address()).field("queue", &self.name).finish()
    }
}
