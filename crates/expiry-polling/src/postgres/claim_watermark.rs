//! Keeps claims fast while an old transaction blocks vacuum.
//!
//! Every claim then reads the index entries of deleted rows first. Once claims are slow, each starts at a watermark,
//! which is the due time that the previous claim reached. A scan on another connection finds rows below the watermark.

use std::time::Duration;

use expiry_core::backend::WakeupTimer;
use parking_lot::Mutex;
use sqlx::PgPool;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

/// A slower lookup of the oldest row counts as slow. On a vacuumed index it takes about 100 µs.
const SLOW_THRESHOLD_MICROS: i64 = 5000;
const MICROS_PER_ROW: i64 = 20;
/// Consecutive slow claims that enable the watermark. A busy server causes only isolated ones.
const MIN_SLOW_CLAIM_COUNT: u32 = 4;
/// Claims overlap by this many milliseconds, for rows that commit a little after they are due.
const OVERLAP_MILLIS: i64 = 250;
const MIN_SCAN_INTERVAL: Duration = Duration::from_secs(1);
const SCAN_TIMEOUT: Duration = Duration::from_mins(2);

#[derive(Default)]
pub struct ClaimWatermark {
    state: Mutex<State>,
    has_slowed: Notify,
}

#[derive(Default)]
struct State {
    /// The lowest `due` that claims read; `None` for no lower bound.
    start_time: Option<i64>,
    slow_claim_count: u32,
}

impl ClaimWatermark {
    pub fn start_time(&self) -> Option<i64> {
        self.state.lock().start_time
    }

    /// Records a claim that started at `start_time` and leased `row_count` rows, which were all those due by
    /// `claimed_until`.
    pub fn advance(&self, start_time: Option<i64>, claimed_until: i64, row_count: usize, elapsed_micros: i64) {
        let mut state = self.state.lock();
        if let Some(start_time) = start_time {
            // `scan_below` may have lowered the watermark during the claim.
            if state.start_time == Some(start_time) {
                state.start_time = Some(start_time.max(claimed_until.saturating_sub(OVERLAP_MILLIS)));
            }
            return;
        }
        let is_slow = elapsed_micros > SLOW_THRESHOLD_MICROS + MICROS_PER_ROW * row_count as i64;
        state.slow_claim_count = if is_slow { state.slow_claim_count.saturating_add(1) } else { 0 };
        if state.slow_claim_count >= MIN_SLOW_CLAIM_COUNT {
            self.has_slowed.notify_waiters();
        }
    }

    /// Scans for rows below the watermark for as long as that scan is slow. Claims use the watermark only during that
    /// time.
    pub async fn scan_below(&self, pool: &PgPool, queue: i32, wakeup_timer: &WakeupTimer) {
        loop {
            self.has_slowed.notified().await;
            // Also resets on cancellation: without the scan, claims would never find rows below the watermark.
            let _reset = std::mem::DropGuard::new((), |()| *self.state.lock() = State::default());
            let scan =
                || sqlx::query_as::<_, (i64, i64)>("SELECT * FROM expiry_oldest($1)").bind(queue).fetch_one(pool);
            while let Ok(Ok((oldest_due, elapsed_micros))) = timeout(SCAN_TIMEOUT, scan()).await
                && elapsed_micros > SLOW_THRESHOLD_MICROS
            {
                self.lower_to(oldest_due, wakeup_timer);
                sleep(MIN_SCAN_INTERVAL.max(Duration::from_micros(4 * elapsed_micros as u64))).await;
            }
        }
    }

    fn lower_to(&self, oldest_due: i64, wakeup_timer: &WakeupTimer) {
        let mut state = self.state.lock();
        if state.start_time.is_none() {
            tracing::warn!(
                "deleted rows in expiry_timers are slowing claims; look for a transaction that blocks vacuum"
            );
        }
        if state.start_time.is_none_or(|start_time| oldest_due < start_time) {
            state.start_time = Some(oldest_due);
            wakeup_timer.wake_now();
        }
    }
}
