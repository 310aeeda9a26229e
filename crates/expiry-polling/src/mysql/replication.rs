//! Whether a failover of a MySQL or MariaDB server keeps its acknowledged commits.

use std::collections::HashMap;

use expiry_core::Finding;
use sqlx::{MySql, Row};

use crate::session::Session;

const CHECK: &str = "replication";
/// After `rpl_semi_sync_source_timeout` the source commits without a replica. A day or more counts as no timeout.
const MIN_TIMEOUT_MILLIS: u64 = 86_400_000;

pub async fn check_replication(session: &mut Session<'_, MySql>) -> sqlx::Result<Finding> {
    let mut variables = HashMap::<String, String>::new();
    for row in session.read_rows("SHOW GLOBAL VARIABLES LIKE 'rpl_semi_sync_%'").await? {
        let name = row.try_get_unchecked::<String, _>(0)?;
        // MariaDB, and MySQL before 8.0.26, use `master` in these names.
        let name = name.replace("rpl_semi_sync_master_", "").replace("rpl_semi_sync_source_", "");
        variables.insert(name, row.try_get_unchecked(1)?);
    }
    // Only a user with the PROCESS privilege sees replicas.
    let count_replicas = "SELECT count(*) FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'";
    let has_replica = session.read_int(count_replicas).await?.is_some_and(|count| count > 0);
    Ok(evaluate_settings(&variables, has_replica))
}

/// `variables` are the source's semi-synchronous ones, without their common prefix.
fn evaluate_settings(variables: &HashMap<String, String>, has_replica: bool) -> Finding {
    let get_value = |name: &str| variables.get(name).map_or("", String::as_str);
    let is_enabled = get_value("enabled") == "ON";
    if !is_enabled && !has_replica {
        return Finding::ok(CHECK, "no semi-synchronous replica; a failover to any other can lose timers");
    }
    let fix = if !is_enabled {
        "set rpl_semi_sync_source_enabled to ON"
    } else if get_value("wait_point") != "AFTER_SYNC" {
        "set rpl_semi_sync_source_wait_point to AFTER_SYNC"
    } else if [get_value("wait_no_replica"), get_value("wait_no_slave")].contains(&"OFF") {
        "set rpl_semi_sync_source_wait_no_replica to ON"
    } else if get_value("timeout").parse().is_ok_and(|millis: u64| millis < MIN_TIMEOUT_MILLIS) {
        "set rpl_semi_sync_source_timeout to 4294967295"
    } else {
        return Finding::ok(CHECK, "commits wait for a semi-synchronous replica");
    };
    Finding::warning(CHECK, "commits can be visible before a replica has them, so a failover can lose timers", fix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn evaluate_settings_names_each_unsafe_value() {
        let safe_values =
            [("enabled", "ON"), ("wait_point", "AFTER_SYNC"), ("wait_no_replica", "ON"), ("timeout", "4294967295")];
        let evaluate_with = |change: Option<(&str, &str)>| {
            let variables =
                safe_values.into_iter().chain(change).map(|(name, value)| (name.to_owned(), value.to_owned()));
            evaluate_settings(&variables.collect(), true).fix
        };
        assert_eq!(evaluate_with(None), None);
        for change in
            [("enabled", "OFF"), ("wait_point", "AFTER_COMMIT"), ("wait_no_replica", "OFF"), ("timeout", "10000")]
        {
            assert!(evaluate_with(Some(change)).is_some_and(|fix| fix.contains(change.0)), "{change:?}");
        }
    }
}
