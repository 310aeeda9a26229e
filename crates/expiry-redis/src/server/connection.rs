//! One connection to a server.

use std::mem::DropGuard;
use std::time::Duration;

use expiry_core::{Error, Result};
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, Cmd, ConnectionInfo, FromRedisValue, PushInfo, Value};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::ConnectionRole;
use super::failure::{Failure, RetryAction, attach_source};
use crate::scripts::Request;

/// A multiplexed connection, which its clones share.
#[derive(Clone)]
pub struct Connection {
    inner: MultiplexedConnection,
    closed: CancellationToken,
    role: ConnectionRole,
    /// A request that is dropped after waiting this long closes the connection.
    response_timeout: Duration,
}

impl Connection {
    /// Connects to the server in `info`, and passes its push messages to `on_push`.
    pub async fn open(
        info: &ConnectionInfo,
        role: ConnectionRole,
        response_timeout: Duration,
        on_push: impl Fn(PushInfo) + Send + Sync + 'static,
    ) -> Result<Self> {
        let closed = CancellationToken::new();
        // The client drops its push sender when the connection ends, for whatever reason.
        let close_guard = closed.clone().drop_guard();
        let push_sender = move |push| {
            let _ = &close_guard;
            on_push(push);
            Ok::<_, !>(())
        };
        let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let config = config.set_push_sender(push_sender);
        let connect = async { Client::open(info.clone())?.get_multiplexed_async_connection_with_config(&config).await };
        let inner = connect.await.map_err(|error| Failure::from_connection_error(&error))?;
        Ok(Self { inner, closed, role, response_timeout })
    }

    pub fn is_open(&self) -> bool {
        !self.closed.is_cancelled()
    }

    pub async fn send_request<T: FromRedisValue>(&self, request: &Request) -> Result<T, Failure> {
        let mut response = self.send_command(&request.command).await?;
        if matches!(&response, Value::ServerError(error) if error.code() == "NOSCRIPT")
            && let Some(command) = request.to_eval_command()
        {
            response = self.send_command(&command).await?;
        }
        if let Value::ServerError(error) = &response {
            let failure = Failure::from_server_error(error, self.role);
            // The host name resolved to a replica, and may resolve to the new master after a reconnect.
            if failure.retry_action == RetryAction::FollowRedirect && !Failure::is_redirect(error) {
                self.closed.cancel();
            }
            return Err(failure);
        }
        // The parser's own message would quote the response, which may contain a payload.
        T::from_redis_value(response).map_err(|_| {
            Failure::from_lost_response(Error::unavailable("Redis sent a response of an unexpected type"), self.role)
        })
    }

    pub async fn subscribe_to_channels(&self, channels: &[String]) -> Result<()> {
        let result = self.inner.clone().subscribe(channels).await;
        result.map_err(|error| Failure::from_connection_error(&error).error.with_context("cannot subscribe"))
    }

    /// Waits until the connection is known to be broken.
    pub async fn wait_until_closed(&self) {
        self.closed.cancelled().await;
    }

    async fn send_command(&self, command: &Cmd) -> Result<Value, Failure> {
        // Closes the connection if the request times out, because the server may have failed without closing it.
        let timeout_guard = DropGuard::new(Instant::now(), |sent_at| {
            if sent_at.elapsed() >= self.response_timeout {
                self.closed.cancel();
            }
        });
        let response = self.inner.clone().send_packed_command(command).await;
        DropGuard::dismiss(timeout_guard);
        response.map_err(|error| {
            self.closed.cancel();
            let cause = Failure::from_connection_error(&error).error;
            let converted = Error::unavailable(format_args!("the connection to Redis failed: {cause}"));
            Failure::from_lost_response(attach_source(converted, &error), self.role)
        })
    }
}
