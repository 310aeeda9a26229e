//! Converts errors of the server and the client library, and classifies them for retries.

use std::fmt::Display;
use std::time::Duration;

use expiry_core::{Error, ErrorReason, Result};
use redis::{ErrorKind, RedisError, ServerError};

use super::ConnectionRole;

pub struct Failure {
    pub error: Error,
    pub retry_action: RetryAction,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RetryAction {
    /// The node is the master, and a retry would fail in the same way.
    None,
    /// The node is the master, but rejects requests until its state changes.
    RetryLater,
    /// The request may have run. Refresh the topology before the next request.
    Reconnect,
    /// The request did not run. Retry it if another node is now the master.
    TryOtherNode,
    /// The request did not run, because the slot has moved or is migrating. Retry it after a short delay.
    FollowRedirect,
}

impl Failure {
    pub fn from_connection_error(error: &RedisError) -> Self {
        let is_login_error =
            error.kind() == ErrorKind::AuthenticationFailed || matches!(error.code(), Some("WRONGPASS" | "NOAUTH"));
        let text = match (error.code(), error.detail()) {
            (Some(code), Some(detail)) => sanitize_message(format_args!("{code} {detail}")),
            _ => sanitize_message(error),
        };
        let converted = if is_login_error {
            Error::access_denied("the login was refused; check the user name and password")
        } else if error.code() == Some("NOPERM") || text.contains("no permissions") {
            create_permission_error(&text)
        } else if text.contains("DB index is out of range") || text.contains("SELECT is not allowed") {
            Error::invalid_input(format_args!("the server has no database with the URL's number: {text}"))
        } else if text.contains("CaUsedAsEndEntity") {
            Error::access_denied(
                "the server's certificate is marked as a certificate authority, which rustls refuses; create it with \
                 `basicConstraints=critical,CA:FALSE`, or sign it with a separate authority and name that in `tls_ca`",
            )
        } else if error.kind() == ErrorKind::RESP3NotSupported || text.contains("unknown command") {
            Error::unsupported("the server does not support RESP3; expiry needs Redis 6.2 or later, or Valkey")
        } else if error.kind() == ErrorKind::Parse {
            Error::unavailable("the response is not RESP; check the port, and whether it needs rediss://")
        } else if error.is_connection_dropped() && !error.is_connection_refusal() {
            Error::unavailable(format_args!("the server closed the connection ({text})"))
        } else {
            Error::unavailable(text)
        };
        Self::from_unsent_request(attach_source(converted, error))
    }

    /// There was no connection to send the request on.
    pub fn from_unsent_request(error: Error) -> Self {
        Self { error, retry_action: RetryAction::TryOtherNode }
    }

    /// The request was sent, but no valid response arrived.
    pub fn from_lost_response(error: Error, role: ConnectionRole) -> Self {
        let error = if role == ConnectionRole::Read { error } else { error.into_outcome_unknown() };
        Self { error, retry_action: RetryAction::Reconnect }
    }

    pub fn is_connection_lost(&self) -> bool {
        self.retry_action == RetryAction::Reconnect
    }

    /// While a slot migrates, a shard's keys are split between two nodes and neither can run a script on them all. So
    /// `ASK` is retried like `TRYAGAIN`, until the response becomes `MOVED`.
    pub fn is_redirect(error: &ServerError) -> bool {
        matches!(error.code(), "MOVED" | "ASK" | "TRYAGAIN")
    }

    pub fn from_server_error(error: &ServerError, role: ConnectionRole) -> Self {
        let text = sanitize_message(format_args!("{} {}", error.code(), error.details().unwrap_or_default()));
        // Redis 6.2 wraps the error of a script's command in another error.
        let has_code = |code: &str| error.code() == code || text.contains(&format!("-{code} "));
        let create_unavailable_error = || Error::unavailable(format_args!("Redis refused the call: {text}"));
        let (converted, retry_action) = if Self::is_redirect(error) || has_code("READONLY") {
            (create_unavailable_error(), RetryAction::FollowRedirect)
        } else if has_code("CLUSTERDOWN") || has_code("MASTERDOWN") {
            (create_unavailable_error(), RetryAction::TryOtherNode)
        } else if has_code("OOM") {
            let message = "Redis is out of memory; raise `maxmemory`, or let workers and cancels drain the queue";
            (Error::unavailable(message), RetryAction::RetryLater)
        } else if ["LOADING", "BUSY", "MISCONF", "NOREPLICAS"].into_iter().any(has_code) {
            (create_unavailable_error(), RetryAction::RetryLater)
        } else if matches!(error.code(), "NOPERM" | "NOAUTH") {
            (create_permission_error(&text), RetryAction::None)
        } else if text.contains("ACL failure in script") || text.contains("The user executing the script") {
            // The script's earlier commands have run, so the outcome of an application's write is unknown.
            let error = create_permission_error(&text);
            (if role == ConnectionRole::Application { error.into_outcome_unknown() } else { error }, RetryAction::None)
        } else if text.starts_with("ERR unknown command") {
            (
                Error::unsupported(format_args!("a command is renamed or disabled on the server: {text}")),
                RetryAction::None,
            )
        } else if text.contains("cluster support disabled") {
            (Error::invalid_input("the server is not part of a cluster; use redis://"), RetryAction::None)
        } else {
            // A script that fails halfway keeps what it has written.
            let error = Error::unavailable(format_args!("Redis returned an error: {text}"));
            (Self::from_lost_response(error, role).error, RetryAction::None)
        };
        Self { error: attach_source(converted, &error.clone().into()), retry_action }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

/// Limits `request` to `timeout`, for a connection or a background task. A call's own limit is its `CallDeadline`.
pub async fn run_with_timeout<T>(timeout: Duration, request: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(timeout, request).await.unwrap_or_else(|_| {
        Err(Error::unavailable(format_args!("no response within {timeout:?}")).with_reason(ErrorReason::TimedOut))
    })
}

/// Attaches `source` unless it may quote a password or a payload, as a parse error and an unknown command's error do.
pub fn attach_source(error: Error, source: &RedisError) -> Error {
    let text = source.to_string();
    let may_quote_data =
        source.kind() == ErrorKind::Parse || text.contains("unknown command") || text.contains(", with args");
    if may_quote_data { error } else { error.with_source(source.clone()) }
}

fn create_permission_error(server_message: &str) -> Error {
    Error::access_denied(format_args!("the Redis user lacks a permission: {server_message}"))
}

/// Formats `text` as one line of at most 300 characters. Omits the arguments that the server repeats after an unknown
/// command, because they may contain a password or a payload.
fn sanitize_message(text: impl Display) -> String {
    let text = text.to_string();
    let text = text.split(", with args").next().unwrap_or_default();
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).take(300).collect()
}
