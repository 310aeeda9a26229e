use std::sync::Arc;

use expiry_core::backend::StoreUrl;
use expiry_core::{Capabilities, Capability, Error, ExpiryScheduler, Result, create_lazy_scheduler};

/// Opens the queue that `url` names, on the backend that its scheme names.
///
/// Every backend takes `?queue=NAME` (by default `default`), `?timeout=8s` for each call, and
/// `?require=durable,shared,keyed,verdicts` to refuse a deployment that lacks any of those
/// [`Capabilities`](crate::Capabilities). Each call with an in-process URL makes a new, empty store.
///
/// # Errors
/// An unknown scheme or option, a backend whose feature is off, an unmet requirement, or a store that cannot be
/// reached or is configured to lose timers.
pub async fn connect(url: &str) -> Result<Arc<dyn ExpiryScheduler>> {
    open_url(StoreUrl::parse(url)?).await
}

/// Like [`connect`], but returns at once, so that a service can start while its store is down.
///
/// Each call tries to connect until one succeeds, and fails with `Unavailable` meanwhile; a worker keeps retrying.
/// Until then [`capabilities`](ExpiryScheduler::capabilities) does not report `durable`, and `require=durable` is unchecked.
///
/// # Errors
/// An unknown scheme or option, or a backend whose feature is off.
pub fn connect_lazy(url: &str) -> Result<Arc<dyn ExpiryScheduler>> {
    let url = StoreUrl::parse(url)?;
    let (capabilities, options) = (check_url(url.clone())?, url.clone().take_common()?);
    // Only `durable` depends on the server.
    options.check_capabilities(capabilities.with_flag(Capability::Durable, true))?;
    Ok(create_lazy_scheduler(options, capabilities, move || open_url(url.clone())))
}

/// Lists each backend once: its feature, its schemes, how to open it, and how to check its URL without connecting.
macro_rules! define_backends {
    ($url:ident; $($feature:literal: $($scheme:literal)|+ => ($open:expr, $check:expr),)+) => {
        pub(crate) async fn open_url($url: StoreUrl) -> Result<Arc<dyn ExpiryScheduler>> {
            match $url.scheme() {
                $(#[cfg(feature = $feature)] $($scheme)|+ => $open,)+
                scheme => Err(create_scheme_error(scheme)),
            }
        }

        fn check_url($url: StoreUrl) -> Result<Capabilities> {
            match $url.scheme() {
                $(#[cfg(feature = $feature)] $($scheme)|+ => $check,)+
                scheme => Err(create_scheme_error(scheme)),
            }
        }

        fn create_scheme_error(scheme: &str) -> Error {
            let feature = match scheme {
                $($($scheme)|+ => $feature,)+
                _ => {
                    let expected = [$($($scheme),+),+].join(", ");
                    return Error::invalid_input(format_args!("unknown URL scheme {scheme:?}; expected one of {expected}"));
                }
            };
            Error::unsupported(format_args!("{scheme}:// needs the `{feature}` feature of expiry, which is disabled in this build"))
        }
    };
}

define_backends! {
    url;
    "wheel": "wheel" => (Ok(Arc::new(crate::WheelScheduler::from_url(url)?)), crate::WheelScheduler::check_url(url)),
    "delay-queue": "delay-queue"
        => (Ok(Arc::new(crate::DelayQueueScheduler::from_url(url)?)), crate::DelayQueueScheduler::check_url(url)),
    "sqlite": "sqlite" => (crate::sql::connect(url).await, crate::sql::check_url(url)),
    "postgres": "postgres" | "postgresql" => (crate::sql::connect(url).await, crate::sql::check_url(url)),
    "mysql": "mysql" | "mariadb" => (crate::sql::connect(url).await, crate::sql::check_url(url)),
    "redis": "redis" | "rediss" | "redis+cluster" | "rediss+cluster" | "redis+sentinel" | "rediss+sentinel"
        | "redis+unix" | "valkey" | "valkeys" | "valkey+unix" | "unix"
        => (crate::redis::connect(url).await, crate::redis::check_url(url)),
    "kafka": "kafka" => (crate::kafka::connect(url).await, crate::kafka::check_url(url)),
    "rocketmq": "rocketmq" => (crate::rocketmq::connect(url).await, crate::rocketmq::check_url(url)),
}
