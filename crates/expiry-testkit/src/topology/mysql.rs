//! A MySQL source and a semi-synchronous replica, behind a proxy that follows the source.

use anyhow::{Result, bail, ensure};
use sqlx::{AssertSqlSafe, Connection, MySqlConnection, Row};

use super::{Availability, Topology, wait_until};
use crate::{Kind, Proxy, Server};

const SOURCE_KILL: &str = "promotions after a kill";
const SWITCHOVER: &str = "promotions with the old source read-only";
const REPLICA_KILL: &str = "replica kills";

/// A server takes no writes until it is promoted. The database is not logged, since both servers create it.
const STARTUP_SQL: &str =
    "SET sql_log_bin = 0;\nCREATE DATABASE IF NOT EXISTS expiry;\nSET GLOBAL super_read_only = ON;\n";

/// After a promotion the new source commits alone, until [`Topology::clear_faults`] makes the old one its replica.
pub struct MySqlPair {
    proxy: Proxy,
    source: Server,
    replica: Server,
    /// The replica is a source that crashed, so it may have commits that were never acknowledged or replicated.
    needs_clone: bool,
}

impl MySqlPair {
    /// Starts both servers, and returns when commits wait for the replica.
    pub fn start() -> Result<Self> {
        let (source, replica) = (start_server(1)?, start_server(2)?);
        run_sql(&source, "SET GLOBAL read_only = OFF")?;
        let mut pair = Self { proxy: Proxy::start(&source.url())?, source, replica, needs_clone: false };
        pair.clear_faults()?;
        Ok(pair)
    }

    /// Open connections stay on the old source, as they do when only a DNS name or a virtual address moves.
    fn promote_replica(&mut self) -> Result<Availability> {
        run_sql(&self.replica, "STOP REPLICA IO_THREAD")?;
        let select_received = "SELECT received_transaction_set FROM performance_schema.replication_connection_status";
        self.wait_for_transactions(&run_sql(&self.replica, select_received)?)?;
        run_sql(&self.replica, "STOP REPLICA; RESET REPLICA ALL; SET GLOBAL read_only = OFF")?;
        self.proxy.redirect(&self.replica.address());
        std::mem::swap(&mut self.source, &mut self.replica);
        Ok(Availability::Serving)
    }

    fn wait_for_transactions(&self, gtid_set: &str) -> Result<()> {
        let result = run_sql(&self.replica, &format!("SELECT wait_for_executed_gtid_set('{gtid_set}', 120)"))?;
        ensure!(result == "0", "the replica did not apply {gtid_set} within 120 s");
        Ok(())
    }

    fn wait_for_replica(&self) -> Result<()> {
        self.wait_for_transactions(&run_sql(&self.source, "SELECT @@gtid_executed")?)
    }

    fn clone_source_to_replica(&mut self) -> Result<()> {
        let (address, port) = (self.source.address(), self.source.port());
        let sql = format!(
            "SET GLOBAL super_read_only = OFF, GLOBAL clone_valid_donor_list = '{address}'; \
             CLONE INSTANCE FROM 'root'@'127.0.0.1':{port} IDENTIFIED BY ''"
        );
        // A finished clone reports that no supervisor restarts the server, and then shuts it down.
        match run_sql(&self.replica, &sql) {
            Err(error) if !error.to_string().contains("Restart server failed") => return Err(error),
            _ => {}
        }
        wait_until("the cloned server exits", || Ok(!self.replica.is_running()))?;
        self.replica.restart()
    }
}

impl Topology for MySqlPair {
    fn url(&self) -> String {
        self.proxy.url()
    }

    fn fault_names(&self) -> &'static [&'static str] {
        &[SOURCE_KILL, SWITCHOVER, REPLICA_KILL]
    }

    fn inject_fault(&mut self, name: &str, _seed: u64) -> Result<Availability> {
        match name {
            SOURCE_KILL => {
                self.source.kill();
                self.needs_clone = true;
            }
            SWITCHOVER => {
                run_sql(
                    &self.source,
                    "SET GLOBAL super_read_only = ON; SET GLOBAL rpl_semi_sync_source_enabled = OFF",
                )?;
                self.wait_for_replica()?;
            }
            REPLICA_KILL => {
                self.replica.kill();
                return Ok(Availability::Interrupted);
            }
            _ => bail!("unknown fault {name:?}"),
        }
        self.promote_replica()
    }

    fn clear_faults(&mut self) -> Result<()> {
        if !self.replica.is_running() {
            self.replica.restart()?;
        }
        if std::mem::take(&mut self.needs_clone) {
            self.clone_source_to_replica()?;
        }
        let follow_source = format!(
            "STOP REPLICA; RESET REPLICA; CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {}, \
             SOURCE_USER = 'root', SOURCE_AUTO_POSITION = 1, GET_SOURCE_PUBLIC_KEY = 1; START REPLICA",
            self.source.port()
        );
        run_sql(&self.replica, &follow_source)?;
        self.wait_for_replica()?;
        run_sql(&self.source, "SET GLOBAL rpl_semi_sync_source_enabled = ON")?;
        // Commits from before the change did not wait, so they must reach the replica before the next fault.
        self.wait_for_replica()
    }
}

fn start_server(server_id: u32) -> Result<Server> {
    let settings = [
        ("init_file", "{dir}/startup.sql"),
        ("gtid_mode", "ON"),
        ("enforce_gtid_consistency", "ON"),
        ("skip_replica_start", "ON"),
        ("plugin_load_add", "semisync_source.so;semisync_replica.so;mysql_clone.so"),
        ("rpl_semi_sync_replica_enabled", "ON"),
        // The largest value. After the default of 10 s the source would commit without the replica.
        ("rpl_semi_sync_source_timeout", "4294967295"),
    ];
    let builder = Server::builder(Kind::MySql).set("server_id", server_id).file("startup.sql", STARTUP_SQL);
    settings.into_iter().fold(builder, |builder, (name, value)| builder.set(name, value)).start()
}

/// Returns the first column of the first row, or an empty string.
fn run_sql(server: &Server, sql: &str) -> Result<String> {
    let fetch_value = async {
        let mut connection = MySqlConnection::connect(&server.url()).await?;
        let rows = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(&mut connection).await?;
        Ok(rows.first().map(|row| row.try_get_unchecked(0)).transpose()?.unwrap_or_default())
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(fetch_value)
}
