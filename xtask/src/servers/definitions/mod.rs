//! What differs between servers. `docker-compose.yml` mirrors the versions and settings.

mod kafka;
mod mysql;
mod postgres;
mod redis;
mod rocketmq;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use rustix::process::Signal;

pub use self::rocketmq::is_rocketmq_broker_registered;
use super::install::{Installed, Package, write_file};

/// A server that can be installed and started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// PostgreSQL with `fsync` on, and a superuser who logs in by password.
    Postgres,
    /// MySQL with its default durability, and a `root` who has no password.
    MySql,
    /// Redis with an append-only file that is synced every second.
    Redis,
    /// The oldest supported Redis, 6.2, with the same settings.
    Redis6,
    /// Valkey, with the same settings.
    Valkey,
    /// A Redis Sentinel. Set `sentinel monitor` before the other `sentinel …` settings.
    RedisSentinel,
    /// One Kafka broker that is its own controller. Its listeners are `CLIENT`, `INTERNAL` and `CONTROLLER`.
    Kafka,
    /// A RocketMQ broker.
    RocketMq,
    /// A RocketMQ name server alone.
    RocketMqNameServer,
}

impl Kind {
    pub(super) fn get_definition(self) -> &'static dyn ServerDefinition {
        match self {
            Self::Postgres => &postgres::Postgres,
            Self::MySql => &mysql::MySql,
            Self::Redis => &redis::REDIS,
            Self::Redis6 => &redis::REDIS_6,
            Self::Valkey => &redis::VALKEY,
            Self::RedisSentinel => &redis::SENTINEL,
            Self::Kafka => &kafka::Kafka,
            Self::RocketMq => &rocketmq::Broker,
            Self::RocketMqNameServer => &rocketmq::NameServer,
        }
    }
}

type Settings = &'static [(&'static str, &'static str)];

pub(super) trait ServerDefinition {
    fn package(&self) -> Package;

    fn settings(&self) -> Settings;

    fn tls_settings(&self) -> Settings {
        &[]
    }

    /// Runs once, before the first start.
    fn prepare_directory(&self, config: &ServerConfig) -> Result<()>;

    fn build_command(&self, config: &ServerConfig) -> Command;

    fn build_tool_command(&self, config: &ServerConfig, program: &str) -> Command {
        config.build_command(program, &[])
    }

    fn is_ready(&self, config: &ServerConfig, log: &str) -> bool;

    /// Whether `log` shows a transient failure to start.
    fn may_retry(&self, _log: &str) -> bool {
        false
    }

    fn stop_signal(&self) -> Signal {
        Signal::KILL
    }

    fn url(&self, config: &ServerConfig) -> String;
}

/// Where and how one server is set up.
#[derive(Debug)]
pub(super) struct ServerConfig {
    installed: Installed,
    settings: Vec<(String, String)>,
    pub dir: PathBuf,
    pub port: u16,
    pub tls: bool,
    pub java_options: Vec<String>,
}

impl ServerConfig {
    pub fn new(installed: Installed, dir: &Path, port: u16) -> Self {
        Self { installed, settings: Vec::new(), dir: dir.to_owned(), port, tls: false, java_options: Vec::new() }
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.settings.retain(|(other, _)| other != name);
        self.settings.push((name.to_owned(), self.expand_placeholders(value)));
    }

    pub fn expand_placeholders(&self, template: &str) -> String {
        let text = template.replace("{dir}", &self.dir.to_string_lossy()).replace("{port}", &self.port.to_string());
        [-2, -1, 1, 2].into_iter().fold(text, |text, offset| {
            text.replace(&format!("{{port{offset:+}}}"), &(i32::from(self.port) + offset).to_string())
        })
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.settings.iter().find(|(other, _)| other == name).map(|(_, value)| &**value)
    }

    /// The settings as `--name=value`.
    fn long_options(&self) -> impl Iterator<Item = String> {
        self.settings.iter().map(|(name, value)| format!("--{name}={value}"))
    }

    fn write_settings(&self, file: &str, separator: char) -> Result<()> {
        let lines: String = self.settings.iter().map(|(name, value)| format!("{name}{separator}{value}\n")).collect();
        write_file(&self.dir.join(file), &lines)
    }

    /// Runs in the server's directory, and in English so that the log can be matched.
    fn build_command(&self, program: &str, java_options: &[&str]) -> Command {
        let options =
            java_options.iter().map(|option| self.expand_placeholders(option)).chain(self.java_options.iter().cloned());
        let mut command = self.installed.build_command(program, &options.collect::<Vec<_>>());
        command.current_dir(&self.dir).env("LC_MESSAGES", "C").env_remove("LC_ALL");
        command
    }
}
