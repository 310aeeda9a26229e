//! Tests against real brokers: the shared one, and private ones for special settings and for faults.

mod admin;
mod connecting;
mod consuming;
mod crashes;
mod failover;
mod faults;
mod mock;
#[cfg(feature = "tls")]
mod security;
mod short_delays;
mod support;
mod topics;
mod upgrade;

expiry_conformance::conformance_tests!(timer, async |queue| support::open(&support::get_shared_url(), queue, "").await);
expiry_conformance::conformance_tests!(levels, async |queue| support::open(
    &support::get_shared_url(),
    queue,
    "&delay=levels"
)
.await);
