//! Chooses among the hosts that a URL lists.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use expiry_core::backend::DEFAULT_TIMEOUT;
use expiry_core::{Error, Result};
use futures_util::StreamExt as _;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use sqlx::{ConnectOptions as _, Connection as _};
use tokio::time::timeout;

use crate::driver::{ConnectOptions, Driver};

/// Maximum time by which an unresponsive host delays the attempt on the next one.
const MAX_ATTEMPT_DELAY: Duration = Duration::from_secs(1);

/// Returns why the server cannot take writes, or `None` if it can.
pub type RoleCheck<C> = for<'a> fn(&'a mut C) -> BoxFuture<'a, sqlx::Result<Option<&'static str>>>;

pub struct Host<O> {
    pub options: O,
    /// The other of TLS and plain text, for a TLS mode that allows both. Used if the server refuses `options`.
    pub fallback_options: Option<O>,
}

/// The servers that a URL names.
pub struct Endpoint<D: Driver> {
    /// Never empty.
    pub hosts: Vec<Host<ConnectOptions<D>>>,
    pub role_check: Option<RoleCheck<D::Connection>>,
    /// Limits the attempt on each host.
    pub connect_timeout: Option<Duration>,
    /// The path of a SQLite file that must not be created.
    pub required_file: Option<String>,
    pub(super) call_timeout: Duration,
    /// The host of the latest connection, which is tried first.
    current_index: AtomicUsize,
}

impl<D: Driver> Endpoint<D> {
    pub fn new(options: ConnectOptions<D>) -> Self {
        Self::from_hosts(vec![Host { options, fallback_options: None }])
    }

    pub fn from_hosts(hosts: Vec<Host<ConnectOptions<D>>>) -> Self {
        let current_index = AtomicUsize::new(0);
        Self {
            hosts,
            role_check: None,
            connect_timeout: None,
            required_file: None,
            call_timeout: DEFAULT_TIMEOUT,
            current_index,
        }
    }

    /// Every host is tried within half of `call_timeout`.
    pub fn with_call_timeout(self, call_timeout: Duration) -> Self {
        Self { call_timeout, ..self }
    }

    /// Fails if `required_file` is missing. SQLite's own error would not name that cause.
    pub fn check_required_file(&self) -> Result<()> {
        match &self.required_file {
            Some(path) if matches!(std::fs::exists(path), Ok(false)) => {
                Err(Error::permanently_unavailable(format_args!(
                    "there is no SQLite database at {path:?}; check the path, or schedule a timer to create it"
                )))
            }
            _ => Ok(()),
        }
    }

    /// Returns a connection and the options that opened it. An attempt starts when the previous one fails or is slow;
    /// a slow one keeps running, so a distant server is still reached.
    pub(super) async fn open_connection(&self) -> sqlx::Result<(D::Connection, &ConnectOptions<D>)> {
        let (host_count, first_index) = (self.hosts.len(), self.current_index.load(Ordering::Relaxed));
        let attempt_delay = MAX_ATTEMPT_DELAY.min(self.call_timeout / 2 / host_count as u32);
        let mut indexes = (first_index..host_count).chain(0..first_index);
        let (mut attempts, mut failures) = (FuturesUnordered::new(), Vec::new());
        loop {
            if let Some(index) = indexes.next() {
                attempts.push(async move { (index, self.connect_to_host(&self.hosts[index]).await) });
            }
            match timeout(attempt_delay, attempts.next()).await {
                Ok(Some((index, Ok(opened)))) => {
                    self.current_index.store(index, Ordering::Relaxed);
                    return Ok(opened);
                }
                // As in libpq, a refused login ends the search.
                Ok(Some((_, Err(error)))) if host_count == 1 || is_login_refused(&error) => return Err(error),
                Ok(Some((index, Err(error)))) => {
                    failures.push(format!(
                        "{}: {}",
                        D::format_address(&self.hosts[index].options),
                        format_cause(&error)
                    ));
                }
                Ok(None) => return Err(io::Error::other(failures.join("; ")).into()),
                Err(_) => {}
            }
        }
    }

    async fn connect_to_host<'a>(
        &self,
        host: &'a Host<ConnectOptions<D>>,
    ) -> sqlx::Result<(D::Connection, &'a ConnectOptions<D>)> {
        let attempt = async {
            let (mut connection, options) = Self::negotiate_tls(host).await.map_err(convert_certificate_error)?;
            if let Some(check_role) = self.role_check
                && let Some(reason) = check_role(&mut connection).await?
            {
                let _ = connection.close().await;
                // An I/O error is transient, and so is this: the server may be promoted.
                return Err(io::Error::other(reason).into());
            }
            Ok((connection, options))
        };
        let Some(limit) = self.connect_timeout else { return attempt.await };
        let message = || format!("no connection within the URL's connect timeout of {limit:?}");
        timeout(limit, attempt).await.map_err(|_| io::Error::new(io::ErrorKind::TimedOut, message()))?
    }

    async fn negotiate_tls(host: &Host<ConnectOptions<D>>) -> sqlx::Result<(D::Connection, &ConnectOptions<D>)> {
        let first_error = match host.options.connect().await {
            Ok(connection) => return Ok((connection, &host.options)),
            Err(error) => error,
        };
        // 28000 is a rejection by pg_hba.conf, whose rules can differ between TLS and plain text.
        let can_retry = is_tls_unsupported(&first_error) || has_sqlstate(&first_error, &["28000"]);
        let Some(options) = host.fallback_options.as_ref().filter(|_| can_retry) else { return Err(first_error) };
        match options.connect().await {
            Err(error) if is_tls_unsupported(&error) => Err(first_error),
            result => Ok((result?, options)),
        }
    }
}

fn has_sqlstate(error: &sqlx::Error, states: &[&str]) -> bool {
    error.as_database_error().and_then(|error| error.code()).is_some_and(|code| states.contains(&&*code))
}

/// A refused user, password or database.
fn is_login_refused(error: &sqlx::Error) -> bool {
    has_sqlstate(error, &["28000", "28P01", "3D000", "42000"])
}

/// sqlx distinguishes this from other TLS errors by its text alone.
fn is_tls_unsupported(error: &sqlx::Error) -> bool {
    matches!(error, sqlx::Error::Tls(cause) if cause.to_string() == "server does not support TLS")
}

fn format_cause(error: &sqlx::Error) -> String {
    match error {
        sqlx::Error::Io(cause) => cause.to_string(),
        sqlx::Error::Database(cause) => cause.message().to_owned(),
        _ => error.to_string(),
    }
}

/// OpenSSL accepts a self-signed CA certificate as the server's own, and rustls does not.
fn convert_certificate_error(error: sqlx::Error) -> sqlx::Error {
    match error {
        sqlx::Error::Io(cause) if cause.to_string().contains("CaUsedAsEndEntity") => sqlx::Error::Tls(
            "the server's certificate is a CA certificate, which rustls refuses; reissue it with CA:FALSE".into(),
        ),
        _ => error,
    }
}
