//! The results as Markdown.

use super::{collect_distinct, format_label, format_number};
use crate::series::get_primary_metric;
use crate::{ResultRecord, Workload};

const PREAMBLE: &str = "# Benchmark results

`cargo xtask report` writes this page from [results.jsonl](results.jsonl), which also has each figure's N and single
runs. [Benchmarks](../benchmarks.md) gives the method and the hardware. A flag in a table is one of `cargo xtask bench`.
";

/// The metrics to show for the workloads that have no single summary metric.
const DETAILS: [(Workload, &[&str]); 4] = [
    (Workload::Lateness, &["p50_ms", "p90_ms", "p99_ms", "p999_ms", "max_ms", "early", "unfired", "scan_ms"]),
    (
        Workload::Churn,
        &["orders", "schedule_p99_ms", "p99_ms", "max_ms", "unfired", "store_bytes_halfway", "store_bytes_at_end"],
    ),
    (Workload::Burst, &["n", "per_s", "other_queue_n", "p50_ms", "p99_ms", "max_ms", "unfired"]),
    (Workload::Stall, &["n", "growing_call_ms", "growing_late_ms", "firing_call_ms", "firing_late_ms", "machine_ms"]),
];

pub fn render_markdown(records: &[ResultRecord]) -> String {
    let is_detailed = |workload| DETAILS.iter().any(|(detailed, _)| *detailed == workload);
    let mut summarized: Vec<_> = records.iter().filter(|record| !is_detailed(record.workload)).collect();
    summarized.sort_by_key(|record| record.workload);
    let unit = |workload| if workload == Workload::Size { "bytes per timer" } else { "timers a second" };

    let mut page = PREAMBLE.to_owned();
    let default_cases = summarized.iter().filter(|record| record.case.is_empty());
    let cells = default_cases
        .map(|record| (format_label(record), record.workload.to_string(), get_primary_metric(&record.metrics)));
    page += &render_table("Timers a second, and bytes per timer (`size`)", cells);

    for (workload, names) in DETAILS {
        let cells = records.iter().filter(|record| record.workload == workload).flat_map(|record| {
            let row = if record.case.is_empty() {
                format_label(record)
            } else {
                format!("{} `{}`", format_label(record), record.case)
            };
            names.iter().map(move |&name| (row.clone(), name.to_owned(), record.metrics.get(name).copied()))
        });
        page += &render_table(&format!("`{workload}`"), cells);
    }

    for workload in collect_distinct(summarized.iter().map(|record| record.workload)) {
        for (by_pending, qualifier) in [(false, "in other cases"), (true, "with timers already pending")] {
            let varied = summarized.iter().filter(|record| record.workload == workload && !record.case.is_empty());
            let chosen = varied.filter(|record| record.case.contains("--pending") == by_pending);
            let cells = chosen.map(|record| {
                (format_label(record), format!("`{}`", record.case), get_primary_metric(&record.metrics))
            });
            page += &render_table(&format!("`{workload}` {qualifier}, {}", unit(workload)), cells);
        }
    }
    page
}

/// Formats `(row, column, value)` cells as a table under `heading`. Returns an empty string if no cell has a value.
fn render_table(heading: &str, cells: impl Iterator<Item = (String, String, Option<f64>)>) -> String {
    let cells: Vec<_> = cells.filter_map(|(row, column, value)| Some((row, column, value?))).collect();
    if cells.is_empty() {
        return String::new();
    }
    let columns = collect_distinct(cells.iter().map(|(_, column, _)| column.as_str()));
    let mut text = format!("\n## {heading}\n\n| | {} |\n|---|{}\n", columns.join(" | "), "--:|".repeat(columns.len()));
    for row in collect_distinct(cells.iter().map(|(row, ..)| row)) {
        let value = |column: &&str| cells.iter().find(|cell| cell.0 == *row && cell.1 == *column).map(|cell| cell.2);
        let values: Vec<_> =
            columns.iter().map(|column| value(column).map_or_else(|| "–".to_owned(), format_number)).collect();
        text += &format!("| {row} | {} |\n", values.join(" | "));
    }
    text
}
