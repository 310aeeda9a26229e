use std::time::Duration;

use super::check::{check_duration, check_queue_name};
use crate::{Capabilities, Capability, Error, Result};

/// The queue of a URL that names none.
pub const DEFAULT_QUEUE: &str = "default";

/// How long a call may take unless `?timeout=` is set.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(8);

/// The options that every backend has. A builder gets their setters from [`common_option_setters!`](crate::common_option_setters).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CommonOptions {
    /// `?queue=`
    pub queue: String,
    /// `?timeout=`
    pub timeout: Duration,
    /// `?require=`: the capabilities without which connecting fails.
    pub required_capabilities: Vec<Capability>,
    /// `?create=`: whether to create a queue that does not exist, with the file, tables or topics that it needs. If
    /// false, a durable backend stores nothing for such a queue and fails: with [`Error::queue_not_found`] if only
    /// the queue is missing.
    pub create: bool,
    /// `?migrate=`: whether to apply missing migrations of the stored format. If false, a missing one is an error.
    pub migrate: bool,
}

impl Default for CommonOptions {
    fn default() -> Self {
        let queue = DEFAULT_QUEUE.to_owned();
        Self { queue, timeout: DEFAULT_TIMEOUT, required_capabilities: Vec::new(), create: true, migrate: true }
    }
}

impl CommonOptions {
    /// Checks the queue's name and the timeout. A builder calls it before it connects.
    pub fn check_limits(&self) -> Result<()> {
        check_queue_name(&self.queue)?;
        check_duration("timeout", self.timeout)
    }

    /// Fails unless `capabilities` contains every required one.
    pub fn check_capabilities(&self, capabilities: Capabilities) -> Result<()> {
        let missing = self.required_capabilities.iter().filter(|&&required| !capabilities.contains(required));
        let missing: Vec<_> = missing.map(Capability::to_string).collect();
        missing.is_empty().ok_or_else(|| {
            Error::unsupported(format_args!(
                "the `require` option requires {}, which this backend lacks as deployed; use another backend or \
                 change the server's settings",
                missing.join(" and ")
            ))
        })
    }
}

/// Defines a setter for each of the [`CommonOptions`], in the `impl` of a builder that has them in the field `common`.
#[macro_export]
macro_rules! common_option_setters {
    () => {
        /// The queue's name; `default` by default.
        pub fn queue(mut self, name: impl Into<String>) -> Self {
            self.common.queue = name.into();
            self
        }

        /// The longest that a call may take; 8 s by default.
        pub fn timeout(mut self, timeout: ::std::time::Duration) -> Self {
            self.common.timeout = timeout;
            self
        }

        /// The capabilities without which connecting fails; none by default.
        pub fn require(mut self, capabilities: impl IntoIterator<Item = $crate::Capability>) -> Self {
            self.common.required_capabilities = capabilities.into_iter().collect();
            self
        }

        /// Whether to create a queue that does not exist, with its tables or topics; true by default. If false,
        /// nothing is stored for such a queue, and connecting fails.
        pub fn create(mut self, create: bool) -> Self {
            self.common.create = create;
            self
        }

        /// Whether to apply missing migrations of the stored format; true by default. Only SQL has any.
        pub fn migrate(mut self, migrate: bool) -> Self {
            self.common.migrate = migrate;
            self
        }
    };
}
