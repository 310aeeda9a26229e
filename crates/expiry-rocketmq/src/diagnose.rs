//! Broker settings that lose or delay timers.

use std::time::Duration;

use expiry_core::backend::CallDeadline;
use expiry_core::{Finding, Timer};
use futures_util::future::join_all;

use crate::delay_policy::{DelayMode, DelayPolicy};
use crate::probes::run_probes;
use crate::queue::Queue;
use crate::remoting::Settings;

/// A shorter retention loses timers in an outage that lasts a weekend.
const SAFE_RETENTION: Duration = Duration::from_hours(48);

/// The largest payload, and 32 KiB for the key, the last error and the other fields.
const MAX_MESSAGE_BYTES: usize = Timer::MAX_PAYLOAD_BYTES + (32 << 10);

pub async fn diagnose_queue(queue: &Queue, deadline: CallDeadline) -> Vec<Finding> {
    queue.topic.refresh_route(deadline.shorten_for_step()).await;
    let brokers = queue.topic.get_readable_brokers();
    let refreshes: Vec<_> = brokers.iter().map(|broker| broker.refresh_settings(deadline)).collect();
    let (refreshes, probe_findings) = tokio::join!(join_all(refreshes), run_probes(queue, deadline));
    let mut findings = Vec::new();
    for (broker, result) in brokers.iter().zip(refreshes) {
        let name = broker.name.escape_debug().to_string();
        match result {
            Ok(settings) => findings.extend(check_settings(&name, &settings, &queue.context.delay_policy)),
            Err(error) => {
                findings.push(Finding::problem("broker", error.to_string(), "its timers wait until it serves"))
            }
        }
    }
    findings.extend(probe_findings);
    findings
}

fn check_settings(name: &str, broker: &Settings, delay_policy: &DelayPolicy) -> Vec<Finding> {
    if !broker.is_known {
        let message = format!("{name} hides its settings from this login, so RocketMQ's defaults are assumed");
        return vec![Finding::warning("settings", message, "allow this login the Get action on the cluster")];
    }
    let persistence = if broker.sync_flush {
        Finding::ok("persistence", format!("{name} flushes a timer to disk before it acknowledges it"))
    } else if broker.buffers_in_process {
        let message = format!("{name} buffers writes in its own memory, so its crash loses timers");
        Finding::problem("persistence", message, "set transientStorePoolEnable=false and flushDiskType=SYNC_FLUSH")
    } else {
        let message = format!("{name} flushes in the background, so a power failure loses the latest timers");
        Finding::warning("persistence", message, "set flushDiskType=SYNC_FLUSH")
    };
    let retries = if broker.retries_due_timers {
        Finding::ok("due timers", format!("{name} keeps trying to deliver a due timer"))
    } else {
        let message = format!("{name} drops a due timer after three failed writes");
        Finding::problem("due timers", message, "set timerEnableRetryUntilSuccess=true")
    };
    let message = format!("{name} deletes what no worker takes within {} h", broker.retention.as_secs() / 3600);
    let retention = match broker.retention >= SAFE_RETENTION {
        true => Finding::ok("retention", message),
        false => Finding::warning("retention", message, "raise fileReservedTime above your longest outage"),
    };
    let message = format!("{name} has a precision of {:?}, and the lead is {:?}", broker.precision, delay_policy.lead);
    let precision = match delay_policy.mode == DelayMode::Levels || broker.precision < delay_policy.lead {
        true => Finding::ok("precision", message),
        false => Finding::warning("precision", message, "raise the `lead` option, or lower timerPrecisionMs"),
    };
    let mut findings = vec![persistence, retries, retention, precision];
    findings.extend([check_pop_state(name, broker), check_disk_cleanup(name, broker), check_failover(name, broker)]);
    if let Some(setting) = broker.wheel_stop_setting {
        let message = format!("{name} has {setting}=true, so it accepts timers and does not deliver them");
        findings.push(Finding::problem("timer wheel", message, format!("set {setting}=false")));
    }
    if broker.max_message_bytes < MAX_MESSAGE_BYTES {
        let message = format!("{name} has maxMessageSize={}, so it refuses large payloads", broker.max_message_bytes);
        findings.push(Finding::warning(
            "message size",
            message,
            format!("set maxMessageSize to {MAX_MESSAGE_BYTES} or more"),
        ));
    }
    findings
}

fn check_pop_state(name: &str, broker: &Settings) -> Finding {
    if !broker.has_rocksdb_pop_state {
        let message = format!("{name} keeps pop state in its timer wheel, so a burst makes finished timers run again");
        let fix = "set popConsumerKVServiceInit=true and popConsumerKVServiceEnable=true (RocketMQ 5.3.2 or later)";
        Finding::problem("pop state", message, fix)
    } else if broker.buffers_pop_state {
        let message = format!("{name} buffers pop state, and can miss an acknowledgement while it flushes the buffer");
        Finding::warning("pop state", message, "set enablePopBufferMerge=false")
    } else {
        Finding::ok("pop state", format!("{name} keeps pop state in RocksDB"))
    }
}

fn check_disk_cleanup(name: &str, broker: &Settings) -> Finding {
    if broker.deletes_on_full_disk {
        let message = format!("{name} has cleanFileForciblyEnable=true, so a nearly full disk deletes pending timers");
        Finding::warning("disk cleanup", message, "set cleanFileForciblyEnable=false")
    } else {
        Finding::ok("disk cleanup", format!("{name} keeps pending timers when its disk is nearly full"))
    }
}

fn check_failover(name: &str, broker: &Settings) -> Finding {
    if !broker.has_automatic_failover {
        Finding::ok("failover", format!("{name} has no automatic failover, so its timers wait while it is down"))
    } else if !broker.loses_timers_in_failover() {
        Finding::ok("failover", format!("{name} replicates a timer before it acknowledges it"))
    } else if broker.has_rocksdb_pop_state {
        let message = format!("{name} does not replicate RocksDB pop state, so a failover loses claimed timers");
        Finding::problem("failover", message, "use brokers without enableControllerMode and enableDLegerCommitLog")
    } else {
        let message = format!("{name} replicates asynchronously, so a failover loses the latest timers");
        Finding::problem("failover", message, "set allAckInSyncStateSet=true")
    }
}

#[cfg(test)]
mod tests {
    use expiry_core::Severity::{self, Problem, Warning};

    use super::*;

    const SAFE_SETTINGS: &str = "flushDiskType=SYNC_FLUSH timerEnableRetryUntilSuccess=true \
                                 popConsumerKVServiceEnable=true cleanFileForciblyEnable=false";

    fn list_warnings_and_problems(settings: &Settings) -> Vec<(&'static str, Severity)> {
        let policy = DelayPolicy { mode: DelayMode::Timer, lead: Duration::from_secs(2), max_delay: Duration::MAX };
        let findings = check_settings("a", settings, &policy).into_iter();
        findings.map(|finding| (finding.check, finding.severity)).filter(|(_, level)| *level != Severity::Ok).collect()
    }

    #[test]
    fn check_settings_reports_each_unsafe_setting_and_agrees_with_is_durable() {
        const WHEEL_POP_STATE: (&str, Severity) = ("pop state", Problem);
        for (overrides, expected, expected_durable) in [
            ("", &[][..], true),
            ("flushDiskType=ASYNC_FLUSH", &[("persistence", Warning)], true),
            ("flushDiskType=ASYNC_FLUSH transientStorePoolEnable=true", &[("persistence", Problem)], false),
            ("timerEnableRetryUntilSuccess=false", &[("due timers", Problem)], true),
            ("fileReservedTime=4", &[("retention", Warning)], true),
            ("timerPrecisionMs=5000", &[("precision", Warning)], true),
            ("timerStopEnqueue=true", &[("timer wheel", Problem)], true),
            ("timerStopEnqueue=true timerRocksDBEnable=true", &[], true),
            ("maxMessageSize=131072", &[("message size", Warning)], true),
            ("cleanFileForciblyEnable=true", &[("disk cleanup", Warning)], true),
            ("popConsumerKVServiceEnable=false", &[WHEEL_POP_STATE], true),
            ("enablePopBufferMerge=true", &[("pop state", Warning)], true),
            ("enableDLegerCommitLog=true", &[("failover", Problem)], false),
            ("enableDLegerCommitLog=true popConsumerKVServiceEnable=false", &[WHEEL_POP_STATE], true),
            (
                "enableControllerMode=true popConsumerKVServiceEnable=false",
                &[WHEEL_POP_STATE, ("failover", Problem)],
                false,
            ),
        ] {
            let settings = Settings::parse(&format!("{SAFE_SETTINGS} {overrides}").replace(' ', "\n"));
            assert_eq!(list_warnings_and_problems(&settings), expected, "{overrides}");
            assert_eq!(settings.is_durable(), expected_durable, "{overrides}");
        }
        assert_eq!(list_warnings_and_problems(&Settings::parse("")), [("settings", Warning)]);
    }
}
