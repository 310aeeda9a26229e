//! `import`. One thread parses the input while the store writes the previous chunk. Chunks are written one at a time,
//! so that lines with the same key take effect in order.

mod reader;
mod summary;

use anyhow::Result;
use expiry::Error;

use self::reader::{Chunk, Input};
use self::summary::ImportSummary;
use crate::CommandStatus;
use crate::args::{GlobalOptions, ImportArgs};
use crate::output::{self, Output};
use crate::progress::Progress;
use crate::signals::Signals;
use crate::store::{Access, Queue, with_queue};

pub async fn run_import(global: &GlobalOptions, args: ImportArgs, output: &mut Output) -> Result<CommandStatus> {
    let input = Input::open(&args.file)?;
    with_queue(global, Access::Create, async |queue| {
        let is_keyed = queue.capabilities().keyed;
        if !is_keyed && args.replace {
            return Err(
                Error::unsupported("this backend has no keys, so it cannot replace; leave out --replace").into()
            );
        } else if !is_keyed {
            output::print_diagnostic("warning: this backend has no keys, so a line that is imported twice fires twice");
        } else if !queue.capabilities().verdicts && !args.replace {
            output::print_diagnostic(
                "warning: this backend does not report which keys already had a timer; those timers are unchanged",
            );
        }
        let mut import_summary = ImportSummary::default();
        let result = import_timers(queue, input, is_keyed && !args.replace, &mut import_summary).await;
        if import_summary.complete && import_summary.lines_read == 0 {
            output::print_diagnostic("warning: the input is empty");
        }
        import_summary.print_counts(output)?;
        result.map(|()| CommandStatus::from_success(import_summary.is_success()))
    })
    .await
}

async fn import_timers(
    queue: &Queue,
    input: Input,
    keep_existing: bool,
    import_summary: &mut ImportSummary,
) -> Result<()> {
    let mut signals = Signals::install_handlers()?;
    let mut progress = Progress::new("importing", "lines", input.byte_count);
    let mut reader = input.spawn_reader();
    loop {
        // A signal is handled only between writes, so that the summary counts every timer that was sent.
        let chunk = tokio::select! {
            biased;
            _ = signals.next() => anyhow::bail!("interrupted"),
            chunk = reader.next_chunk() => chunk,
        };
        let Chunk { mut timers, line_numbers, rejected, last_line, bytes_read, end } = chunk;
        for (line, cause) in rejected {
            import_summary.rejected += 1;
            progress.print_diagnostic(format_args!("line {line}: {cause}"));
        }
        timers.iter_mut().for_each(|timer| timer.keep_existing = keep_existing);
        let results = queue.schedule_many(timers).await;
        let results =
            results.map_or_else(expiry::BatchError::into_results, |results| results.into_iter().map(Ok).collect());
        let failures = import_summary.record_results(line_numbers.into_iter().zip(results));
        failures.iter().for_each(|failure| progress.print_diagnostic(failure));
        import_summary.lines_read = last_line;
        import_summary.complete = matches!(end, Some(Ok(())));
        anyhow::ensure!(failures.is_empty(), "the store did not confirm every write");
        match end {
            Some(end) => return end,
            None => progress.report_count(last_line, bytes_read),
        }
    }
}
