use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use expiry_core::backend::transition::Op;
use expiry_core::backend::{QueueHandle, Write, WriteResult, get_store};
use expiry_core::{
    Cancelled, Deadline, Error, Expired, ExpiryScheduler, Key, Outcome, Rescheduled, Result, Scheduled, Settled, Timer,
};
use sqlx::{Connection, Transaction};
use tokio::time::timeout_at;

use crate::session::Session;
use crate::store::SqlStore;
use crate::{SqlDatabase, write};

/// A queue in a SQL database: an [`ExpiryScheduler`] that can also join the application's transactions.
///
/// # Lock order
/// A call that joins a transaction locks the timer's row until that transaction ends. To prevent deadlocks, lock the
/// application's own rows first and timers last, in key order. [`complete`](Self::complete) uses the same order, and
/// the scheduler's own statements have a short lock timeout. After an error from such a call, roll the transaction
/// back.
pub struct SqlScheduler<DB: SqlDatabase>(QueueHandle, PhantomData<fn() -> DB>);

/// Why [`SqlScheduler::complete`] did not commit, or may not have.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CompleteError {
    /// The timer was claimed again or already settled, so the transaction was rolled back.
    #[error("the lease on timer {0:?} was lost, so the handler's transaction was rolled back")]
    LeaseLost(Key),
    /// The transaction and the acknowledgement failed together or, if the outcome is unknown, may both have committed.
    #[error(transparent)]
    Failed(#[from] Error),
}

impl<DB: SqlDatabase> SqlScheduler<DB> {
    /// `handle` must have a `SqlStore<DB>`.
    pub(crate) fn new(handle: QueueHandle) -> Arc<Self> {
        Arc::new(Self(handle, PhantomData))
    }

    fn store(&self) -> &SqlStore<DB> {
        get_store(&self.0).expect("the handle was opened with a `SqlStore<DB>`")
    }

    /// Like [`queue`](ExpiryScheduler::queue), but returns the concrete type.
    pub async fn open_queue(&self, name: &str) -> Result<Arc<Self>> {
        self.0.open_queue(name).await.map(Self::new)
    }

    /// [`schedule`](ExpiryScheduler::schedule), taking effect if and when `tx` commits.
    pub async fn schedule_in(&self, tx: &mut DB::Connection, timer: Timer) -> Result<Scheduled> {
        self.write_in(tx, timer.into()).await?.try_into()
    }

    /// [`cancel`](ExpiryScheduler::cancel), taking effect if and when `tx` commits. Until then no worker claims the timer.
    pub async fn cancel_in(&self, tx: &mut DB::Connection, key: &str) -> Result<Cancelled> {
        self.write_in(tx, Write { key: key.into(), op: Op::Cancel }).await?.try_into()
    }

    /// [`reschedule`](ExpiryScheduler::reschedule), taking effect if and when `tx` commits.
    pub async fn reschedule_in(
        &self,
        tx: &mut DB::Connection,
        key: &str,
        deadline: impl Into<Deadline>,
    ) -> Result<Rescheduled> {
        self.write_in(tx, Write { key: key.into(), op: Op::Reschedule(deadline.into()) }).await?.try_into()
    }

    /// Commits a handler's transaction together with the timer's acknowledgement, so that its effect happens once.
    ///
    /// # Errors
    /// [`CompleteError::LeaseLost`] if another worker has claimed the timer. Propagate any error with `?`.
    pub async fn complete(&self, mut tx: Transaction<'_, DB>, expired: &Expired) -> Result<(), CompleteError> {
        let Some(token) = expired.token() else {
            return Err(Error::invalid_input(
                "`expired` has no lease token; pass `complete` the value that the handler received",
            )
            .into());
        };
        let write = Write { key: expired.key.clone(), op: Op::Settle(token, Outcome::Done) };
        let settled = self.write_in(&mut tx, write).await?.try_into()?;
        let deadline = self.0.create_deadline();
        if let Settled::Stale = settled {
            // If this fails the connection is broken, which rolls back too.
            let _ = timeout_at(deadline.expires_at(), tx.rollback()).await;
            return Err(CompleteError::LeaseLost(expired.key.clone()));
        }
        let commit = async { tx.commit().await.map_err(|error| self.store().database.convert_error(error, true)) };
        deadline.limit_write("the commit of `tx`", commit).await?;
        expired.mark_completed();
        Ok(())
    }

    async fn write_in(&self, tx: &mut DB::Connection, write: Write) -> Result<WriteResult> {
        write.check_limits()?;
        if !tx.is_in_transaction() {
            return Err(Error::invalid_input(
                "`tx` has no transaction open; pass the transaction that `begin` returned",
            ));
        }
        self.0.check_open()?;
        let store = self.store();
        let mut session = Session::join_transaction(&store.database, tx, store.id)?;
        write::check_size(&store.database, &write)?;
        let apply = async move {
            let result = write::apply_in_transaction(&mut session, &write).await;
            session.finish_call(result).await
        };
        let awaited = "the timer's row, which another transaction may have locked";
        Ok(self.0.count_write(self.0.create_deadline().limit_write(awaited, apply).await?))
    }
}

impl<DB: SqlDatabase> ExpiryScheduler for SqlScheduler<DB> {
    fn backend(&self) -> &QueueHandle {
        &self.0
    }
}

impl<DB: SqlDatabase> fmt::Debug for SqlScheduler<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
