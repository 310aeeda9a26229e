//! The kinds of request that have separate connections.

/// Selects which of a node's connections a request uses. Each is opened on first use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectionRole {
    /// The application's writes, which `WAIT` can block.
    Application,
    /// Claims and settlements.
    Worker,
    /// Requests that are safe to repeat.
    Read,
}
