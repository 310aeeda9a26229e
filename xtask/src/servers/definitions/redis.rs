use std::process::Command;

use anyhow::Result;

use super::{ServerConfig, ServerDefinition, Settings};
use crate::servers::install::Package;

pub const REDIS: Redis = Redis { program: "redis-server", version: "8.8.0", sentinel: false };
pub const REDIS_6: Redis = Redis { version: "6.2.6", ..REDIS };
pub const VALKEY: Redis = Redis { program: "valkey-server", version: "9.1.0", ..REDIS };
pub const SENTINEL: Redis = Redis { sentinel: true, ..REDIS };

pub struct Redis {
    program: &'static str,
    version: &'static str,
    sentinel: bool,
}

impl ServerDefinition for Redis {
    fn package(&self) -> Package {
        Package::Conda { name: self.program, version: self.version }
    }

    fn settings(&self) -> Settings {
        if self.sentinel {
            return &[("bind", "127.0.0.1"), ("port", "{port}")];
        }
        &[
            ("bind", "127.0.0.1"),
            ("port", "{port}"),
            ("appendonly", "yes"),
            ("appendfsync", "everysec"),
            ("save", "\"\""),
            ("notify-keyspace-events", "Ex"),
        ]
    }

    fn tls_settings(&self) -> Settings {
        &[
            ("port", "0"),
            ("tls-port", "{port}"),
            ("tls-ca-cert-file", "ca.pem"),
            ("tls-cert-file", "cert.pem"),
            ("tls-key-file", "key.pem"),
            ("tls-auth-clients", "no"),
        ]
    }

    /// Written once, because Sentinel keeps its state in this file.
    fn prepare_directory(&self, config: &ServerConfig) -> Result<()> {
        config.write_settings("redis.conf", ' ')
    }

    fn build_command(&self, config: &ServerConfig) -> Command {
        let mut command = config.build_command(self.program, &[]);
        command.arg("redis.conf").args(self.sentinel.then_some("--sentinel"));
        command
    }

    fn is_ready(&self, _: &ServerConfig, log: &str) -> bool {
        log.contains(if self.sentinel { "Sentinel ID is" } else { "Ready to accept connections" })
    }

    fn url(&self, config: &ServerConfig) -> String {
        format!("{}://{}", if config.tls { "rediss" } else { "redis" }, config.address())
    }
}
