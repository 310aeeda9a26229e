//! The wall clock, which follows tokio's paused clock in tests.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use tokio::runtime::{Handle, Id};

use crate::{Error, Result};

/// A reading of tokio's clock, and the date at that reading.
type Origin = (Instant, SystemTime);

/// The origin of each runtime that has called [`set_paused_clock`].
static RUNTIME_ORIGINS: LazyLock<Mutex<HashMap<Id, Origin>>> = LazyLock::new(Mutex::default);

/// The wall clock, or tokio's clock once a test has paused it. The in-process backends use it for deadlines.
///
/// On a paused clock, build deadlines for [`Timer::at`](crate::Timer::at) from this, not from [`SystemTime::now`].
#[inline]
pub fn now() -> SystemTime {
    read_paused_clock().map_or_else(SystemTime::now, convert_paused_instant)
}

#[cold]
fn convert_paused_instant(instant: Instant) -> SystemTime {
    static DEFAULT_ORIGIN: LazyLock<Origin> = LazyLock::new(|| (Instant::now(), SystemTime::now()));

    let runtime_origin =
        Handle::try_current().ok().and_then(|runtime| RUNTIME_ORIGINS.lock().get(&runtime.id()).copied());
    let (origin, date) = runtime_origin.unwrap_or(*DEFAULT_ORIGIN);
    let time = date + instant.saturating_duration_since(origin) - origin.saturating_duration_since(instant);
    // On a whole millisecond no deadline rounds up, so advancing by exactly a timer's delay makes it due.
    let fraction_nanos = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().subsec_nanos() % 1_000_000;
    time - Duration::from_nanos(fraction_nanos.into())
}

/// Makes [`now`] return `date` in the current runtime, from which it advances with tokio's paused clock.
///
/// # Errors
/// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless the runtime's clock is paused.
pub fn set_paused_clock(date: impl Into<SystemTime>) -> Result<()> {
    let (Some(instant), Ok(runtime)) = (read_paused_clock(), Handle::try_current()) else {
        return Err(Error::invalid_input("tokio's clock is not paused; use #[tokio::test(start_paused = true)]"));
    };
    RUNTIME_ORIGINS.lock().insert(runtime.id(), (instant, date.into()));
    Ok(())
}

/// Returns tokio's clock if it differs from the real one.
#[inline]
fn read_paused_clock() -> Option<Instant> {
    let before = Instant::now();
    let instant = tokio::time::Instant::now().into_std();
    let is_real = instant >= before && (instant - before < Duration::from_micros(1) || instant <= Instant::now());
    (!is_real).then_some(instant)
}

/// Sleeps for at most `duration`; the caller then reads the clock again.
///
/// Tokio's timer follows a paused clock but wakes up to 2 ms late, so a precise timer runs beside it. That timer also
/// ends the sleep after 250 ms of real time, so that the caller detects a step of the wall clock or a suspend.
pub async fn sleep_at_most(duration: Duration) {
    const CLOCK_CHECK_INTERVAL: Duration = Duration::from_millis(250);
    tokio::select! {
        () = futures_timer::Delay::new(duration.min(CLOCK_CHECK_INTERVAL)) => {}
        () = tokio::time::sleep(duration) => {}
    }
}

/// Waits until a deadline that was rounded up from the current time has passed.
pub(crate) async fn wait_for_next_millisecond() {
    if read_paused_clock().is_none() {
        futures_timer::Delay::new(Duration::from_millis(1)).await;
    }
}
