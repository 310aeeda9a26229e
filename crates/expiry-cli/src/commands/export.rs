//! `export`.

use anyhow::{Context, Result};

use crate::CommandStatus;
use crate::args::TimerFilter;
use crate::output::{self, Output};
use crate::page_reader::PageReader;
use crate::progress::Progress;
use crate::store::Queue;
use crate::timer_line::TimerLine;

pub async fn run_export(queue: &Queue, filter: TimerFilter, output: &mut Output) -> Result<CommandStatus> {
    let mut pages = PageReader::new(queue, filter, None);
    let progress = Progress::new("exporting", "timers", None);
    let mut progress = if is_stdout_regular_file() { progress } else { progress.without_progress_bar() };
    let mut timer_count = 0;
    while let Some(timers) =
        pages.next_page().await.with_context(|| format!("the export stopped after {timer_count} timers"))?
    {
        output.write_json(timers.iter().map(TimerLine::for_export))?;
        if output.is_closed() {
            return Ok(CommandStatus::Done);
        }
        timer_count += timers.len() as u64;
        progress.report_count(timer_count, 0);
    }
    drop(progress);
    if timer_count == 0 {
        output::print_diagnostic(format_args!("no timers to export in queue {:?}", queue.queue_name()));
    }
    Ok(CommandStatus::Done)
}

fn is_stdout_regular_file() -> bool {
    std::fs::metadata("/dev/stdout").is_ok_and(|output| output.is_file())
}
