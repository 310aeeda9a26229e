//! Shared servers in Docker, as `docker-compose.yml` defines them.

use std::io::stderr;
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Result, ensure};

use super::Service;
use crate::shell::{self, workspace_root};

/// Whether a Docker engine with Compose responds, and `EXPIRY_NO_DOCKER` is not set.
pub fn is_available() -> bool {
    static AVAILABLE: LazyLock<bool> = LazyLock::new(|| {
        let succeeds = |args: &[&str]| Command::new("docker").args(args).output().is_ok_and(|out| out.status.success());
        std::env::var_os("EXPIRY_NO_DOCKER").is_none_or(|value| value.is_empty())
            && succeeds(&["compose", "version"])
            && succeeds(&["info"])
    });
    *AVAILABLE
}

pub fn find_url(service: Service) -> Result<Option<String>> {
    let listing = build_compose_command().args(["ps", "--quiet", "--status", "running", &service.name()]).output()?;
    ensure!(listing.status.success(), "docker compose ps failed: {}", String::from_utf8_lossy(&listing.stderr));
    Ok((!listing.stdout.trim_ascii().is_empty()).then(|| get_published_url(service).to_owned()))
}

pub fn start_service(service: Service) -> Result<String> {
    // Standard output is for the exports alone.
    shell::run(build_compose_command().args(["up", "--detach", "--wait", &service.name()]).stdout(stderr()))?;
    Ok(get_published_url(service).to_owned())
}

pub fn stop_service(service: Service) -> Result<()> {
    let name_server = (service == Service::Rocketmq).then_some("rocketmq-namesrv");
    shell::run(
        build_compose_command().args(["rm", "--stop", "--force", "--volumes", &service.name()]).args(name_server),
    )
}

fn build_compose_command() -> Command {
    let mut docker = Command::new("docker");
    docker.arg("compose").current_dir(workspace_root());
    docker
}

pub fn get_published_url(service: Service) -> &'static str {
    match service {
        Service::Postgres => "postgres://postgres:local-test@127.0.0.1:5442/postgres",
        Service::Mysql => "mysql://root@127.0.0.1:3316/expiry",
        Service::Redis => "redis://127.0.0.1:6389",
        Service::Kafka => "kafka://127.0.0.1:9192",
        Service::Rocketmq => "rocketmq://127.0.0.1:9886",
    }
}
