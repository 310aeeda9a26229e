use std::io::{Read, Seek};

use tempfile::NamedTempFile;
use tracing::Dispatch;
use tracing::subscriber::{DefaultGuard, NoSubscriber};

/// Records the current thread's log.
pub struct LogCapture {
    file: NamedTempFile,
    _guard: DefaultGuard,
    /// With only one dispatcher, `tracing` lets another test's thread cache a callsite as disabled.
    _second_dispatcher: Dispatch,
}

impl LogCapture {
    pub fn new() -> Self {
        let (file, _second_dispatcher) = (NamedTempFile::new().unwrap(), Dispatch::new(NoSubscriber::new()));
        let subscriber = tracing_subscriber::fmt().with_ansi(false).with_writer(file.reopen().unwrap()).finish();
        Self { file, _guard: tracing::subscriber::set_default(subscriber), _second_dispatcher }
    }

    /// Asserts that a line contains both `level` and `message`, and returns the first.
    #[track_caller]
    pub fn assert_logged(&mut self, level: &str, message: &str) -> String {
        let mut log = String::new();
        self.file.rewind().and_then(|()| self.file.read_to_string(&mut log)).unwrap();
        let line = log.lines().find(|line| line.contains(level) && line.contains(message));
        line.unwrap_or_else(|| panic!("no {level} line contains {message:?}:\n{log}")).to_owned()
    }
}
