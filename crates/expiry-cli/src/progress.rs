//! Reports progress on standard error: a progress bar on a terminal, otherwise one line every `LOG_INTERVAL`.

use std::fmt::Display;
use std::io::{IsTerminal, stderr};
use std::time::{Duration, Instant};

use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};

use crate::output;

/// A command that finishes within this time shows no progress.
const FIRST_DRAW_DELAY: Duration = Duration::from_millis(300);
const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub struct Progress {
    bar: ProgressBar,
    shows_bar: bool,
    action: &'static str,
    unit: &'static str,
    started_at: Instant,
    logged_at: Instant,
}

impl Progress {
    /// `total_bytes` is the size of the input, if that is known.
    pub fn new(action: &'static str, unit: &'static str, total_bytes: Option<u64>) -> Self {
        let (bar, template) = match total_bytes {
            Some(bytes) => (ProgressBar::new(bytes), "{msg} {wide_bar} {percent}%, {eta} left"),
            None => (ProgressBar::no_length(), "{msg}"),
        };
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let (bar, now) = (bar.with_style(style).with_finish(ProgressFinish::AndClear), Instant::now());
        Self { bar, shows_bar: stderr().is_terminal(), action, unit, started_at: now, logged_at: now }
    }

    /// Disables the progress bar, which output from another program on the same terminal would corrupt.
    pub fn without_progress_bar(self) -> Self {
        Self { shows_bar: false, ..self }
    }

    pub fn report_count(&mut self, count: u64, bytes: u64) {
        let elapsed = self.started_at.elapsed();
        if elapsed < FIRST_DRAW_DELAY {
            return;
        }
        let rate = HumanCount((count as f64 / elapsed.as_secs_f64()) as u64);
        let message = format!("{}: {} {}, {rate} per second", self.action, HumanCount(count), self.unit);
        if self.shows_bar {
            self.bar.set_message(message);
            self.bar.set_position(bytes);
        } else if self.logged_at.elapsed() >= LOG_INTERVAL {
            self.logged_at = Instant::now();
            output::print_diagnostic(message);
        }
    }

    /// Writes a line above the progress bar.
    pub fn print_diagnostic(&self, text: impl Display) {
        match self.started_at.elapsed() < FIRST_DRAW_DELAY {
            true => output::print_diagnostic(text),
            false => self.bar.suspend(|| output::print_diagnostic(text)),
        }
    }
}
