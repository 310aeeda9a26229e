//! A client for the few requests of RocketMQ's remoting protocol that timers need.

mod broker;
mod cluster;
mod connection;
mod credentials;
mod endpoint;
mod fan_out;
mod frame;
mod message;
mod probes;
mod receipt;
mod route;
mod settings;
mod tls;
mod topic;
mod topic_spec;

pub use broker::{Broker, MAX_POP_COUNT, PopRequest, PopResponse};
pub use cluster::Cluster;
pub use credentials::Credentials;
pub use endpoint::Connector;
pub use message::{Delay, OutgoingMessage, StoredMessage};
pub use receipt::Receipt;
pub use settings::Settings;
pub use tls::{Tls, TlsOptions};
pub use topic::{NO_WRITABLE_BROKER, Topic};
pub use topic_spec::{IfMissing, TopicSpec};

/// Request codes.
mod request_code {
    pub const CREATE_TOPIC: i32 = 17;
    pub const BROKER_CONFIG: i32 = 26;
    pub const CHECK_CLIENT_CONFIG: i32 = 46;
    pub const ROUTE: i32 = 105;
    pub const CLUSTER_INFO: i32 = 106;
    pub const CREATE_GROUP: i32 = 200;
    pub const LIST_GROUPS: i32 = 201;
    pub const SEND: i32 = 310;
    pub const TOPIC_CONFIG: i32 = 351;
    pub const POP: i32 = 200_050;
    pub const ACK: i32 = 200_051;
    pub const CHANGE_INVISIBLE_TIME: i32 = 200_053;
    pub const BATCH_ACK: i32 = 200_151;
}

/// Response codes.
mod response_code {
    pub const OK: i32 = 0;
    pub const SYSTEM_ERROR: i32 = 1;
    pub const BUSY: i32 = 2;
    pub const UNSUPPORTED_REQUEST: i32 = 3;
    pub const FLUSH_TIMEOUT: i32 = 10;
    pub const NO_REPLICA: i32 = 11;
    pub const REPLICA_TIMEOUT: i32 = 12;
    pub const ILLEGAL_MESSAGE: i32 = 13;
    pub const NO_PERMISSION: i32 = 16;
    pub const NO_TOPIC: i32 = 17;
    pub const NO_GROUP: i32 = 26;
    pub const POLL_TIMEOUT: i32 = 210;
}

/// The bytes from a server are not what the protocol allows.
#[derive(Debug, PartialEq, Eq)]
struct Malformed;

impl From<bytes::TryGetError> for Malformed {
    fn from(_: bytes::TryGetError) -> Self {
        Self
    }
}

/// Splits off the first `length` bytes.
fn split_prefix<'a>(input: &mut &'a [u8], length: usize) -> Result<&'a [u8], Malformed> {
    input.split_off(..length).ok_or(Malformed)
}
