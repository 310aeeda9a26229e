use std::process::Command;

use anyhow::Result;
use rustix::process::geteuid;

use super::{ServerConfig, ServerDefinition, Settings};
use crate::servers::install::{Package, run_setup_command, write_file};

pub struct MySql;

impl ServerDefinition for MySql {
    fn package(&self) -> Package {
        Package::Conda { name: "mysql-server", version: "9.6.0" }
    }

    fn settings(&self) -> Settings {
        &[
            ("bind_address", "127.0.0.1"),
            ("port", "{port}"),
            ("socket", "mysql.sock"),
            // The X protocol would open a second port on every interface.
            ("mysqlx", "OFF"),
            ("max_connections", "600"),
            ("init_file", "{dir}/init.sql"),
            // The binary log stays on, as it is by default, but must not fill the disk under load.
            ("max_binlog_size", "128M"),
            ("binlog_expire_logs_seconds", "600"),
        ]
    }

    fn tls_settings(&self) -> Settings {
        &[("ssl_ca", "{dir}/ca.pem"), ("ssl_cert", "{dir}/cert.pem"), ("ssl_key", "{dir}/key.pem")]
    }

    fn prepare_directory(&self, config: &ServerConfig) -> Result<()> {
        write_file(&config.dir.join("init.sql"), "CREATE DATABASE IF NOT EXISTS expiry;\n")?;
        run_setup_command(build_mysqld_command(config).arg("--initialize-insecure"))
    }

    fn build_command(&self, config: &ServerConfig) -> Command {
        let mut command = build_mysqld_command(config);
        command.args(config.long_options());
        command
    }

    fn is_ready(&self, _: &ServerConfig, log: &str) -> bool {
        log.contains("ready for connections")
    }

    fn url(&self, config: &ServerConfig) -> String {
        format!("mysql://root@{}/expiry", config.address())
    }
}

fn build_mysqld_command(config: &ServerConfig) -> Command {
    let mut command = config.build_command("mysqld", &[]);
    command.arg("--no-defaults").arg(config.expand_placeholders("--datadir={dir}/data"));
    if geteuid().is_root() {
        command.arg("--user=root");
    }
    command
}
