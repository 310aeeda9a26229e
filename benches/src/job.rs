//! One run, in a process of its own.

use std::collections::BTreeMap;
use std::env;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{Options, System, Workload};

/// Holds the [`Job`] of a process as JSON.
pub const JOB_VARIABLE: &str = "EXPIRY_BENCH_JOB";

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    /// Points at an empty store.
    pub url: String,
    pub system: System,
    pub task: Task,
    pub options: Options,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Task {
    Measure(Workload),
    /// Run as one of the worker processes of a drain.
    Work,
}

pub type Metrics = BTreeMap<String, f64>;

pub fn build_metrics<const N: usize>(pairs: [(&str, f64); N]) -> Metrics {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

/// Why a run has no metrics although no error occurred.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum SkipReason {
    #[error("{0}")]
    NotApplicable(String),
    #[error("loading ran past the deadline; it needs a lead of {0:?}")]
    NeedsLead(Duration),
}

/// Ends a workload that this system cannot run.
pub fn not_applicable<T>(reason: &str) -> Result<T> {
    Err(SkipReason::NotApplicable(reason.to_owned()).into())
}

impl Job {
    pub fn build_command(&self) -> Result<Command> {
        let mut command = Command::new(env::current_exe()?);
        command.env(JOB_VARIABLE, serde_json::to_string(self)?).stdout(Stdio::piped()).stderr(Stdio::inherit());
        Ok(command)
    }

    pub async fn run_in_new_process(&self) -> Result<Result<Metrics, SkipReason>> {
        let output = tokio::process::Command::from(self.build_command()?).kill_on_drop(true).spawn()?;
        let output = output.wait_with_output().await?;
        ensure!(output.status.success(), "the run failed ({})", output.status);
        serde_json::from_slice(&output.stdout).context("the run printed no metrics")
    }
}

/// A process serves one job, so leaking avoids reference counting in every timed call.
pub fn leak_value<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}
