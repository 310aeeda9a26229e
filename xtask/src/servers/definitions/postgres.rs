use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;
use rustix::process::{Signal, geteuid};

use super::{ServerConfig, ServerDefinition, Settings};
use crate::servers::install::{Package, run_setup_command, write_file};

const PASSWORD: &str = "local-test";
const NOBODY: u32 = 65_534;

pub struct Postgres;

impl ServerDefinition for Postgres {
    fn package(&self) -> Package {
        Package::Conda { name: "postgresql", version: "18.6" }
    }

    fn settings(&self) -> Settings {
        &[
            ("listen_addresses", "127.0.0.1"),
            ("port", "{port}"),
            ("unix_socket_directories", ""),
            ("max_connections", "600"),
            ("fsync", "on"),
        ]
    }

    fn tls_settings(&self) -> Settings {
        &[("ssl", "on"), ("ssl_cert_file", "{dir}/cert.pem"), ("ssl_key_file", "{dir}/key.pem")]
    }

    fn prepare_directory(&self, config: &ServerConfig) -> Result<()> {
        write_file(&config.dir.join("password"), PASSWORD)?;
        if config.tls {
            fs::set_permissions(config.dir.join("key.pem"), Permissions::from_mode(0o600))?;
        }
        if geteuid().is_root() {
            chown(&config.dir, Some(NOBODY), Some(NOBODY))?;
            for entry in fs::read_dir(&config.dir)? {
                chown(entry?.path(), Some(NOBODY), Some(NOBODY))?;
            }
        }
        // A SCRAM login costs an unoptimized client a tenth of a second, so the server hashes the password instead.
        let login = ["--username=postgres", "--pwfile=password", "--auth=password"];
        run_setup_command(build_unprivileged_command(config, "initdb").args(login).args([
            "--encoding=UTF8",
            "--locale=C",
            "--no-sync",
            "data",
        ]))
    }

    fn build_command(&self, config: &ServerConfig) -> Command {
        let mut command = build_unprivileged_command(config, "postgres");
        command.args(["-D", "data"]).args(config.long_options());
        command
    }

    fn is_ready(&self, _: &ServerConfig, log: &str) -> bool {
        log.contains("database system is ready to accept")
    }

    /// The children of a killed server do not exit immediately.
    fn may_retry(&self, log: &str) -> bool {
        log.contains("pre-existing shared memory block")
    }

    /// Immediate shutdown, which unlike SIGKILL frees the shared memory.
    fn stop_signal(&self) -> Signal {
        Signal::QUIT
    }

    fn url(&self, config: &ServerConfig) -> String {
        format!("postgres://postgres:{PASSWORD}@{}/postgres", config.address())
    }
}

/// PostgreSQL refuses to run as root.
fn build_unprivileged_command(config: &ServerConfig, program: &str) -> Command {
    let mut command = config.build_command(program, &[]);
    if geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}
