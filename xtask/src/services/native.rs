//! Shared servers without Docker.
//!
//! Each belongs to a background `services serve` process, which holds a lock while it lives and stops when its URL
//! file is removed. No process id is stored, so a stale one can never be signalled.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use xtask::{Server, cache_dir};

use super::Service;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

fn get_state_path(service: Service, extension: &str) -> PathBuf {
    cache_dir().join(service.name()).with_extension(extension)
}

pub fn find_url(service: Service) -> Option<String> {
    let is_served = File::open(get_state_path(service, "lock")).ok()?.try_lock_shared().is_err();
    fs::read_to_string(get_state_path(service, "url")).ok().filter(|url| is_served && !url.is_empty())
}

pub fn was_last_url(service: Service, url: &str) -> bool {
    fs::read_to_string(get_state_path(service, "last-url")).is_ok_and(|last| last == url)
}

pub fn start_service(service: Service) -> Result<String> {
    fs::create_dir_all(cache_dir())?;
    // One `up` at a time, so that the second finds the first one's server.
    let starting = File::create(get_state_path(service, "starting"))?;
    starting.lock()?;
    if let Some(url) = find_url(service) {
        return Ok(url);
    }
    stop_service(service)?;
    let log = get_state_path(service, "log");
    let mut owner = Command::new(std::env::current_exe()?)
        .args(["services", "serve", &service.name()])
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(File::create(&log)?)
        .process_group(0)
        .spawn()?;
    loop {
        if let Some(url) = find_url(service) {
            return Ok(url);
        }
        if owner.try_wait()?.is_some() {
            let log = fs::read_to_string(log)?;
            bail!("{}", log.split_once("error: ").map_or(&*log, |(_, error)| error).trim_end());
        }
        sleep(POLL_INTERVAL);
    }
}

pub fn run_service(service: Service) -> Result<()> {
    let lock = File::create(get_state_path(service, "lock"))?;
    lock.lock()?;
    let mut server = Server::start(service.kind())?;
    let url_file = get_state_path(service, "url");
    fs::write(get_state_path(service, "last-url"), server.url())?;
    fs::write(&url_file, server.url())?;
    while url_file.exists() {
        ensure!(server.is_running(), "{} exited unexpectedly; its log:\n{}", service.name(), server.read_log());
        sleep(POLL_INTERVAL);
    }
    Ok(())
}

pub fn stop_service(service: Service) -> Result<()> {
    match fs::remove_file(get_state_path(service, "url")) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed
            .and_then(|()| File::create(get_state_path(service, "lock"))?.lock())
            .with_context(|| format!("cannot stop {}", service.name())),
    }
}
