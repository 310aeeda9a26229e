//! A PostgreSQL primary and a synchronous standby, both named in the URL.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Result, bail, ensure};

use super::{Availability, Topology, wait_until};
use crate::{Kind, Server};

const PRIMARY_KILL: &str = "promotions after a kill";
const PRIMARY_FREEZE: &str = "promotions after a freeze";
const STANDBY_KILL: &str = "standby kills";

/// After a promotion the new primary commits alone, until [`Topology::clear_faults`] makes the old one its standby.
pub struct PostgresPair {
    url: String,
    primary: Server,
    standby: Server,
    /// The standby is a former primary, whose history may have diverged.
    needs_base_backup: bool,
}

impl PostgresPair {
    /// Starts both servers, and returns when commits wait for the standby.
    pub fn start() -> Result<Self> {
        let start_server = || Server::builder(Kind::Postgres).set("wal_keep_size", "256MB").start();
        let (primary, standby) = (start_server()?, start_server()?);
        let url = primary.url().replace(&primary.address(), &format!("{},{}", primary.address(), standby.address()));
        let mut pair = Self { url, primary, standby, needs_base_backup: true };
        pair.clear_faults()?;
        Ok(pair)
    }

    fn promote_standby(&mut self) -> Result<Availability> {
        set_synchronous_standby_names(&self.standby, "")?;
        ensure!(run_sql(&self.standby, "SELECT pg_promote()")? == "t", "the standby was not promoted within a minute");
        std::mem::swap(&mut self.primary, &mut self.standby);
        self.needs_base_backup = true;
        Ok(Availability::Serving)
    }

    fn copy_primary_to_standby(&mut self) -> Result<()> {
        self.standby.kill();
        let data_directory = self.standby.directory().join("data");
        let owner = fs::metadata(self.standby.directory())?;
        // The children of a killed server can still create files briefly.
        wait_until("the old data directory is removed", || Ok(fs::remove_dir_all(&data_directory).is_ok()))?;
        let mut backup = self.standby.build_tool_command("pg_basebackup");
        backup.uid(owner.uid()).gid(owner.gid()).args(["--checkpoint=fast", "--no-sync", "--write-recovery-conf"]);
        read_output(backup.arg("--dbname").arg(self.primary.url()).arg("--pgdata").arg(data_directory)).map(drop)
    }
}

impl Topology for PostgresPair {
    fn url(&self) -> String {
        self.url.clone()
    }

    fn fault_names(&self) -> &'static [&'static str] {
        &[PRIMARY_KILL, PRIMARY_FREEZE, STANDBY_KILL]
    }

    fn inject_fault(&mut self, name: &str, _seed: u64) -> Result<Availability> {
        match name {
            PRIMARY_KILL => self.primary.kill(),
            PRIMARY_FREEZE => self.primary.pause(),
            STANDBY_KILL => {
                self.standby.kill();
                return Ok(Availability::Interrupted);
            }
            _ => bail!("unknown fault {name:?}"),
        }
        self.promote_standby()
    }

    fn clear_faults(&mut self) -> Result<()> {
        if std::mem::take(&mut self.needs_base_backup) {
            self.copy_primary_to_standby()?;
        }
        if !self.standby.is_running() {
            self.standby.restart()?;
        }
        let has_standby = |condition: &str| {
            Ok(run_sql(&self.primary, &format!("SELECT count(*) FROM pg_stat_replication WHERE {condition}"))? == "1")
        };
        wait_until("the standby streams", || has_standby("state = 'streaming'"))?;
        set_synchronous_standby_names(&self.primary, "*")?;
        wait_until("the standby is synchronous", || has_standby("sync_state = 'sync'"))?;
        // Commits from before the change did not wait, so they must reach the standby before the next fault.
        let position = run_sql(&self.primary, "SELECT pg_current_wal_flush_lsn()")?;
        wait_until("the standby has every commit", || has_standby(&format!("flush_lsn >= '{position}'")))
    }
}

fn set_synchronous_standby_names(server: &Server, names: &str) -> Result<()> {
    run_sql(server, &format!("ALTER SYSTEM SET synchronous_standby_names = '{names}'"))?;
    run_sql(server, "SELECT pg_reload_conf()").map(drop)
}

fn run_sql(server: &Server, sql: &str) -> Result<String> {
    read_output(server.build_tool_command("psql").args([
        "--no-psqlrc",
        "--tuples-only",
        "--no-align",
        "--command",
        sql,
        &server.url(),
    ]))
}

fn read_output(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    ensure!(
        output.status.success(),
        "{} failed: {}",
        command.get_program().display(),
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}
