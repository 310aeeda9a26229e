//! The result of each write. Losing a race is a result, not an error.

use std::fmt;

macro_rules! write_result {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)*
            /// Stored by a backend that [does not report](crate::Capabilities::verdicts) what a write did.
            Recorded,
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $word,)*
                    Self::Recorded => "recorded",
                })
            }
        }
    };
}

write_result! {
    /// The result of [`schedule`](crate::ExpiryScheduler::schedule).
    Scheduled {
        /// The key had no timer.
        Created = "created",
        /// The key's timer was replaced, with fresh attempts.
        Replaced = "replaced",
        /// The key had a timer and [`keep_existing`](crate::Timer::keep_existing()) left it unchanged.
        Kept = "kept",
    }
}

write_result! {
    /// The result of [`cancel`](crate::ExpiryScheduler::cancel).
    Cancelled {
        /// The timer was never claimed, and now it never will be.
        Prevented = "prevented",
        /// The timer was claimed before. It will not be claimed again; a handler that is running is left to finish.
        TooLate = "too-late",
        /// There is no such timer. It may have finished.
        NotFound = "not-found",
    }
}

write_result! {
    /// The result of [`reschedule`](crate::ExpiryScheduler::reschedule).
    Rescheduled {
        /// The timer has its new deadline.
        Moved = "moved",
        /// The timer was claimed before, and is unchanged.
        TooLate = "too-late",
        /// There is no such timer, and none was created.
        NotFound = "not-found",
    }
}

write_result! {
    /// The result of [`retry`](crate::ExpiryScheduler::retry).
    Retried {
        /// The dead timer is due again, with fresh attempts.
        Revived = "revived",
        /// The timer is pending or running, and is unchanged.
        NotDead = "not-dead",
        /// There is no such timer.
        NotFound = "not-found",
    }
}
