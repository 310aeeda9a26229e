//! One server and its connections.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use expiry_core::Result;
use redis::{ConnectionAddr, ConnectionInfo, FromRedisValue, ProtocolVersion, PushInfo};
use tokio::sync::Mutex;

use super::failure::run_with_timeout;
use super::{Connection, ConnectionRole};
use crate::scripts::Request;

/// One server.
pub struct Node {
    info: ConnectionInfo,
    timeout: Duration,
    connections: [Mutex<Option<Connection>>; 3],
    /// Whether its last request could not be sent, or was refused because its cluster or its master is down.
    pub is_unavailable: AtomicBool,
}

impl Node {
    pub fn new(info: ConnectionInfo, timeout: Duration) -> Arc<Self> {
        #[cfg(feature = "tls")]
        if matches!(info.addr(), ConnectionAddr::TcpTls { .. }) {
            super::tls::install_crypto_provider();
        }
        // The client reports that an idle connection was closed only with RESP3. Otherwise the first write after a
        // restart or an idle timeout would be sent on the closed connection, and its outcome would be unknown.
        let redis = info.redis_settings().clone().set_protocol(ProtocolVersion::RESP3);
        let tcp = info.tcp_settings().clone().set_nodelay(true);
        Arc::new(Self {
            info: info.set_redis_settings(redis).set_tcp_settings(tcp),
            timeout,
            connections: Default::default(),
            is_unavailable: AtomicBool::new(false),
        })
    }

    pub fn info(&self) -> &ConnectionInfo {
        &self.info
    }

    /// The settings of this node, for the node at `host` and `port`.
    pub fn create_peer_info(&self, host: String, port: u16) -> ConnectionInfo {
        replace_address(&self.info, host, port)
    }

    pub async fn send_request<T: FromRedisValue>(&self, role: ConnectionRole, request: &Request) -> Result<T> {
        Ok(self.get_connection(role).await?.send_request(request).await?)
    }

    pub async fn get_connection(&self, role: ConnectionRole) -> Result<Connection> {
        let slot = &self.connections[role as usize];
        let clone_if_open =
            |connection: &Option<Connection>| connection.as_ref().filter(|connection| connection.is_open()).cloned();
        if let Some(connection) = slot.try_lock().ok().and_then(|connection| clone_if_open(&connection)) {
            return Ok(connection);
        }
        let reconnect = async {
            let mut slot = slot.lock().await;
            match clone_if_open(&slot) {
                Some(connection) => Ok(connection),
                None => Ok(slot.insert(self.open_connection(role, |_| {}).await?).clone()),
            }
        };
        Box::pin(self.connect_with_timeout(reconnect)).await
    }

    /// Opens a connection that no other request uses, and passes its push messages to `on_push`.
    pub async fn open_dedicated_connection(
        &self,
        on_push: impl Fn(PushInfo) + Send + Sync + 'static,
    ) -> Result<Connection> {
        self.connect_with_timeout(self.open_connection(ConnectionRole::Read, on_push)).await
    }

    /// A node that has not completed the handshake within half of the call timeout is unavailable.
    async fn connect_with_timeout(&self, connect: impl Future<Output = Result<Connection>>) -> Result<Connection> {
        let result = run_with_timeout(self.timeout / 2, connect).await;
        result.map_err(|error| error.with_context(format_args!("cannot connect to Redis at {}", self.info.addr())))
    }

    async fn open_connection(
        &self,
        role: ConnectionRole,
        on_push: impl Fn(PushInfo) + Send + Sync + 'static,
    ) -> Result<Connection> {
        Connection::open(&self.info, role, self.timeout / 5, on_push).await
    }
}

/// `settings` with another host and port.
pub fn replace_address(settings: &ConnectionInfo, host: String, port: u16) -> ConnectionInfo {
    let mut address = settings.addr().clone();
    match &mut address {
        ConnectionAddr::TcpTls { host: tls_host, port: tls_port, .. } => (*tls_host, *tls_port) = (host, port),
        address => *address = ConnectionAddr::Tcp(host, port),
    }
    settings.clone().set_addr(address)
}
