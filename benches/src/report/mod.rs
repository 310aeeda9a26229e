//! Runs the workloads on every backend, and turns the results into tables and charts.

mod charts;
mod plan;
mod tables;

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use plan::{Suite, TARGETS, Target};
use tokio::runtime::Runtime;

use crate::{Options, ResultRecord, Series, Workload, start_private_server};

const RESULTS: &str = "results.jsonl";

/// Measures every backend on a server of its own, appends to results.jsonl, and writes tables and charts from it.
#[derive(Parser)]
#[command(bin_name = "cargo xtask report")]
pub struct Args {
    /// Which groups of cases to run
    #[arg(value_name = "SUITE", default_values = ["standard", "shop", "pending", "long"])]
    suites: Vec<Suite>,
    /// Measure only these, separated by commas
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = TARGETS.map(|target| target.name))]
    only: Vec<String>,
    /// Runs for each case; the long suite runs once
    #[arg(long, value_name = "RUNS", default_value = "3")]
    repeat: std::num::NonZeroUsize,
    /// Tiny sizes and one run, to check that everything works; needs --out
    #[arg(long, requires = "out")]
    smoke: bool,
    /// Measure nothing, and only write the tables and charts again
    #[arg(long)]
    render_only: bool,
    /// The directory for results, tables and charts [default: docs/benchmarks]
    #[arg(long, value_name = "DIRECTORY")]
    out: Option<PathBuf>,
}

/// A case that fails is reported at the end, so that the remaining cases still run.
pub fn run(args: &Args) -> Result<()> {
    let out = args.out.clone().unwrap_or_else(|| Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/benchmarks"));
    fs::create_dir_all(&out)?;
    let mut results = File::options().create(true).append(true).open(out.join(RESULTS))?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let is_chosen = |target: &&Target| args.only.is_empty() || args.only.iter().any(|name| name == target.name);
    let mut failures = Vec::new();
    for target in TARGETS.iter().filter(is_chosen).filter(|_| !args.render_only) {
        failures.extend(measure_target(args, target, &runtime, &mut results)?);
    }

    let records = read_latest_results(&out.join(RESULTS))?;
    fs::write(out.join("results.md"), tables::render_markdown(&records))?;
    charts::draw_charts(&records, &out)?;
    ensure!(failures.is_empty(), "some cases failed:\n{}", failures.join("\n"));
    Ok(())
}

/// Returns the failures.
fn measure_target(args: &Args, target: &Target, runtime: &Runtime, results: &mut File) -> Result<Vec<String>> {
    let mut failures = Vec::new();
    for &suite in &args.suites {
        let cases = suite.list_cases(target, args.smoke);
        if cases.is_empty() {
            continue;
        }
        let (_server, url) = start_private_server(target.url)?;
        for _ in 0..if args.smoke { 0 } else { target.warm_up_runs() } {
            let (workload, options) = (Workload::Schedule, Options::default());
            runtime.block_on(Series { url: &url, system: target.system, workload, options, repeat: 1 }.run())?;
        }
        let repeat = if args.smoke || suite == Suite::Long { 1 } else { args.repeat.get() };
        for (workload, options) in cases {
            let case = format!("{}: {workload} {}", target.name, options.format_case());
            match runtime.block_on(Series { url: &url, system: target.system, workload, options, repeat }.run()) {
                Ok(None) => {}
                Ok(Some(record)) => {
                    let json = serde_json::to_string(&record)?;
                    println!("{json}");
                    writeln!(results, "{json}")?;
                }
                Err(error) if error.is::<crate::series::Interrupted>() => return Err(error),
                Err(error) => failures.push(format!("{case}: {error:#}")),
            }
        }
    }
    Ok(failures)
}

/// A later line replaces an earlier one for the same case, so one backend can be measured again alone.
fn read_latest_results(path: &Path) -> Result<Vec<ResultRecord>> {
    let mut records = Vec::<ResultRecord>::new();
    for (number, text) in (1..).zip(fs::read_to_string(path)?.lines()) {
        let record: ResultRecord =
            serde_json::from_str(text).with_context(|| format!("{}, line {number}", path.display()))?;
        let same = |old: &&mut ResultRecord| {
            (old.workload, &old.case, format_label(old)) == (record.workload, &record.case, format_label(&record))
        };
        match records.iter_mut().find(same) {
            Some(old) => *old = record,
            None => records.push(record),
        }
    }
    records.sort_by_key(|record| {
        let store = format!("{}:", record.store.replace("memory", "delay-queue"));
        (TARGETS.iter().position(|target| target.url.starts_with(&store)), is_peer(record))
    });
    Ok(records)
}

fn is_peer(record: &ResultRecord) -> bool {
    !record.system.starts_with("expiry ")
}

/// The name of a row, a bar or a curve.
fn format_label(record: &ResultRecord) -> String {
    match (is_peer(record), &*record.store, &*record.config) {
        (false, store, "default") => store.to_owned(),
        (false, store, config) => format!("{store}?{config}"),
        (true, "memory", "default") => record.system.clone(),
        (true, store, "default") => format!("{} ({store})", record.system),
        (true, store, config) => format!("{} ({store}, {config})", record.system),
    }
}

/// Each value once, in the order of first appearance.
fn collect_distinct<T: PartialEq>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    values.into_iter().fold(Vec::new(), |mut seen, value| {
        if !seen.contains(&value) {
            seen.push(value);
        }
        seen
    })
}

/// At most three significant digits, which exceeds the precision of repeated runs.
fn format_number(value: f64) -> String {
    let (scaled, suffix) = match value.abs() {
        999.5e6.. => (value / 1e9, "G"),
        999.5e3.. => (value / 1e6, "M"),
        999.5.. => (value / 1e3, "k"),
        _ => (value, ""),
    };
    let scale = 10_f64.powi(2 - scaled.abs().max(1.0).log10() as i32);
    format!("{}{suffix}", (scaled * scale).round() / scale)
}

#[cfg(test)]
mod tests {
    #[test]
    fn format_number_keeps_three_significant_digits() {
        let values = [0.0, 0.257, 12.34, 999.7, 21_480.0, 100_000.0, 6_204_000.0];
        assert_eq!(values.map(super::format_number), ["0", "0.26", "12.3", "1k", "21.5k", "100k", "6.2M"]);
    }
}
