//! A timer as a row of `expiry_timers`.

use std::fmt::{Display, Write as _};

use expiry_core::backend::Millis;
use expiry_core::backend::transition::{Phase, Record};
use expiry_core::{Key, Timer, TimerInfo, Token};

use crate::driver::Driver;

/// The values of the `state` column, which is NULL for a pending timer.
pub const RUNNING: i64 = 1;
pub const REPLACED: i64 = 2;
/// Without a token, this marks a placeholder row, which exists only to be locked.
pub const CANCELLED: i64 = 3;
pub const DEAD: i64 = 4;

/// The `attempts` column saturates at this value.
pub const MAX_ATTEMPTS: u32 = u32::MAX;

/// The columns that [`Row::read`] expects.
pub const COLUMNS: &str = "timer_key, due, deadline, state, token, attempts, lapses, last_error, payload";
/// [`COLUMNS`] without `payload`.
pub const METADATA_COLUMNS: &str = "timer_key, due, deadline, state, token, attempts, lapses, last_error";

/// Maximum bytes that one row adds to a statement, excluding its payload: a hexadecimal key, an error and numbers.
pub const MAX_ROW_BYTES: usize = 2 * 512 + 1024 + 256;

pub struct Row {
    pub key: Vec<u8>,
    /// The column `due`, which `record` does not keep if the row is unreadable.
    pub stored_due: i64,
    /// `None` for a placeholder.
    pub record: Option<Record>,
    /// Whether the row is corrupt. If so, `record` is dead and has the reason as its `last_error`.
    pub is_unreadable: bool,
}

impl Row {
    pub fn read<D: Driver>(row: &D::Row) -> sqlx::Result<Self> {
        let read_int = |column| D::read_int(row, column);
        let (key, payload) = (D::read_bytes(row, 0)?.unwrap_or_default(), D::read_bytes(row, 8)?.unwrap_or_default());
        let due = read_int(1)?.unwrap_or(-1);
        let (deadline, attempts, expired_lease_count) =
            (read_int(2)?.unwrap_or(due), read_int(5)?, read_int(6)?.unwrap_or(0));
        let phase = match (read_int(3)?, read_int(4)?.map(|token| Token(token as u64))) {
            (None, _) => Some(Phase::Pending),
            (Some(RUNNING), Some(token)) => Some(Phase::Running(token)),
            (Some(REPLACED), Some(token)) => Some(Phase::Replaced(token)),
            (Some(CANCELLED), Some(token)) => Some(Phase::Cancelled(token)),
            (Some(CANCELLED), None) => return Ok(Self { key, stored_due: due, record: None, is_unreadable: false }),
            (Some(DEAD), _) => Some(Phase::Dead),
            _ => None,
        };

        let valid_times = 0..=Millis::MAX.0 as i64;
        let checks = [
            (str::from_utf8(&key).map_or(true, |key| Key::check_limits(key).is_err()), "key"),
            (phase.is_none(), "state"),
            (!valid_times.contains(&due) || !valid_times.contains(&deadline), "time"),
            (
                u32::try_from(attempts.unwrap_or(0)).is_err() || u8::try_from(expired_lease_count).is_err(),
                "attempt count",
            ),
            (payload.len() > Timer::MAX_PAYLOAD_BYTES, "payload"),
        ];
        let invalid_field = checks.into_iter().find(|(is_invalid, _)| *is_invalid).map(|(_, field)| field);
        let clamp_time = |millis: i64| Millis(millis.clamp(*valid_times.start(), *valid_times.end()) as u64);
        let mut record = Record {
            deadline: clamp_time(deadline),
            next_claim: clamp_time(due),
            payload: payload.into(),
            phase: phase.unwrap_or(Phase::Dead),
            attempts: attempts.and_then(|attempts| attempts.try_into().ok()).unwrap_or(0),
            expired_lease_count: expired_lease_count.try_into().unwrap_or(0),
            claimed: attempts.is_some(),
            last_error: D::read_bytes(row, 7)?.map(|error| String::from_utf8_lossy(&error).into_owned()),
        };
        if let Some(field) = invalid_field {
            (record.phase, record.next_claim) = (Phase::Dead, record.deadline);
            record.last_error = Some(format!("quarantined: the stored row has an invalid {field}"));
        }
        Ok(Self { key, stored_due: due, record: Some(record), is_unreadable: invalid_field.is_some() })
    }

    pub fn key(&self) -> Key {
        String::from_utf8_lossy(&self.key).as_ref().into()
    }

    /// `None` if the row holds no timer.
    pub fn to_info(&self, now: Millis) -> Option<TimerInfo> {
        self.record.as_ref()?.to_timer_info(self.key(), now)
    }
}

pub fn join_with_commas(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut text = String::new();
    for item in items {
        let _ = write!(text, "{}{item}", if text.is_empty() { "" } else { ", " });
    }
    text
}
