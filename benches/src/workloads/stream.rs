//! Timers that arrive at a steady rate while a worker runs.

use std::ops::Range;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{Run, to_millis, wait_for_progress};
use crate::job::{Metrics, build_metrics, leak_value};
use crate::orders::{compute_deadline, pick_seeded_duration};
use crate::stores;
use crate::systems::TimerSystem;

/// How long after its start an [`UNPAID`] stream delivers at its full rate.
pub const RAMP_UP_DELAY: Duration = Duration::from_secs(3);
/// A timer that is later than this counts as unfired.
const UNFIRED_TIMEOUT: Duration = Duration::from_secs(5);
/// The index of a timer that fires once, to detect that the worker is ready.
const WARM_UP_INDEX: u64 = 400_000_000_000;

/// The timeouts and payments of the orders in a stream.
pub struct OrderProfile {
    timeout_ms: Range<u64>,
    paid_in_ten: u64,
    paid_after_ms: Range<u64>,
}

pub const UNPAID: &OrderProfile = &OrderProfile { timeout_ms: 1_000..3_000, paid_in_ten: 0, paid_after_ms: 0..1 };
const MOSTLY_PAID: &OrderProfile =
    &OrderProfile { timeout_ms: 5_000..5_001, paid_in_ten: 9, paid_after_ms: 500..3_000 };

pub async fn measure_lateness(run: &'static Run<impl TimerSystem>) -> Result<Metrics> {
    let count = compute_order_count(run, run.job.options.duration.unwrap_or(Duration::from_secs(10)));
    let delivery_log = leak_value(DeliveryLog::with_capacity(count));
    run_order_stream(run, delivery_log, UNPAID, |index| index < count).await?;
    Ok(delivery_log.summarize_lateness(|_| true))
}

pub async fn measure_churn(run: &'static Run<impl TimerSystem>) -> Result<Metrics> {
    let duration = run.job.options.duration.unwrap_or(Duration::from_mins(10));
    let count = compute_order_count(run, duration);
    let delivery_log = leak_value(DeliveryLog::with_capacity(count));
    let empty = stores::measure_bytes(&run.job.url).await?;
    // The pending count is the same at both times, so any growth between them is history that the store keeps.
    let measure_growth = async {
        let mut sizes = Metrics::new();
        for name in ["store_bytes_halfway", "store_bytes_at_end"] {
            sleep(duration / 2).await;
            let grown = stores::measure_bytes(&run.job.url).await?.zip(empty).map(|(now, empty)| now - empty);
            sizes.extend(grown.map(|bytes| (name.to_owned(), bytes as f64)));
        }
        Ok(sizes)
    };
    let ((), mut metrics) =
        tokio::try_join!(run_order_stream(run, delivery_log, MOSTLY_PAID, |index| index < count), measure_growth)?;
    metrics.extend(delivery_log.summarize_lateness(|_| true));
    metrics.extend(delivery_log.summarize_calls());
    Ok(metrics)
}

fn get_order_rate<S>(run: &Run<S>) -> u64 {
    run.job.options.rate.unwrap_or(1_000)
}

fn compute_order_count<S>(run: &Run<S>, duration: Duration) -> u64 {
    (get_order_rate(run) as f64 * duration.as_secs_f64()).ceil() as u64
}

/// Places orders while `should_continue` is true, each in a task of its own so that a slow call delays no later
/// one. Then waits for the unpaid ones to fire.
pub async fn run_order_stream(
    run: &'static Run<impl TimerSystem>,
    delivery_log: &'static DeliveryLog,
    profile: &'static OrderProfile,
    should_continue: impl Fn(u64) -> bool,
) -> Result<()> {
    let place_orders = async {
        run.system.schedule(run.orders.build_due_at(WARM_UP_INDEX, compute_deadline(Duration::ZERO))).await?;
        wait_for_progress(1, SystemTime::now(), async || Ok(delivery_log.0.lock().warm.into())).await?;
        let mut ticks = tokio::time::interval(Duration::from_secs(1) / get_order_rate(run) as u32);
        let mut orders = JoinSet::new();
        for index in (0..).take_while(|&index| should_continue(index)) {
            ticks.tick().await;
            let deadline = compute_deadline(pick_seeded_duration(index, profile.timeout_ms.clone()));
            delivery_log.0.lock().entries.push(Entry { deadline, started: None, paid: false, call: Duration::ZERO });
            orders.spawn(place_order(run, delivery_log, profile, index, deadline));
            while let Some(finished) = orders.try_join_next() {
                finished??;
            }
        }
        orders.join_all().await.into_iter().collect::<Result<()>>()?;
        delivery_log.wait_for_unpaid().await;
        Ok(())
    };
    run.run_with_worker(|index| delivery_log.record_start(index), place_orders).await?;
    let paid_but_fired =
        delivery_log.0.lock().entries.iter().filter(|entry| entry.paid && entry.started.is_some()).count();
    ensure!(paid_but_fired == 0, "{paid_but_fired} timers fired although they were cancelled in time");
    Ok(())
}

async fn place_order(
    run: &'static Run<impl TimerSystem>,
    delivery_log: &DeliveryLog,
    profile: &OrderProfile,
    index: u64,
    deadline: SystemTime,
) -> Result<()> {
    let start = Instant::now();
    run.system.schedule(run.orders.build_due_at(index, deadline)).await?;
    let call = start.elapsed();
    delivery_log.0.lock().entries[index as usize].call = call;
    // Without keys, a paid order's timer fires too and its handler finds nothing to do.
    if run.capabilities.keyed && index % 10 < profile.paid_in_ten {
        sleep(pick_seeded_duration(!index, profile.paid_after_ms.clone())).await;
        let cancelled = run.system.cancel(&run.orders.key(index)).await?;
        // A log-based backend returns no write result, and guarantees only a cancel made before the deadline.
        let is_certain = run.capabilities.verdicts || SystemTime::now() < deadline;
        delivery_log.0.lock().entries[index as usize].paid = cancelled && is_certain;
    }
    Ok(())
}

/// What happened to each order of a stream.
#[derive(Default)]
pub struct DeliveryLog(Mutex<DeliveryLogState>);

#[derive(Default)]
struct DeliveryLogState {
    entries: Vec<Entry>,
    warm: bool,
    duplicates: u64,
}

struct Entry {
    deadline: SystemTime,
    started: Option<SystemTime>,
    paid: bool,
    call: Duration,
}

impl DeliveryLog {
    /// Allocates up front, so that the log does not count as heap growth.
    fn with_capacity(count: u64) -> Self {
        Self(Mutex::new(DeliveryLogState {
            entries: Vec::with_capacity(count as usize),
            ..DeliveryLogState::default()
        }))
    }

    fn record_start(&self, index: u64) {
        let now = SystemTime::now();
        let orders = &mut *self.0.lock();
        match index {
            WARM_UP_INDEX => orders.warm = true,
            _ if orders.entries[index as usize].started.is_some() => orders.duplicates += 1,
            _ => orders.entries[index as usize].started = Some(now),
        }
    }

    async fn wait_for_unpaid(&self) {
        let last_deadline = self.0.lock().entries.iter().map(|entry| entry.deadline).max();
        let Some(last_deadline) = last_deadline else { return };
        // Waiting for the last deadline also detects a cancelled timer that fires.
        sleep(last_deadline.duration_since(SystemTime::now()).unwrap_or_default()).await;
        let is_waiting = || self.0.lock().entries.iter().rev().any(|entry| !entry.paid && entry.started.is_none());
        while SystemTime::now() < last_deadline + UNFIRED_TIMEOUT && is_waiting() {
            sleep(Duration::from_millis(20)).await;
        }
    }

    /// Returns the metrics of the unpaid orders whose deadline is `included`.
    pub fn summarize_lateness(&self, included: impl Fn(SystemTime) -> bool) -> Metrics {
        let orders = self.0.lock();
        let unpaid = || orders.entries.iter().filter(|entry| !entry.paid && included(entry.deadline));
        let late_ms = |entry: &Entry| {
            Some(
                entry
                    .started?
                    .duration_since(entry.deadline)
                    .map_or_else(|early| -to_millis(early.duration()), to_millis),
            )
        };
        let late = collect_sorted(unpaid().filter_map(late_ms));
        let mut metrics = build_metrics([
            ("n", late.len() as f64),
            ("early", late.partition_point(|&ms| ms < 0.0) as f64),
            ("unfired", (unpaid().count() - late.len()) as f64),
            ("duplicates", orders.duplicates as f64),
        ]);
        for (name, per_mille) in [("p50_ms", 500), ("p90_ms", 900), ("p99_ms", 990), ("p999_ms", 999), ("max_ms", 1000)]
        {
            metrics.extend(compute_quantile(&late, per_mille).map(|ms| (name.to_owned(), ms)));
        }
        metrics
    }

    fn summarize_calls(&self) -> Metrics {
        let calls = collect_sorted(self.0.lock().entries.iter().map(|entry| to_millis(entry.call)));
        build_metrics([
            ("orders", calls.len() as f64),
            ("schedule_p99_ms", compute_quantile(&calls, 990).unwrap_or(0.0)),
        ])
    }
}

fn collect_sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values
}

/// The smallest value that `per_mille` thousandths of the values do not exceed.
fn compute_quantile(sorted: &[f64], per_mille: usize) -> Option<f64> {
    sorted.get((sorted.len() * per_mille).div_ceil(1000).checked_sub(1)?).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn summarize_lateness_counts_early_unfired_and_duplicate_timers() {
        let delivery_log = DeliveryLog::default();
        let (now, minute) = (SystemTime::now(), Duration::from_mins(1));
        for deadline in [now - minute, now + minute, now] {
            delivery_log.0.lock().entries.push(Entry { deadline, started: None, paid: false, call: Duration::ZERO });
        }
        [0, 0, 1].into_iter().for_each(|index| delivery_log.record_start(index));
        let metrics = delivery_log.summarize_lateness(|_| true);
        assert_eq!(["n", "early", "unfired", "duplicates"].map(|name| metrics[name]), [2.0, 1.0, 1.0, 1.0]);
        assert!(metrics["p99_ms"] >= 60_000.0);
    }
}
