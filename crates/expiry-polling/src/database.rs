//! The connections and settings that all queues of one database share.

use std::fmt;
use std::time::Duration;

use expiry_core::backend::{CallDeadline, Caller};
use expiry_core::{Error, ErrorReason, Result};

use crate::connections::Connections;
use crate::connector::{Connector, Source};
use crate::driver::{Driver, ErrorClass, SessionSql, classify_error, describe_cause, is_safe_source, is_timeout};
use crate::pool::Checkout;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub timeout: Duration,
    pub poll_interval: Duration,
    /// Limits the connections for the application's calls, unless those use its pool.
    pub max_connections: usize,
    /// Whether a missing schema or queue is created.
    pub create: bool,
    /// Whether missing migrations are applied.
    pub migrate: bool,
}

pub struct Database<D: Driver> {
    pub settings: Settings,
    pub connections: Connections<D>,
    /// Held by the session that is writing, if the database has a single writer.
    pub writer: tokio::sync::Mutex<()>,
    pub sql: SessionSql,
    pub shared: D::Shared,
}

impl<D: Driver> Database<D> {
    pub fn new(source: Source<D>, settings: Settings) -> Self {
        Self {
            settings,
            connections: Connections::new(Connector::new(source), settings.timeout, settings.max_connections),
            writer: tokio::sync::Mutex::default(),
            sql: D::build_session_sql(settings.timeout),
            shared: D::Shared::default(),
        }
    }

    pub fn address(&self) -> &str {
        &self.connections.connector.address
    }

    /// The database's product and address, for messages.
    pub fn location(&self) -> String {
        format!("{} at {}", D::NAME, self.address())
    }

    /// Waits for a connection. It times out before `deadline`, so that the error is `Unavailable` and names the cause.
    pub async fn check_out(&self, caller: Caller, deadline: CallDeadline) -> Result<Checkout<'_, D>> {
        D::check_storage(&self.shared)?;
        let awaited = fmt::from_fn(|f| {
            write!(f, "a connection to {} ({})", self.location(), self.connections.describe_wait(caller))
        });
        let checkout =
            async { self.connections.check_out(caller).await.map_err(|error| self.convert_error(error, false)) };
        deadline.limit_before_send(awaited, checkout).await
    }

    /// Converts a sqlx error. An interrupted statement has an unknown outcome if `may_have_committed`.
    pub fn convert_error(&self, error: sqlx::Error, may_have_committed: bool) -> Error {
        let message = format!("{}: {}", self.location(), describe_cause(&error));
        let mut converted = match classify_error::<D>(&error) {
            // The same path was opened before, so a resource such as file descriptors has run out.
            ErrorClass::CannotOpen(_) if self.connections.has_connected() => Error::unavailable(message),
            ErrorClass::Permanent(fix) | ErrorClass::CannotOpen(fix) => {
                Error::permanently_unavailable(format_args!("{message}; {fix}"))
            }
            ErrorClass::AccessDenied(fix) => Error::access_denied(format_args!("{message}; {fix}")),
            ErrorClass::Busy => {
                Error::unavailable(format_args!("{message}; another transaction holds its one write lock"))
                    .with_reason(ErrorReason::TimedOut)
            }
            ErrorClass::ReadOnly => Error::unavailable(format_args!("{message}; connect to the primary")),
            ErrorClass::Interrupted if may_have_committed => Error::outcome_unknown(message),
            ErrorClass::Interrupted | ErrorClass::Transient | ErrorClass::Locked | ErrorClass::ConnectionLimit => {
                Error::unavailable(message)
            }
        };
        if is_timeout(&error) {
            converted = converted.with_reason(ErrorReason::TimedOut);
        }
        if is_safe_source::<D>(&error) { converted.with_source(error) } else { converted }
    }
}
