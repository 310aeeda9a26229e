//! The command line. Its doc comments are the text of `--help`.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueHint};
use expiry::{Deadline, Key, State};
use expiry_core::backend::parse_duration;

use crate::time;

/// Schedules, inspects, repairs, moves and runs deadline timers.
#[derive(Parser)]
#[command(
    name = "expiry",
    version,
    after_help = "\
Examples:
  expiry schedule order:42 --in 30m --payload eu-store
  expiry cancel order:42
  expiry work -- ./close-order
  expiry --url postgres://app@db/shop --queue unpaid-orders list --state dead

Exit status: 0 done, 1 failed, 2 invalid usage. EXPIRY_LOG=debug logs more."
)]
pub struct Cli {
    #[command(flatten, next_help_heading = "Global options")]
    pub global: GlobalOptions,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args)]
pub struct GlobalOptions {
    /// The store, such as postgres://user@host/db or redis://host
    #[arg(long, global = true, env = "EXPIRY_URL", hide_env_values = true, default_value = "sqlite://expiry.db")]
    pub url: String,
    /// The queue name; overrides the URL's ?queue=
    #[arg(long, global = true, value_name = "NAME")]
    pub queue: Option<String>,
    /// Print one JSON object per line
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Schedule a timer, replacing any other with the same key
    #[command(after_help = "\
Prints created, replaced, kept or recorded.

Examples:
  expiry schedule order:42 --in 30m --payload eu-store
  expiry schedule coupon:spring --at 2030-06-01T00:00:00+02:00 --keep-existing")]
    Schedule(ScheduleArgs),

    /// Remove timers
    #[command(after_help = "\
Prints prevented (it never ran), too-late (a worker had claimed it), not-found or recorded for each.

Example:
  expiry cancel order:42 order:43")]
    Cancel {
        /// The timers' keys
        #[arg(required = true, value_name = "KEY", value_parser = parse_key)]
        keys: Vec<Key>,
    },

    /// Move a timer that no worker has claimed
    #[command(after_help = "\
Prints moved, too-late, not-found or recorded.

Example:
  expiry reschedule order:42 --in 1h")]
    Reschedule {
        /// The timer's key
        #[arg(value_parser = parse_key)]
        key: Key,
        #[command(flatten)]
        deadline_args: DeadlineArgs,
    },

    /// Show a timer, with its attempts and last error
    #[command(after_help = "\
Fails if there is no such timer.

Example:
  expiry get order:42")]
    Get {
        /// The timer's key
        #[arg(value_parser = parse_key)]
        key: Key,
    },

    /// List timers, in the store's own order
    #[command(after_help = "\
Examples:
  expiry list --state dead
  expiry --json list --prefix order: | jq -r .key")]
    List {
        #[command(flatten)]
        filter: TimerFilter,
        /// List at most this many timers
        #[arg(long, value_name = "N")]
        limit: Option<usize>,
    },

    /// Count pending, due, running and dead timers
    #[command(after_help = "\
Example:
  expiry --json stats | jq .oldest_due_ms")]
    Stats,

    /// Make dead timers due now and reset their attempts
    #[command(after_help = "\
Prints revived, not-dead, not-found or recorded for each.

Examples:
  expiry retry order:42
  expiry retry --all --prefix order:")]
    Retry(RetryArgs),

    /// Run a worker that prints each due timer, or runs a program for it
    #[command(after_help = "\
A timer is finished once its line is delivered or its program has exited with 0; otherwise it runs again.
The program gets the payload on standard input, and EXPIRY_KEY, EXPIRY_QUEUE, EXPIRY_DEADLINE and EXPIRY_ATTEMPT.
SIGINT, SIGTERM, SIGQUIT or SIGHUP lets running programs finish; another, over a second later, stops at once.

Examples:
  expiry work
  expiry work --concurrency 8 --metrics 127.0.0.1:9464 -- ./close-order --notify
  expiry work --until-idle -- sh -c 'echo \"closing $EXPIRY_KEY\"'")]
    Work(WorkArgs),

    /// Schedule the timers of a JSON Lines file, keeping those that exist
    #[command(after_help = "\
Each line has a key and a deadline, and may have a payload and the other fields that export writes:
  {\"key\": \"order:42\", \"deadline\": \"2030-06-01T12:00:00Z\", \"payload\": \"eu-store\"}
An invalid line is reported and skipped, and the command then fails.

Examples:
  expiry import timers.jsonl
  expiry --url sqlite://old.db export | expiry --url redis://cache import -")]
    Import(ImportArgs),

    /// Print timers as JSON Lines, for import
    #[command(after_help = "\
Examples:
  expiry export > timers.jsonl
  expiry export --state dead | gzip > dead.jsonl.gz")]
    Export(TimerFilter),

    /// Check for problems that lose or delay timers, and print how to fix them
    #[command(after_help = "\
Fails if it finds a problem; a warning alone does not fail it.

Example:
  expiry --url redis://cache --queue unpaid-orders doctor")]
    Doctor,

    /// Create missing SQL tables and apply missing migrations
    #[command(after_help = "\
It creates no queue, and is safe to repeat and to run while workers and producers are connected.

Example:
  expiry --url postgres://admin@db/shop migrate")]
    Migrate,

    /// Print the SQL schema for the URL's database, without connecting
    #[command(after_help = "\
Example:
  expiry --url postgres:// schema | psql shop")]
    Schema,

    /// Print a shell's completion script
    #[command(after_help = "\
Examples:
  source <(expiry completions bash)
  expiry completions fish > ~/.config/fish/completions/expiry.fish")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub struct ScheduleArgs {
    /// The timer's name within its queue, up to 512 bytes
    #[arg(value_parser = parse_key)]
    pub key: Key,
    #[command(flatten)]
    pub deadline_args: DeadlineArgs,
    /// Passed to the worker unchanged
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub payload: Option<OsString>,
    /// Keep an existing timer with this key unchanged
    #[arg(long)]
    pub keep_existing: bool,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct DeadlineArgs {
    /// Due after a delay, such as 250ms, 30m, "1h 30m" or 7d
    #[arg(long = "in", value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    delay: Option<Duration>,
    /// Due at an RFC 3339 time with an offset, such as 2030-06-01T12:00:00Z
    #[arg(long, value_name = "TIME", value_parser = time::parse_time)]
    at: Option<SystemTime>,
}

impl DeadlineArgs {
    pub fn deadline(&self) -> Deadline {
        self.at.map_or(Deadline::after(self.delay.unwrap_or_default()), Deadline::at)
    }
}

#[derive(Args)]
pub struct TimerFilter {
    /// Only timers in this state
    #[arg(long, value_parser = PossibleValuesParser::new(["pending", "running", "dead"]).try_map(|s| s.parse::<State>()))]
    pub state: Option<State>,
    /// Only keys that begin with this text
    #[arg(long)]
    pub prefix: Option<String>,
}

#[derive(Args)]
pub struct RetryArgs {
    /// The timers' keys
    #[arg(value_name = "KEY", value_parser = parse_key, required_unless_present = "all", conflicts_with_all = ["all", "prefix"])]
    pub keys: Vec<Key>,
    /// Every dead timer of the queue
    #[arg(long)]
    pub all: bool,
    /// With --all, only keys that begin with this text
    #[arg(long)]
    pub prefix: Option<String>,
}

#[derive(Args)]
pub struct ImportArgs {
    /// The file, or - for standard input
    pub file: PathBuf,
    /// Replace timers that exist
    #[arg(long)]
    pub replace: bool,
}

#[derive(Args)]
pub struct WorkArgs {
    /// Maximum number of running programs [default: 64], or of lines being written [default: 1000]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=10_000))]
    pub concurrency: Option<u16>,
    /// How long this worker's timers stay blocked if it crashes [default: 15s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub lease: Option<Duration>,
    /// How long a program may run before it is killed and counts as failed [default: 5m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, requires = "program")]
    pub timeout: Option<Duration>,
    /// Maximum number of attempts before a timer is dead [default: 25]
    #[arg(long, value_name = "N")]
    pub max_attempts: Option<u32>,
    /// How long running programs get to finish after a signal [default: 20s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub grace: Option<Duration>,
    /// Start at most this many timers per second
    #[arg(long, value_name = "N")]
    pub rate_limit: Option<u32>,
    /// Finish a timer without running it if it is later than this
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub discard_if_later_than: Option<Duration>,
    /// Exit once nothing is due or running
    #[arg(long)]
    pub until_idle: bool,
    /// With no program, do not ask for confirmation at a terminal
    #[arg(long, short)]
    pub yes: bool,
    /// Serve Prometheus metrics at this address, such as 127.0.0.1:9464
    #[arg(long, value_name = "IP:PORT")]
    pub metrics: Option<SocketAddr>,
    /// The program and its arguments, run with no shell
    #[arg(last = true, value_hint = ValueHint::Other)]
    pub program: Vec<OsString>,
}

fn parse_key(text: &str) -> expiry::Result<Key> {
    Key::check_limits(text).map(|()| text.into())
}
