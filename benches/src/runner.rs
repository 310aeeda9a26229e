//! The entry point of a job's process.

use std::env;
use std::process::ExitCode;

use anyhow::Result;

use crate::job::{JOB_VARIABLE, Job, Metrics, SkipReason, Task, leak_value, not_applicable};
use crate::systems::{Expiry, TokioDelayQueue, TokioSleep};
use crate::{System, workloads};

/// Runs `main`, unless a [`Series`](crate::Series) started this process to do one of its runs.
pub fn run_main_or_job(main: impl FnOnce() -> Result<()>) -> ExitCode {
    let Err(error) = env::var(JOB_VARIABLE).map_or_else(|_| main(), |job| run_job(&job)) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run_job(job: &str) -> Result<()> {
    let job: &Job = leak_value(serde_json::from_str(job)?);
    // Never dropped, which would take as long as the run with millions of tasks.
    let runtime = leak_value(tokio::runtime::Runtime::new()?);
    let outcome = match runtime.block_on(select_system_and_run(job)) {
        Ok(metrics) => Ok(metrics),
        Err(error) => Err(error.downcast::<SkipReason>()?),
    };
    if let Task::Measure(_) = job.task {
        println!("{}", serde_json::to_string(&outcome)?);
    }
    Ok(())
}

async fn select_system_and_run(job: &'static Job) -> Result<Metrics> {
    if job.system != System::Expiry && (job.options.handler.is_some() || job.options.workers.is_some()) {
        return not_applicable("--handler and --workers apply to expiry only");
    }
    match job.system {
        System::Expiry => workloads::run(job, leak_value(Expiry::connect(&job.url).await?)).await,
        System::TokioDelayQueue => workloads::run(job, leak_value(TokioDelayQueue::default())).await,
        System::TokioSleep => workloads::run(job, leak_value(TokioSleep::default())).await,
        #[cfg(feature = "postgres")]
        System::TableScan | System::IndexScan => {
            let indexed = job.system == System::IndexScan;
            workloads::run(job, leak_value(crate::systems::OrdersTable::create(&job.url, indexed).await?)).await
        }
        #[cfg(not(feature = "postgres"))]
        System::TableScan | System::IndexScan => not_applicable("the scanning job needs a postgres:// URL"),
    }
}
