//! The entries of a journal.

use serde::{Deserialize, Serialize};

/// Nanoseconds since 1970.
pub type Nanos = u64;

/// One line of a journal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Entry {
    /// A call is about to be made.
    Begin {
        /// Unique in the history.
        id: u64,
        /// The timer's key.
        key: String,
        /// A timestamp taken before the call.
        at: Nanos,
        /// The operation and its arguments.
        call: Call,
    },
    /// A call returned.
    End {
        /// The `id` of the matching `Begin`.
        id: u64,
        /// A timestamp taken after the call.
        at: Nanos,
        /// The call's result.
        reply: Reply,
    },
    /// A fault was injected.
    Fault {
        /// The fault's label in the report.
        kind: String,
        /// When the fault began.
        from: Nanos,
        /// When the fault could no longer affect a delivery.
        to: Nanos,
    },
    /// No claim is required in this interval, and every timer's delay is measured again from its end.
    Outage {
        /// When a fault began.
        from: Nanos,
        /// When it had healed or failed over. It equals `from` for a fault that leaves the store serving.
        to: Nanos,
    },
}

/// One operation on one key. A `version` identifies one schedule call, and is stored in its timer's payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are those of the scheduler's calls")]
pub enum Call {
    /// One timer of `schedule` or `schedule_many`.
    Schedule { version: u64, due: Due, keep_existing: bool },
    /// One key of `cancel` or `cancel_many`.
    Cancel,
    /// `reschedule`.
    Reschedule { due: Due },
    /// One timer that `claim` returned.
    Claim { version: u64, token: u64, deadline: Nanos, lease: Nanos },
    /// One settlement of `settle`.
    Settle { token: u64, effect: Effect },
    /// A handler's run.
    Run { version: u64, token: u64 },
}

/// The deadline that a call requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Due {
    /// An absolute time.
    At(Nanos),
    /// A relative delay. The deadline is this time if the store received the call immediately, and later otherwise.
    From(Nanos),
}

/// The part of an [`Outcome`](expiry_core::Outcome) that the checker uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Effect {
    /// The timer is deleted.
    Done,
    /// The timer is kept but not retried.
    Dead,
    /// The timer will run again with the same deadline, after this backoff.
    Requeue(Nanos),
    /// The timer will run again with this deadline.
    SetDeadline(Due),
    /// The lease ends this long from now.
    Extend(Nanos),
}

/// The result of a call: a status returned by the scheduler, or one of the last four variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants mirror the scheduler's results")]
pub enum Reply {
    Created,
    Replaced,
    Kept,
    Prevented,
    TooLate,
    NotFound,
    Moved,
    Recorded,
    Applied,
    Superseded,
    Stale,
    /// A claim leased the timer, or a handler finished it.
    Succeeded,
    /// A handler returned an error, which requests another run.
    Unfinished,
    /// An error that guarantees that nothing was written.
    Failed,
    /// The outcome is unknown: the call may have taken effect, or may take effect later.
    Unknown,
}
