//! `get`, `list` and `stats`.

use std::time::SystemTime;

use anyhow::Result;
use expiry::{Stats, TimerInfo};
use serde::Serialize;

use crate::args::TimerFilter;
use crate::output::{self, Output};
use crate::page_reader::PageReader;
use crate::store::Queue;
use crate::time::{Utc, format_duration, format_relative_time};
use crate::timer_line::TimerLine;
use crate::{CommandStatus, escape};

pub async fn run_get(queue: &Queue, key: &str, output: &mut Output) -> Result<CommandStatus> {
    let Some(timer) = queue.get(key).await? else {
        let queue = queue.queue_name();
        output::print_diagnostic(format_args!(
            "not-found: queue {queue:?} has no timer {key:?}; it may be finished or cancelled"
        ));
        return Ok(CommandStatus::Failed);
    };
    if output.is_json {
        return output.write_json([TimerLine::from_timer(&timer)]).map(|()| CommandStatus::Done);
    }
    let format_time = |time: SystemTime| format!("{} ({})", Utc(time), format_relative_time(time));
    let rows = [
        ("key", Some(escape::escape_value(&*timer.key))),
        ("state", Some(timer.state.to_string())),
        ("deadline", Some(format_time(timer.deadline))),
        ("next claim", timer.next_claim.filter(|time| *time != timer.deadline).map(format_time)),
        ("attempts", Some(timer.attempts.to_string())),
        ("claimed", Some(if timer.claimed { "yes" } else { "never" }.to_owned())),
        ("last error", timer.last_error),
        ("payload", (!timer.payload.is_empty()).then(|| escape::escape_value(&timer.payload))),
    ];
    output.write_table(rows.into_iter().filter_map(|(name, value)| Some([name.to_owned(), value?])))?;
    Ok(CommandStatus::Done)
}

pub async fn run_list(
    queue: &Queue,
    filter: TimerFilter,
    limit: Option<usize>,
    output: &mut Output,
) -> Result<CommandStatus> {
    let mut pages = PageReader::new(queue, filter, limit);
    let mut header = Some(["KEY", "STATE", "DEADLINE", "DUE", "ATTEMPTS", "PAYLOAD", "LAST ERROR"].map(String::from));
    while !output.is_closed()
        && let Some(timers) = pages.next_page().await?
    {
        match output.is_json {
            true => output.write_json(timers.iter().map(TimerLine::from_timer))?,
            false => output.write_table(header.take().into_iter().chain(timers.iter().map(format_row)))?,
        }
    }
    if header.is_some() && !output.is_json {
        output::print_diagnostic(format_args!("no timers to list in queue {:?}", queue.queue_name()));
    }
    Ok(CommandStatus::Done)
}

fn format_row(timer: &TimerInfo) -> [String; 7] {
    [
        escape::escape_value(&*timer.key),
        timer.state.to_string(),
        Utc(timer.deadline).to_string(),
        format_relative_time(timer.deadline),
        timer.attempts.to_string(),
        truncate_with_ellipsis(escape::escape_value(&timer.payload[..timer.payload.len().min(128)]), 24),
        truncate_with_ellipsis(timer.last_error.clone().unwrap_or_default(), 80),
    ]
}

fn truncate_with_ellipsis(mut text: String, max_char_count: usize) -> String {
    if let Some((end, _)) = text.char_indices().nth(max_char_count) {
        text.replace_range(end.., "…");
    }
    text
}

pub async fn run_stats(queue: &Queue, output: &mut Output) -> Result<CommandStatus> {
    #[derive(Serialize)]
    struct Counts<'a> {
        queue: &'a str,
        pending: u64,
        due: u64,
        running: u64,
        dead: u64,
        oldest_due_ms: Option<u128>,
    }

    let Stats { pending, due, running, dead, oldest_due, .. } = queue.stats().await?;
    let queue = queue.queue_name();
    if output.is_json {
        output.write_json([Counts {
            queue,
            pending,
            due,
            running,
            dead,
            oldest_due_ms: oldest_due.map(|age| age.as_millis()),
        }])?;
    } else {
        output.write_table([
            ["queue", queue],
            ["pending", &pending.to_string()],
            ["due", &due.to_string()],
            ["running", &running.to_string()],
            ["dead", &dead.to_string()],
            ["oldest due", &oldest_due.map_or("none".to_owned(), format_duration)],
        ])?;
    }
    Ok(CommandStatus::Done)
}
