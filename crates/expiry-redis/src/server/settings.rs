//! Checks how a server's settings affect timers. The settings are never changed.

use std::collections::HashMap;

use expiry_core::{Error, Finding, Result, Severity};
use redis::InfoDict;

use super::failure::RetryAction;
use super::{ConnectionRole, Node, Router};
use crate::options::{Options, Wake};
use crate::scripts::create_command;

const EVENTS_SETTING: &str = "notify-keyspace-events";

/// The settings of one master. Those from `CONFIG` are unknown where it is blocked, as on most managed services.
pub struct Settings {
    pub address: String,
    info: InfoDict,
    appendfsync: Option<String>,
    events: Option<String>,
}

impl Settings {
    pub async fn read(node: &Node) -> Result<Self> {
        let info: String = node.send_request(ConnectionRole::Read, &create_command("INFO")).await?;
        let connection = node.get_connection(ConnectionRole::Read).await?;
        let fetch_setting = async |name| match connection
            .send_request::<HashMap<String, String>>(&create_command("CONFIG").arg("GET").arg(name))
            .await
        {
            Ok(mut values) => Ok(values.remove(name)),
            Err(failure) if failure.retry_action == RetryAction::None => Ok(None),
            Err(failure) => Err(failure.error),
        };
        let (appendfsync, events) = (fetch_setting("appendfsync").await?, fetch_setting(EVENTS_SETTING).await?);
        Ok(Self { address: node.info().addr().to_string(), info: InfoDict::new(&info), appendfsync, events })
    }

    /// Fails if the server cannot meet the contract, or lacks a feature that `options` require.
    pub fn check_compatibility(&self, options: &Options, is_cluster: bool) -> Result<()> {
        let reject_server =
            |problem: &str| Err(Error::unsupported(format_args!("Redis at {} {problem}", self.address)));
        if self.has_info_value("redis_mode", "sentinel") || self.has_info_value("server_mode", "sentinel") {
            return reject_server("is a sentinel; use redis+sentinel://host:port/master-name");
        } else if self.has_info_value("cluster_enabled", "1") && !is_cluster {
            return reject_server("is a node of a cluster; use redis+cluster://");
        } else if self.is_older_than(6, 2) {
            return reject_server("is too old; expiry needs 6.2 or later");
        } else if options.wait_for_aof && self.is_older_than(7, 2) {
            return reject_server("is too old for `wait_aof`, which needs 7.2 or later");
        } else if options.wait_for_aof && self.has_info_value("aof_enabled", "0") {
            return reject_server("has no append-only file for `wait_aof` to wait for; set `appendonly yes`");
        } else if self.has_info_value("role", "slave") {
            return Err(Error::unavailable(format_args!("Redis at {} is a replica; use its master", self.address)));
        }
        let mut findings = [self.check_eviction(), self.check_keyspace_events(options.wake)].into_iter();
        match findings.find(|finding| finding.severity == Severity::Problem) {
            Some(Finding { message, fix, .. }) => {
                reject_server(&format!("is refused: {message}; {}", fix.unwrap_or_default()))
            }
            None => Ok(()),
        }
    }

    /// With `everysec`, Redis holds writes in memory for up to two seconds while a slow sync is in progress.
    pub fn is_durable(&self, options: &Options) -> bool {
        self.has_info_value("aof_enabled", "1")
            && (options.wait_for_aof || self.appendfsync.as_deref() == Some("always"))
    }

    /// Whether a failover keeps acknowledged writes; `None` if this master cannot fail over.
    pub fn check_failover(&self, options: &Options, router: &Router) -> Option<Finding> {
        const CHECK: &str = "failover";
        let requires_replica = self.info.contains_key(&"min_slaves_good_slaves");
        let has_replica = requires_replica || !self.has_info_value("connected_slaves", "0");
        if !(router.is_sentinel() || router.is_cluster() && has_replica) {
            return None;
        }
        Some(match options.wait_for_replicas {
            Some(0) => Finding::warning(
                CHECK,
                "wait_replicas=0, so a failover can lose acknowledged writes",
                "remove wait_replicas=0 from the URL",
            ),
            _ if requires_replica => Finding::ok(
                CHECK,
                "`min-replicas-to-write` is set, so every write, claim and settlement reaches a replica",
            ),
            Some(count) => Finding::ok(
                CHECK,
                format!("wait_replicas={count} protects the application's writes, but not claims and settlements"),
            ),
            None => Finding::warning(
                CHECK,
                "`min-replicas-to-write` is off, so a failover loses the writes that a master took without its replicas",
                "run two replicas, and set `min-replicas-to-write 1` on every server",
            ),
        })
    }

    /// Whether the server is known to have neither an append-only file nor a replica.
    pub fn is_volatile(&self) -> bool {
        self.has_info_value("aof_enabled", "0") && self.has_info_value("connected_slaves", "0")
    }

    /// Whether keyspace events of `class` are enabled; `None` if `CONFIG` is blocked.
    pub fn has_events_enabled(&self, class: char) -> Option<bool> {
        self.events.as_ref().map(|classes| classes.contains(class))
    }

    pub fn collect_findings(&self, options: &Options) -> [Finding; 3] {
        [self.check_eviction(), self.check_persistence(options), self.check_keyspace_events(options.wake)]
    }

    /// Timers have no time to live, so the `volatile` policies never evict them.
    fn check_eviction(&self) -> Finding {
        const FIX: &str = "set `maxmemory-policy` to noeviction";
        match self.info.get::<String>("maxmemory_policy") {
            Some(policy) if policy == "noeviction" || policy.starts_with("volatile-") => {
                Finding::ok("eviction", format!("`maxmemory-policy` is {policy}, which never deletes a timer"))
            }
            Some(policy) if self.has_info_value("maxmemory", "0") => {
                let message =
                    format!("`maxmemory-policy` is {policy}, which can delete timers once `maxmemory` is set");
                Finding::warning("eviction", message, FIX)
            }
            Some(policy) => {
                Finding::problem("eviction", format!("`maxmemory-policy` is {policy}, which can delete timers"), FIX)
            }
            None => Finding::warning("eviction", "the server does not show its eviction policy", FIX),
        }
    }

    fn check_persistence(&self, options: &Options) -> Finding {
        const CHECK: &str = "persistence";
        const FIX: &str = "set `appendfsync always`, or add wait_aof=true to the URL";
        if !self.has_info_value("aof_enabled", "1") {
            let message = "the append-only file is off, so a crash loses every change since the last snapshot";
            Finding::problem(CHECK, message, "set `appendonly yes`")
        } else if self.has_info_value("aof_last_write_status", "err") {
            Finding::problem(CHECK, "the append-only file cannot be written", "check the server's disk")
        } else if self.is_durable(options) {
            Finding::ok(CHECK, "writes are synced to the append-only file before they are acknowledged")
        } else {
            let policy = self.appendfsync.as_deref().unwrap_or("hidden");
            Finding::warning(CHECK, format!("`appendfsync` is {policy}, so a crash can lose the latest writes"), FIX)
        }
    }

    fn check_keyspace_events(&self, wake: Wake) -> Finding {
        const CHECK: &str = "keyspace events";
        let fix = format!("add Kx to `{EVENTS_SETTING}`, or use wake=sorted-set");
        match &self.events {
            _ if wake != Wake::Keyspace => Finding::ok(CHECK, format!("not needed with wake={}", wake.as_str())),
            None => Finding::warning(CHECK, format!("the server does not show `{EVENTS_SETTING}`"), fix),
            Some(classes) if classes.contains(['K', 'E']) && classes.contains(['x', 'A']) => {
                Finding::ok(CHECK, format!("`{EVENTS_SETTING}` is {classes}"))
            }
            Some(classes) => Finding::problem(
                CHECK,
                format!("`{EVENTS_SETTING}` is {classes:?}, so no expired events are sent"),
                fix,
            ),
        }
    }

    fn has_info_value(&self, field: &str, value: &str) -> bool {
        self.info.get::<String>(field).is_some_and(|actual| actual == value)
    }

    fn is_older_than(&self, major: u32, minor: u32) -> bool {
        let version = self.info.get::<String>("redis_version").unwrap_or_default();
        let mut numbers = version.split('.').map_while(|number| number.parse::<u32>().ok());
        numbers.next().zip(numbers.next()).is_some_and(|actual| actual < (major, minor))
    }
}
