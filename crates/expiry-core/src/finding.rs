use std::time::{Duration, SystemTime};

/// The severity of a [`Finding`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Severity {
    /// The check passed.
    Ok,
    /// Timers can be late, or lost in a rare fault.
    Warning,
    /// Timers can be lost.
    Problem,
}

/// The result of one check by [`diagnose`](crate::ExpiryScheduler::diagnose).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// What was checked, in a word or two.
    pub check: &'static str,
    /// Its severity.
    pub severity: Severity,
    /// What was observed.
    pub message: String,
    /// How to fix it, unless the check passed.
    pub fix: Option<String>,
}

impl Finding {
    /// A check that passed.
    pub fn ok(check: &'static str, message: impl Into<String>) -> Self {
        Self { check, severity: Severity::Ok, message: message.into(), fix: None }
    }

    /// A [`Severity::Warning`].
    pub fn warning(check: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { check, severity: Severity::Warning, message: message.into(), fix: Some(fix.into()) }
    }

    /// A [`Severity::Problem`].
    pub fn problem(check: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { severity: Severity::Problem, ..Self::warning(check, message, fix) }
    }

    /// Compares this machine's clock with a reading of the server's, taken just now.
    pub fn clock_skew(server_time: SystemTime) -> Self {
        const MAX_SKEW: Duration = Duration::from_secs(1);
        let (skew, direction) = match SystemTime::now().duration_since(server_time) {
            Ok(skew) => (skew, "ahead of"),
            Err(negative) => (negative.duration(), "behind"),
        };
        let message = format!("this machine's clock is {} ms {direction} the server's", skew.as_millis());
        match skew <= MAX_SKEW {
            true => Self::ok("clock", message),
            false => Self::warning("clock", message, "synchronise both machines with NTP"),
        }
    }
}
