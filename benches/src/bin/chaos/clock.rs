//! Skews the wall clock of this process, and provides the unskewed time.
//!
//! Defining `clock_gettime` in the program overrides the C library's, so every `SystemTime::now` of a backend
//! is skewed with no change to the backend. This symbol interposition works only on Linux.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};

static SKEW_SECONDS: AtomicI64 = AtomicI64::new(0);

pub const CAN_SKEW: bool = cfg!(all(target_os = "linux", target_pointer_width = "64"));

#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
#[allow(unsafe_code, reason = "a clock cannot be replaced without it")]
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> libc::c_int {
    // SAFETY: callers pass what the system call takes, and its success means that `time` is valid and filled in.
    unsafe {
        let status = libc::syscall(libc::SYS_clock_gettime, clock, time);
        if status == 0 && clock == libc::CLOCK_REALTIME {
            (*time).tv_sec += SKEW_SECONDS.load(Ordering::Relaxed);
        }
        status as libc::c_int
    }
}

/// Offsets the wall clock by `seconds`. Must be called before any other thread starts.
pub fn set_skew(seconds: i64) -> Result<()> {
    let before = SystemTime::now();
    SKEW_SECONDS.store(seconds, Ordering::Relaxed);
    let moved = SystemTime::now().duration_since(before).unwrap_or_else(|backwards| backwards.duration());
    ensure!(
        seconds == 0 || moved.as_secs() >= seconds.unsigned_abs() / 2,
        "cannot skew the clock by {seconds} s: it moved by {moved:?}"
    );
    Ok(())
}

pub fn read_unskewed_time() -> SystemTime {
    let seconds = SKEW_SECONDS.load(Ordering::Relaxed);
    let skew = Duration::from_secs(seconds.unsigned_abs());
    if seconds > 0 { SystemTime::now() - skew } else { SystemTime::now() + skew }
}
