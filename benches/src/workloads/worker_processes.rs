//! Workers in processes of their own. Each prints its running total, and stops when its input closes.

use std::process::Stdio;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{ChildStdin, Command};
use tokio::task::JoinSet;

use super::Run;
use crate::job::{Job, Metrics, Task, leak_value};
use crate::systems::TimerSystem;

const REPORT_INTERVAL: Duration = Duration::from_millis(2);

pub struct WorkerProcesses {
    inputs: Vec<ChildStdin>,
    totals: &'static [AtomicU64],
    readers: JoinSet<Result<()>>,
}

impl WorkerProcesses {
    pub fn spawn_all(job: &Job, count: u64) -> Result<Self> {
        let totals = Vec::from_iter((0..count).map(|_| AtomicU64::new(0))).leak();
        let mut workers = Self { inputs: Vec::new(), totals, readers: JoinSet::new() };
        for total in workers.totals {
            let command = Job { task: Task::Work, ..job.clone() }.build_command()?;
            let mut child = Command::from(command).stdin(Stdio::piped()).kill_on_drop(true).spawn()?;
            workers.inputs.extend(child.stdin.take());
            let mut lines =
                BufReader::new(child.stdout.take().context("the worker's standard output is not piped")?).lines();
            workers.readers.spawn(async move {
                while let Some(line) = lines.next_line().await? {
                    total.store(line.parse()?, Relaxed);
                }
                ensure!(child.wait().await?.success(), "a worker process failed");
                Ok(())
            });
        }
        Ok(workers)
    }

    pub fn handled(&self) -> u64 {
        self.totals.iter().map(|total| total.load(Relaxed)).sum()
    }

    /// Shuts the workers down gracefully, and returns how many handlers ran.
    pub async fn stop_all(mut self) -> Result<u64> {
        self.inputs.clear();
        while let Some(finished) = self.readers.join_next().await {
            finished??;
        }
        Ok(self.handled())
    }
}

pub async fn run_worker_process(run: &Run<impl TimerSystem>) -> Result<Metrics> {
    let handled = leak_value(AtomicU64::new(0));
    let report = async {
        let mut reported = 0;
        loop {
            tokio::time::sleep(REPORT_INTERVAL).await;
            if handled.load(Relaxed) > reported {
                reported = handled.load(Relaxed);
                println!("{reported}");
            }
        }
    };
    let until_input_closes = async {
        let mut input = tokio::io::stdin();
        tokio::select! {
            _ = input.read_u8() => Ok(()),
            never = report => never,
        }
    };
    let count = |_| {
        handled.fetch_add(1, Relaxed);
    };
    run.run_with_worker(count, until_input_closes).await?;
    println!("{}", handled.load(Relaxed));
    Ok(Metrics::new())
}
