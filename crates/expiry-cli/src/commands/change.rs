//! `schedule`, `cancel`, `reschedule` and `retry`. A write result such as `too-late` does not fail the command.

use std::fmt::Display;

use anyhow::Result;
use expiry::{Cancelled, Error, ErrorKind, Key, Retried, State, Timer};
use futures_util::future::join_all;
use serde::Serialize;

use crate::args::{DeadlineArgs, GlobalOptions, RetryArgs, ScheduleArgs, TimerFilter};
use crate::output::{self, Output};
use crate::page_reader::PageReader;
use crate::store::{Access, Queue, with_queue};
use crate::{CommandStatus, escape};

pub async fn run_schedule(global: &GlobalOptions, args: ScheduleArgs, output: &mut Output) -> Result<CommandStatus> {
    let payload = args.payload.unwrap_or_default().into_encoded_bytes();
    let mut timer = Timer::new(&args.key, args.deadline_args.deadline()).payload(payload);
    timer.keep_existing = args.keep_existing;
    timer.check_limits()?;
    with_queue(global, Access::Create, async |queue| {
        print_results(output, &[args.key], vec![queue.schedule(timer).await])
    })
    .await
}

pub async fn run_cancel(queue: &Queue, keys: Vec<Key>, output: &mut Output) -> Result<CommandStatus> {
    let results = match queue.cancel_many(keys.clone()).await {
        Ok(results) => results.into_iter().map(Ok).collect(),
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => {
            return Err(Error::from(error).into());
        }
        Err(error) => error.into_results(),
    };
    print_results(output, &keys, results)
}

pub async fn run_reschedule(
    queue: &Queue,
    key: Key,
    deadline_args: &DeadlineArgs,
    output: &mut Output,
) -> Result<CommandStatus> {
    let result = queue.reschedule(&key, deadline_args.deadline()).await;
    print_results(output, &[key], vec![result])
}

pub async fn run_retry(queue: &Queue, args: RetryArgs, output: &mut Output) -> Result<CommandStatus> {
    if !args.all {
        return print_results(output, &args.keys, retry_keys(queue, &args.keys).await);
    }
    let mut pages = PageReader::new(queue, TimerFilter { state: Some(State::Dead), prefix: args.prefix }, None);
    let mut found_any = false;
    while let Some(timers) = pages.next_page().await? {
        found_any = true;
        let keys: Vec<_> = timers.into_iter().map(|timer| timer.key).collect();
        if print_results_with_keys(output, &keys, retry_keys(queue, &keys).await)? == CommandStatus::Failed {
            output::print_diagnostic("error: stopped early; run it again for the timers that are still dead");
            return Ok(CommandStatus::Failed);
        }
    }
    if !found_any {
        output::print_diagnostic(format_args!("no dead timers to retry in queue {:?}", queue.queue_name()));
    }
    Ok(CommandStatus::Done)
}

/// Prints `not-found` for each of `keys` if `error` says that the queue does not exist, and returns any other error.
pub fn report_missing_queue(error: anyhow::Error, keys: &[Key], output: &mut Output) -> Result<CommandStatus> {
    if !error.downcast_ref().is_some_and(Error::is_queue_not_found) {
        return Err(error);
    }
    output::print_diagnostic(format_args!("warning: {error}"));
    print_results(output, keys, vec![Ok(Cancelled::NotFound); keys.len()])
}

/// Retries `keys` concurrently, so that the backend batches the calls into a few round trips.
async fn retry_keys(queue: &Queue, keys: &[Key]) -> Vec<expiry::Result<Retried>> {
    join_all(keys.iter().map(|key| queue.retry(key))).await
}

/// Prints a single write result without its key, and several results each with its key.
fn print_results(
    output: &mut Output,
    keys: &[Key],
    results: Vec<expiry::Result<impl Display>>,
) -> Result<CommandStatus> {
    match &results[..] {
        [Err(error)] => Err(error.clone().into()),
        [Ok(write_result)] if !output.is_json => {
            output.write(format!("{write_result}\n")).map(|()| CommandStatus::Done)
        }
        _ => print_results_with_keys(output, keys, results),
    }
}

fn print_results_with_keys(
    output: &mut Output,
    keys: &[Key],
    results: Vec<expiry::Result<impl Display>>,
) -> Result<CommandStatus> {
    #[derive(Serialize)]
    struct ResultRow<'a> {
        key: &'a str,
        result: String,
    }

    let mut rows = Vec::new();
    for (key, result) in keys.iter().zip(results) {
        match result {
            Ok(write_result) => rows.push(ResultRow { key, result: write_result.to_string() }),
            Err(error) => output::print_diagnostic(format_args!("error: {key:?}: {error}")),
        }
    }
    let status = CommandStatus::from_success(rows.len() == keys.len());
    match output.is_json {
        true => output.write_json(rows)?,
        false => output.write_table(rows.into_iter().map(|row| [row.result, escape::escape_value(row.key)]))?,
    }
    Ok(status)
}
