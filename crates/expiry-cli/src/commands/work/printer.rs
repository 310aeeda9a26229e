//! Finishes a timer by writing it to standard output.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use expiry::{Expired, HandlerError, HandlerResult};
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use super::{StopHandle, pipe_drain, release_timer};
use crate::escape;
use crate::time::Utc;
use crate::timer_line::Payload;

/// Linux writes up to this many bytes to a pipe atomically, so neither a shutdown nor a second worker splits a line of
/// at most this size.
const PIPE_BUF: usize = 4096;
/// How long a blocked write may delay shutdown.
const WRITE_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Serialize)]
struct ExpiredLine<'a> {
    key: &'a str,
    #[serde(flatten)]
    payload: Payload<'a>,
    deadline: Utc,
    attempt: u32,
    late_ms: u128,
}

/// Succeeds for the timers whose lines were flushed, unless a pipe's reader exits without reading them, and releases
/// the rest. It waits for that reader until the worker stops or nothing is read for `stall_timeout`.
pub async fn print_timers(
    timers: Vec<Expired>,
    stall_timeout: Duration,
    stop: StopHandle,
) -> Result<Vec<HandlerResult>, HandlerError> {
    let batch = Arc::new(Batch { timers, flushed: AtomicUsize::new(0), stop });
    let has_returned = CancellationToken::new();
    let _return_guard = has_returned.clone().drop_guard();
    let write_task = tokio::task::spawn_blocking({
        let batch = batch.clone();
        move || {
            let mut written = WrittenLines::default();
            let result = batch.write_lines(&mut written);
            match pipe_drain::wait_until_read(stall_timeout, || has_returned.is_cancelled()) {
                0 => result,
                lost_byte_count => {
                    batch.flushed.store(written.count_read_lines(lost_byte_count), Ordering::SeqCst);
                    Err(io::ErrorKind::BrokenPipe.into())
                }
            }
        }
    });
    let shutdown_timeout = async {
        batch.stop.requested.cancelled().await;
        tokio::time::sleep(WRITE_SHUTDOWN_TIMEOUT).await;
    };
    tokio::select! {
        written = write_task => match written? {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => batch.stop.requested.cancel(),
            Err(error) => batch.stop.stop_with_error(format!("cannot write the output: {error}")),
        },
        () = shutdown_timeout => {}
    }
    let (flushed, unwritten) = batch.timers.split_at(batch.flushed.load(Ordering::SeqCst));
    let mut results = vec![Ok(()); flushed.len()];
    for timer in unwritten {
        results.push(Err(release_timer(timer, &batch.stop).await));
    }
    Ok(results)
}

/// The position of each line in a batch's output.
#[derive(Default)]
struct WrittenLines {
    end_offsets: Vec<usize>,
    flushed_byte_count: usize,
}

impl WrittenLines {
    /// Bytes of a partial write or of another writer make the result too low, never too high.
    fn count_read_lines(&self, unread_byte_count: usize) -> usize {
        self.end_offsets.partition_point(|offset| offset + unread_byte_count <= self.flushed_byte_count)
    }
}

struct Batch {
    timers: Vec<Expired>,
    flushed: AtomicUsize,
    stop: StopHandle,
}

impl Batch {
    fn write_lines(&self, written: &mut WrittenLines) -> io::Result<()> {
        let mut lines = Vec::with_capacity(2 * PIPE_BUF);
        for (index, Expired { key, payload, deadline, attempt, lateness, .. }) in self.timers.iter().enumerate() {
            let (line_offset, payload) = (lines.len(), Payload::new(payload));
            let line = ExpiredLine {
                key,
                payload,
                deadline: Utc(*deadline),
                attempt: *attempt,
                late_ms: lateness.as_millis(),
            };
            escape::append_json_line(&mut lines, &line);
            written.end_offsets.push(written.end_offsets.last().unwrap_or(&0) + lines.len() - line_offset);
            if lines.len() > PIPE_BUF {
                self.flush_lines(&lines[..line_offset], index, written)?;
                lines.drain(..line_offset);
            }
        }
        self.flush_lines(&lines, self.timers.len(), written)
    }

    /// Writes `lines`, which belong to the timers before `end_index`, unless the worker is stopping.
    fn flush_lines(&self, lines: &[u8], end_index: usize, written: &mut WrittenLines) -> io::Result<()> {
        if !self.stop.requested.is_cancelled() {
            let mut stdout = io::stdout().lock();
            stdout.write_all(lines)?;
            stdout.flush()?;
            written.flushed_byte_count += lines.len();
            self.flushed.store(end_index, Ordering::SeqCst);
        }
        Ok(())
    }
}
