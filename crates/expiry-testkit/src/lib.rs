//! Servers, network faults and certificates for expiry's own tests.
//!
//! - [`url`] finds a server that all tests share.
//! - [`Server`] is a private one, for a test that crashes it or needs other settings.
//! - [`Proxy`] injects network faults between a client and a server.
//! - [`install_released_binary`] builds the last release's `expiry` command.
//! - `Certificates`, with the `tls` feature, makes a temporary certificate authority.

mod proxy;
#[cfg(feature = "tls")]
mod tls;
pub mod topology;

pub use proxy::Proxy;
#[cfg(feature = "tls")]
pub use tls::Certificates;
pub use xtask::{Kind, Ports, Server, ServerBuilder, install_released_binary, url_variable};

/// The URL of the shared server `name`: `POSTGRES`, `MYSQL`, `REDIS`, `KAFKA` or `ROCKETMQ`.
///
/// # Panics
/// If `EXPIRY_TEST_<NAME>_URL` is not set, because a skipped test would look like a passed one.
#[track_caller]
pub fn url(name: &str) -> String {
    match try_url(name) {
        Some(url) => url,
        None => panic!(
            "{} is not set; run `cargo xtask test`, or first `eval \"$(cargo xtask services up {})\"`",
            url_variable(name),
            name.to_lowercase()
        ),
    }
}

/// Like [`url`], for benchmarks, which may skip a server.
pub fn try_url(name: &str) -> Option<String> {
    std::env::var(url_variable(name)).ok().filter(|url| !url.is_empty())
}
