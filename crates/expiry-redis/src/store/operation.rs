//! Encodes writes as script arguments, and decodes their result codes.

use expiry_core::backend::transition::{Op, WriteResult};
use expiry_core::backend::{Millis, Write, ceil_millis};
use expiry_core::{Cancelled, Deadline, History, Outcome, Rescheduled, Retried, Scheduled, Settled, Token};

use crate::layout::Shard;
use crate::options::Options;
use crate::record::{ERROR_PREFIX, FORMAT};
use crate::scripts::{self, Request};

/// The result code with which a fast script defers a write to `change.lua`.
pub const DEFERRED: u8 = b'?';
/// The result codes of writes that always change a record.
pub const CHANGED: &[u8] = b"CRPMVDEFS";

/// Which script applies a write. The first three handle the common cases with a few commands for a whole batch.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Route {
    Create {
        keep_existing: bool,
    },
    Cancel,
    Finish,
    /// A server at `maxmemory` must reject a write that adds a timer and accept any other, so the two never share a
    /// script call.
    Change {
        adds_timer: bool,
    },
}

impl Route {
    pub fn select_fastest(op: &Op) -> Self {
        match *op {
            Op::Schedule { keep_existing, history: None, .. } => Self::Create { keep_existing },
            Op::Cancel => Self::Cancel,
            Op::Settle(_, Outcome::Done) => Self::Finish,
            _ => Self::select_general(op),
        }
    }

    pub fn select_general(op: &Op) -> Self {
        Self::Change { adds_timer: matches!(op, Op::Schedule { .. }) }
    }

    /// Builds the script call for `writes`, which must all have this route.
    pub fn build_request<'a>(
        self,
        shard: &Shard,
        options: &Options,
        writes: impl Iterator<Item = &'a Write> + Clone,
    ) -> Request {
        let keys = shard.script_keys();
        let append_keys =
            |request| writes.clone().fold(request, |request: Request, write| request.arg(write.key.as_str()));
        match self {
            Self::Create { keep_existing } => append_timers(
                append_signal_arguments(scripts::CREATE.create_request(&keys), options).arg(keep_existing),
                writes,
            ),
            Self::Cancel => append_keys(scripts::CANCEL.create_request(&keys)),
            Self::Finish => {
                let get_token = |write: &Write| if let Op::Settle(token, _) = write.op { token.0 } else { 0 };
                let tokens: Vec<u8> = writes.clone().flat_map(|write| get_token(write).to_be_bytes()).collect();
                append_keys(scripts::FINISH.create_request(&keys).arg(tokens))
            }
            Self::Change { adds_timer } => writes.fold(
                append_signal_arguments(scripts::CHANGE.create_request(&keys), options).arg(!adds_timer),
                append_write,
            ),
        }
    }
}

/// Builds the script call that quarantines `keys`: records claimed with `token` that the client cannot decode.
pub fn build_quarantine_request(shard: &Shard, options: &Options, keys: &[Vec<u8>], token: Token) -> Request {
    let request = append_signal_arguments(scripts::CHANGE.create_request(&shard.script_keys()), options).arg(true);
    keys.iter().fold(request, |request, key| request.arg((key, "quarantine", 0, &token.0.to_be_bytes()[..], "")))
}

/// Appends the wake mode and the signal horizon. The horizon is at least a minute, because a worker's poll interval may
/// be longer than that of this process.
fn append_signal_arguments(request: Request, options: &Options) -> Request {
    request.arg(options.wake.as_str()).arg(ceil_millis(options.poll_interval()).max(60_000))
}

fn append_timers<'a>(mut request: Request, writes: impl Iterator<Item = &'a Write> + Clone) -> Request {
    let timers = writes.filter_map(|write| match &write.op {
        Op::Schedule { deadline, payload, .. } => Some((&write.key, *deadline, payload)),
        _ => None,
    });
    let deadlines: Vec<u8> =
        timers.clone().flat_map(|(_, deadline, _)| (encode_deadline(deadline) as f64).to_be_bytes()).collect();
    request.command.arg(deadlines);
    let mut stored_payload = vec![FORMAT];
    for (key, _, payload) in timers {
        stored_payload.truncate(1);
        stored_payload.extend_from_slice(payload);
        request.command.arg(key.as_str()).arg(&stored_payload);
    }
    request
}

fn append_write(request: Request, write: &Write) -> Request {
    let encode_error = |error: &str| [&[ERROR_PREFIX], error.as_bytes()].concat();
    let (name, time, data, detail) = match &write.op {
        Op::Schedule { deadline, payload, keep_existing, history } => {
            let History { attempts, claimed, dead, last_error } = history.as_deref().cloned().unwrap_or_default();
            let flags = [*keep_existing, dead, claimed].map(u8::from);
            let detail =
                [&flags[..], &attempts.to_be_bytes(), &last_error.as_deref().map(encode_error).unwrap_or_default()];
            ("schedule", encode_deadline(*deadline), [&[FORMAT], &payload[..]].concat(), detail.concat())
        }
        Op::Cancel => ("cancel", 0, Vec::new(), Vec::new()),
        Op::Reschedule(deadline) => ("reschedule", encode_deadline(*deadline), Vec::new(), Vec::new()),
        Op::Retry => ("revive", 0, Vec::new(), Vec::new()),
        Op::Settle(token, outcome) => {
            let (name, time, error) = match outcome {
                Outcome::Done => ("done", 0, None),
                Outcome::Retry { after, error } => {
                    ("retry", encode_deadline(Deadline::After(*after)), Some(encode_error(error)))
                }
                Outcome::Snooze(deadline) => ("snooze", encode_deadline(*deadline), None),
                Outcome::Again(deadline) => ("again", encode_deadline(*deadline), None),
                Outcome::Dead { error } => ("dead", 0, Some(encode_error(error))),
                Outcome::Release { after } if after.is_zero() => ("release", 0, None),
                Outcome::Release { after } => ("release", encode_deadline(Deadline::After(*after)), None),
                Outcome::Extend(lease) => ("extend", ceil_millis(*lease) as i64, None),
            };
            (name, time, token.0.to_be_bytes().to_vec(), error.unwrap_or_default())
        }
    };
    request.arg((write.key.as_str(), name, time, data, detail))
}

/// Encodes `deadline` for `resolve_deadline` in `clock.lua`.
fn encode_deadline(deadline: Deadline) -> i64 {
    match deadline {
        Deadline::At(time) => time.min(Millis::MAX).0 as i64,
        Deadline::After(delay) => -1 - (Millis(0) + delay).0 as i64,
    }
}

pub fn decode_result(op: &Op, result_code: u8) -> Option<WriteResult> {
    Some(match (op, result_code) {
        (Op::Schedule { .. }, b'C') => WriteResult::Scheduled(Scheduled::Created),
        (Op::Schedule { .. }, b'R') => WriteResult::Scheduled(Scheduled::Replaced),
        (Op::Schedule { .. }, b'K') => WriteResult::Scheduled(Scheduled::Kept),
        (Op::Cancel, b'P') => WriteResult::Cancelled(Cancelled::Prevented),
        (Op::Cancel, b'L') => WriteResult::Cancelled(Cancelled::TooLate),
        (Op::Cancel, b'N') => WriteResult::Cancelled(Cancelled::NotFound),
        (Op::Reschedule(_), b'M') => WriteResult::Rescheduled(Rescheduled::Moved),
        (Op::Reschedule(_), b'L') => WriteResult::Rescheduled(Rescheduled::TooLate),
        (Op::Reschedule(_), b'N') => WriteResult::Rescheduled(Rescheduled::NotFound),
        (Op::Retry, b'V') => WriteResult::Retried(Retried::Revived),
        (Op::Retry, b'A') => WriteResult::Retried(Retried::NotDead),
        (Op::Retry, b'N') => WriteResult::Retried(Retried::NotFound),
        (Op::Settle(..), b'D') => WriteResult::Settled(Settled::Applied),
        (Op::Settle(..), b'E') => WriteResult::Settled(Settled::ExtendedAfterReplace),
        (Op::Settle(..), b'F') => WriteResult::Settled(Settled::ExtendedAfterCancel),
        (Op::Settle(..), b'S') => WriteResult::Settled(Settled::Superseded),
        (Op::Settle(..), b'X') => WriteResult::Settled(Settled::Stale),
        _ => return None,
    })
}
