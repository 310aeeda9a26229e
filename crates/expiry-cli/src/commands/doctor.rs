//! `doctor`: runs the backend's server checks, then the queue checks that are common to all backends.

use std::time::Duration;

use anyhow::Result;
use expiry::{Error, ErrorKind, Finding, Severity, Stats};
use serde::Serialize;

use crate::CommandStatus;
use crate::args::GlobalOptions;
use crate::output::Output;
use crate::store::{Access, Queue, with_queue};
use crate::time::format_duration;

/// How long a timer may be due, beyond the backend's resolution, before that counts as a backlog.
const MAX_TOLERATED_LAG: Duration = Duration::from_secs(5);

pub async fn run_doctor(global: &GlobalOptions, output: &mut Output) -> Result<CommandStatus> {
    let findings = match with_queue(global, Access::Read, collect_findings).await {
        Ok(findings) => findings,
        Err(error) => {
            vec![error.downcast_ref().and_then(|error| convert_to_problem("connection", error)).ok_or(error)?]
        }
    };
    print_findings(&findings, output)?;
    Ok(CommandStatus::from_success(findings.iter().all(|finding| finding.severity < Severity::Problem)))
}

/// `None` for an error that no change to the store would fix: invalid input, or a transient failure.
fn convert_to_problem(check: &'static str, error: &Error) -> Option<Finding> {
    let (check, fix) = if error.is_queue_not_found() {
        ("queue", "check --queue and the URL; the first `schedule`, `import` or `work` creates a queue")
    } else if error.is_migration_required() {
        ("schema", "check the URL, then run `expiry migrate` as a role that may change the schema")
    } else if error.is_access_denied() {
        (check, "check the URL's user and password, and the privileges of that role")
    } else if error.is_permanent() && error.kind() != ErrorKind::InvalidInput {
        // A backend that refuses a server's settings names the fix in its error.
        (check, "fix that first; the other checks depend on it")
    } else {
        return None;
    };
    Some(Finding::problem(check, error.to_string(), fix))
}

async fn collect_findings(queue: &Queue) -> Result<Vec<Finding>> {
    let mut findings = queue.diagnose().await?;
    match queue.stats().await {
        Ok(stats) => findings.extend([check_backlog(queue, stats).await?, check_dead_timers(stats)]),
        // A backend that cannot count checks its backlog in `diagnose`.
        Err(error) if error.kind() == ErrorKind::Unsupported => {}
        Err(error) => findings.push(convert_to_problem("backlog", &error).ok_or(error)?),
    }
    Ok(findings)
}

async fn check_backlog(queue: &Queue, initial_stats: Stats) -> Result<Finding> {
    const CHECK: &str = "backlog";
    let (name, resolution) = (queue.queue_name(), queue.capabilities().resolution);
    let find_excess_lag = |stats: Stats| stats.oldest_due.filter(|age| *age > MAX_TOLERATED_LAG + resolution);
    let mut stats = initial_stats;
    if find_excess_lag(initial_stats).is_some() {
        // Workers do not register, so only a second sample of the statistics shows whether timers are being claimed.
        tokio::time::sleep(resolution.min(MAX_TOLERATED_LAG) + Duration::from_secs(1)).await;
        stats = queue.stats().await?;
    }
    let Some(age) = find_excess_lag(stats) else {
        return Ok(Finding::ok(CHECK, format!("queue {name:?} has {} pending, none overdue", stats.pending)));
    };
    let description = format!("queue {name:?} has {} due, the oldest for {}", stats.due, format_duration(age));
    let is_progressing = initial_stats.running + stats.running > 0
        || stats.due < initial_stats.due
        || stats.oldest_due < initial_stats.oldest_due;
    Ok(if is_progressing {
        let fix = "add workers or raise their concurrency; `expiry list --state running` shows the timers that they are running";
        Finding::warning(CHECK, format!("{description}; its workers are behind"), fix)
    } else {
        let fix = "start a worker on this queue, or check the URL and the log of the one that should be running";
        Finding::problem(CHECK, format!("{description}, and no worker is claiming them"), fix)
    })
}

fn check_dead_timers(stats: Stats) -> Finding {
    const CHECK: &str = "dead timers";
    let fix = "`expiry list --state dead` shows each last error; fix its cause, then run `expiry retry --all`";
    match stats.dead {
        0 => Finding::ok(CHECK, "none"),
        dead => Finding::warning(CHECK, format!("{dead} out of attempts"), fix),
    }
}

fn print_findings(findings: &[Finding], output: &mut Output) -> Result<()> {
    #[derive(Serialize)]
    struct Row<'a> {
        severity: &'static str,
        check: &'a str,
        message: &'a str,
        fix: Option<&'a str>,
    }

    let rows = findings.iter().map(|Finding { check, severity, message, fix, .. }| {
        let severity = match severity {
            Severity::Ok => "ok",
            Severity::Warning => "warning",
            _ => "problem",
        };
        Row { severity, check, message, fix: fix.as_deref() }
    });
    if output.is_json {
        return output.write_json(rows);
    }
    output.write_table(rows.flat_map(|row| {
        let fix = row.fix.map(|fix| [String::new(), String::new(), format!("fix: {fix}")]);
        std::iter::once([row.severity, row.check, row.message].map(String::from)).chain(fix)
    }))
}
