//! The implementation of each subcommand.

mod change;
mod doctor;
mod export;
mod import;
mod inspect;
mod migrate;
mod schema;
mod work;

use anyhow::Result;
use clap::CommandFactory;

use crate::CommandStatus;
use crate::args::{Cli, Command};
use crate::output::Output;
use crate::store::{Access, Queue, with_queue};

pub async fn run_command(Cli { global, command }: Cli) -> Result<CommandStatus> {
    let (global, output) = (&global, &mut Output::new(global.json));
    match command {
        Command::Schedule(args) => change::run_schedule(global, args, output).await,
        Command::Cancel { keys } => {
            let result =
                with_queue(global, Access::Modify, async |queue| change::run_cancel(queue, keys.clone(), output).await);
            result.await.or_else(|error| change::report_missing_queue(error, &keys, output))
        }
        Command::Reschedule { key, deadline_args } => {
            let reschedule =
                async |queue: &Queue| change::run_reschedule(queue, key.clone(), &deadline_args, output).await;
            let result = with_queue(global, Access::Modify, reschedule);
            result.await.or_else(|error| change::report_missing_queue(error, &[key], output))
        }
        Command::Retry(args) => {
            let keys = args.keys.clone();
            let result = with_queue(global, Access::Modify, async |queue| change::run_retry(queue, args, output).await);
            result.await.or_else(|error| change::report_missing_queue(error, &keys, output))
        }
        Command::Get { key } => {
            with_queue(global, Access::Read, async |queue| inspect::run_get(queue, &key, output).await).await
        }
        Command::List { filter, limit } => {
            with_queue(global, Access::Read, async |queue| inspect::run_list(queue, filter, limit, output).await).await
        }
        Command::Stats => with_queue(global, Access::Read, async |queue| inspect::run_stats(queue, output).await).await,
        Command::Export(filter) => {
            with_queue(global, Access::Read, async |queue| export::run_export(queue, filter, output).await).await
        }
        Command::Import(args) => import::run_import(global, args, output).await,
        Command::Work(args) => work::run_work(global, args).await,
        Command::Doctor => doctor::run_doctor(global, output).await,
        Command::Migrate => migrate::run_migrate(global, output).await,
        Command::Schema => schema::run_schema(global, output),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "expiry", &mut script);
            output.write(script).map(|()| CommandStatus::Done)
        }
    }
}
