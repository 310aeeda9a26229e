//! Repeated runs of one workload, and their median.

use anyhow::{Context, Result, bail};
use expiry_testkit::Proxy;
use serde::{Deserialize, Serialize, Serializer};
use url::Url;

use crate::job::{Job, Metrics, SkipReason, Task};
use crate::stores::{EmptyStore, check_proxy_support};
use crate::{Options, System, Workload};

const LEAD_ATTEMPTS: usize = 4;

/// Ctrl-C, caught so that the store is still removed.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub(crate) struct Interrupted;

/// One workload on one system.
pub struct Series<'a> {
    /// The server; the runs use stores of their own on it.
    pub url: &'a str,
    /// The timer implementation under test.
    pub system: System,
    /// What is timed.
    pub workload: Workload,
    /// Overrides of the standard workload.
    pub options: Options,
    /// How many runs.
    pub repeat: usize,
}

/// The result of a [`Series`], printed as one line of JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResultRecord {
    /// The timer implementation that was measured.
    pub system: String,
    /// The URL's scheme, or `memory` for an in-process peer.
    pub store: String,
    /// `default`, or the URL's options.
    pub config: String,
    /// What was timed.
    pub workload: Workload,
    /// See [`Options::format_case`].
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub case: String,
    /// The median of each metric, but the maximum of `early`, `unfired` and `duplicates`.
    #[serde(flatten, serialize_with = "serialize_rounded")]
    pub metrics: Metrics,
    /// The primary metric of each run, if there were several.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub runs: Vec<f64>,
}

impl Series<'_> {
    /// Returns `None`, and prints the reason on standard error, if the system cannot run the workload.
    pub async fn run(mut self) -> Result<Option<ResultRecord>> {
        let url = Url::parse(self.url).context("the URL is not valid; examples: wheel://, redis://127.0.0.1:6379")?;
        let (system, workload) = (self.system, self.workload);
        let mut runs = Vec::new();
        for _ in 0..self.repeat {
            match self.run_with_enough_lead().await.with_context(|| format!("{workload} on {system}"))? {
                Ok(metrics) => runs.push(metrics),
                Err(reason) => {
                    eprintln!("skipped {workload} for {system} on {}: {reason}", url.scheme());
                    return Ok(None);
                }
            }
        }
        Ok(Some(ResultRecord {
            system: match system {
                System::Expiry => concat!("expiry ", env!("CARGO_PKG_VERSION")).to_owned(),
                peer => peer.to_string(),
            },
            store: if self.is_in_process_peer() { "memory" } else { url.scheme() }.to_owned(),
            config: format_public_options(&url)
                .filter(|_| system == System::Expiry)
                .unwrap_or_else(|| "default".to_owned()),
            workload,
            case: self.options.format_case(),
            metrics: compute_medians(&runs),
            runs: runs.iter().filter(|_| runs.len() > 1).filter_map(get_primary_metric).map(round_metric).collect(),
        }))
    }

    async fn run_with_enough_lead(&mut self) -> Result<Result<Metrics, SkipReason>> {
        for _ in 0..LEAD_ATTEMPTS {
            match self.run_once().await? {
                Err(SkipReason::NeedsLead(lead)) => self.options.lead = Some(lead),
                outcome => return Ok(outcome),
            }
        }
        bail!("loading ran past the deadline {LEAD_ATTEMPTS} times; pass a longer --lead")
    }

    async fn run_once(&self) -> Result<Result<Metrics, SkipReason>> {
        let url = if self.is_in_process_peer() { "memory://" } else { self.url };
        if let Some(Err(reason)) = self.options.delay.map(|_| check_proxy_support(url)) {
            return Ok(Err(reason));
        }
        let store = EmptyStore::create(url).await?;
        let outcome = tokio::select! {
            outcome = self.run_on(&store) => outcome,
            _ = tokio::signal::ctrl_c() => Err(Interrupted.into()),
        };
        let removed = store.remove().await;
        outcome.and_then(|outcome| removed.map(|()| outcome))
    }

    async fn run_on(&self, store: &EmptyStore) -> Result<Result<Metrics, SkipReason>> {
        let delayed = |delay| Proxy::start(store.url()).inspect(|proxy| proxy.delay(delay));
        let proxy = self.options.delay.map(delayed).transpose()?;
        let url = proxy.as_ref().map_or_else(|| store.url().to_owned(), Proxy::url);
        let job = Job { url, system: self.system, task: Task::Measure(self.workload), options: self.options.clone() };
        job.run_in_new_process().await
    }

    fn is_in_process_peer(&self) -> bool {
        matches!(self.system, System::TokioDelayQueue | System::TokioSleep)
    }
}

/// Returns the metric that summarizes a run.
pub(crate) fn get_primary_metric(metrics: &Metrics) -> Option<f64> {
    ["per_s", "p99_ms", "bytes", "max_ms"].iter().find_map(|name| metrics.get(*name).copied())
}

/// The URL's options, without any that may hold a secret.
fn format_public_options(url: &Url) -> Option<String> {
    let is_secret = |name: &str| ["pass", "secret", "key", "token", "sasl"].iter().any(|word| name.contains(word));
    let shown = url.query_pairs().filter(|(name, _)| !is_secret(&name.to_lowercase()));
    let options: Vec<_> = shown.map(|(name, value)| format!("{name}={value}")).collect();
    (!options.is_empty()).then(|| options.join("&"))
}

fn compute_medians(runs: &[Metrics]) -> Metrics {
    let summary = |name: &String| {
        let mut values: Vec<f64> = runs.iter().filter_map(|run| run.get(name).copied()).collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        match name.as_str() {
            "early" | "unfired" | "duplicates" => values[last],
            _ => values[last / 2].midpoint(values[last.div_ceil(2)]),
        }
    };
    runs.iter().flat_map(Metrics::keys).map(|name| (name.clone(), summary(name))).collect()
}

fn round_metric(value: f64) -> f64 {
    if value.abs() >= 100.0 { value.round() } else { (value * 100.0).round() / 100.0 }
}

/// Whole numbers are written without a fraction.
fn serialize_rounded<S: Serializer>(metrics: &Metrics, serializer: S) -> Result<S::Ok, S::Error> {
    let number = |value: f64| if value.fract() == 0.0 { (value as i64).into() } else { serde_json::Value::from(value) };
    serializer.collect_map(metrics.iter().map(|(name, &value)| (name, number(round_metric(value)))))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::build_metrics;

    #[test]
    fn compute_medians_keeps_maximum_early_count() {
        let runs =
            [(9.0, 0.0), (1.0, 3.0), (2.0, 0.0)].map(|(p99, early)| build_metrics([("p99_ms", p99), ("early", early)]));
        assert_eq!(compute_medians(&runs), build_metrics([("p99_ms", 2.0), ("early", 3.0)]));
    }

    #[test]
    fn format_public_options_omits_passwords() {
        let url = Url::parse("redis://user:secret@host?wake=keyspace&sentinel_password=secret").unwrap();
        assert_eq!(format_public_options(&url).as_deref(), Some("wake=keyspace"));
    }
}
