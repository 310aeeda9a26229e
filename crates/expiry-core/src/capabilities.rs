use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::{Error, Result};

/// How a backend differs from the others. Shared code reads these, never a backend's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Acknowledged timers survive `kill -9` of any process, the server included.
    pub durable: bool,
    /// Several processes can use one queue.
    pub shared: bool,
    /// A key has at most one timer, which can be cancelled, replaced and inspected.
    pub keyed: bool,
    /// A write returns what it did, rather than `Recorded`.
    pub verdicts: bool,
    /// How late the backend's design can make a timer, with an idle worker and no fault.
    pub resolution: Duration,
}

/// One flag of [`Capabilities`], as the `require` option names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Capability {
    /// [`Capabilities::durable`]
    Durable,
    /// [`Capabilities::shared`]
    Shared,
    /// [`Capabilities::keyed`]
    Keyed,
    /// [`Capabilities::verdicts`]
    WriteResults,
}

impl Capabilities {
    /// Every flag set, with this `resolution`. A backend then clears flags with [`with_flag`](Self::with_flag).
    pub const fn with_all_flags(resolution: Duration) -> Self {
        Self { durable: true, shared: true, keyed: true, verdicts: true, resolution }
    }

    /// Sets or clears one flag.
    #[must_use]
    pub const fn with_flag(mut self, capability: Capability, is_set: bool) -> Self {
        *match capability {
            Capability::Durable => &mut self.durable,
            Capability::Shared => &mut self.shared,
            Capability::Keyed => &mut self.keyed,
            Capability::WriteResults => &mut self.verdicts,
        } = is_set;
        self
    }

    /// Whether the flag is set.
    pub fn contains(&self, capability: Capability) -> bool {
        self.with_flag(capability, true) == *self
    }
}

impl Capability {
    fn name(&self) -> &'static str {
        match self {
            Self::Durable => "durable",
            Self::Shared => "shared",
            Self::Keyed => "keyed",
            Self::WriteResults => "verdicts",
        }
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Capability {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let mut all = [Self::Durable, Self::Shared, Self::Keyed, Self::WriteResults].into_iter();
        all.find(|capability| capability.name() == name.trim())
            .ok_or_else(|| Error::invalid_input("expected a list of durable, shared, keyed and verdicts"))
    }
}
