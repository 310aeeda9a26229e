//! A unique queue and temporary directory per test, and helpers that run the command in them.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

pub const PAST: &str = "2020-01-01T00:00:00.000Z";
pub const FUTURE: &str = "2999-01-01T00:00:00.000Z";
/// A shell script that runs until the test creates the file `go` or removes its directory.
pub const BLOCKING_SCRIPT: &str =
    "touch started; until [ -e go ] || [ ! -e started ]; do sleep 0.05; done; touch finished";

/// Generates a test from each named function for SQLite, PostgreSQL, MySQL and Redis.
macro_rules! test_on_each_backend {
    ($($test:ident),+ $(,)?) => {
        crate::fixture::test_on_each_backend!(@ sqlite, crate::fixture::Fixture::with_sqlite(), $($test)+);
        crate::fixture::test_on_each_backend!(@ postgres, crate::fixture::Fixture::from_shared_server("POSTGRES"), $($test)+);
        crate::fixture::test_on_each_backend!(@ mysql, crate::fixture::Fixture::from_shared_server("MYSQL"), $($test)+);
        crate::fixture::test_on_each_backend!(@ redis, crate::fixture::Fixture::from_shared_server("REDIS"), $($test)+);
    };
    (@ $backend:ident, $fixture:expr, $($test:ident)+) => {
        mod $backend {
            $(#[test] fn $test() { super::$test(&$fixture) })+
        }
    };
}
pub(crate) use test_on_each_backend;

pub struct Fixture {
    pub url: String,
    directory: TempDir,
}

#[derive(Debug)]
pub struct CommandOutput {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    pub fn parse_json_lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    }
}

impl Fixture {
    pub fn with_sqlite() -> Self {
        Self::from_url("sqlite://timers.db")
    }

    pub fn from_shared_server(server: &str) -> Self {
        let fixture = Self::from_url(&expiry_testkit::url(server));
        // Commands that only read create no tables, and this may be the first test on the server.
        fixture.run_successfully(&["import", "-"]);
        fixture
    }

    pub fn from_url(url: &str) -> Self {
        let separator = if url.contains('?') { '&' } else { '?' };
        Self {
            url: format!("{url}{separator}queue=cli-{:016x}", fastrand::u64(..)),
            directory: TempDir::new().unwrap(),
        }
    }

    pub fn queue(&self) -> &str {
        self.url.rsplit('=').next().unwrap()
    }

    pub fn resolve_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.resolve_path(name)).unwrap_or_default()
    }

    pub fn write_file(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.resolve_path(name), contents).unwrap();
    }

    pub fn build_command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_expiry"));
        command.args(args).current_dir(&self.directory).env("EXPIRY_URL", &self.url).env_remove("EXPIRY_LOG");
        command.stdin(Stdio::null());
        command
    }

    pub fn run_command(&self, args: &[&str]) -> CommandOutput {
        run_to_completion(&mut self.build_command(args))
    }

    /// Asserts that the command exits with 0, and returns its standard output.
    #[track_caller]
    pub fn run_successfully(&self, args: &[&str]) -> String {
        let result = self.run_command(args);
        assert_eq!(result.status, Some(0), "{args:?}: {result:?}");
        result.stdout
    }

    #[track_caller]
    pub fn run_json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.run_successfully(&[&["--json"], args].concat())).unwrap()
    }

    /// Imports `count` timers with the keys `t0`, `t1` and so on.
    pub fn import_timers(&self, count: usize, deadline: &str) {
        self.write_file("fill.jsonl", build_timer_lines(0..count, deadline));
        self.run_successfully(&["import", "fill.jsonl"]);
    }

    /// Starts the command with its output in the files `NAME.out` and `NAME.err`.
    pub fn spawn_command(&self, name: &str, args: &[&str]) -> Process {
        self.spawn_command_with(name, args, |_| {})
    }

    pub fn spawn_command_with(&self, name: &str, args: &[&str], configure: impl FnOnce(&mut Command)) -> Process {
        let file = |extension| File::create(self.resolve_path(name).with_extension(extension)).unwrap();
        let mut command = self.build_command(args);
        configure(command.stdout(file("out")).stderr(file("err")));
        Process(command.spawn().unwrap())
    }
}

pub fn run_to_completion(command: &mut Command) -> CommandOutput {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    CommandOutput { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

pub fn build_timer_lines(numbers: std::ops::Range<usize>, deadline: &str) -> String {
    numbers.map(|number| format!("{{\"key\":\"t{number}\",\"deadline\":\"{deadline}\"}}\n")).collect()
}

pub fn sort_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_mins(1);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {description}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Killed when dropped.
pub struct Process(pub Child);

impl Process {
    pub fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    #[track_caller]
    pub fn wait_for_exit(&mut self) -> Option<i32> {
        wait_until("the command exits", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }

    #[track_caller]
    pub fn terminate_and_wait(&mut self) -> Option<i32> {
        self.send_signal(Signal::TERM);
        self.wait_for_exit()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
