//! The worst-case latency of an in-process store: while its tables grow, and while its largest slots cascade and fire.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use tokio_util::sync::CancellationToken;

use super::drain::DeliveryCounts;
use super::{CallPlan, Run, wait_for_progress};
use crate::job::{Metrics, SkipReason, build_metrics, leak_value, not_applicable};
use crate::orders::{compute_deadline, pick_seeded_duration};
use crate::systems::TimerSystem;

/// Slow enough that a worker keeps up, so lateness means a stall and not a backlog.
const DUE_PER_MS: u64 = 250;
const PROBE_DELAY: Duration = Duration::from_millis(5);
/// A probe's index is this plus its deadline in milliseconds since the start.
const FIRST_PROBE: u64 = 100_000_000_000;

pub async fn measure_stall(run: &'static Run<impl TimerSystem>) -> Result<Metrics> {
    if run.capabilities.shared {
        return not_applicable("stall applies only to in-process backends");
    }
    let lead = run.job.options.lead.unwrap_or(Duration::from_nanos(1_000 * run.n) + Duration::from_secs(1));
    let (start, first_due) = (compute_deadline(Duration::ZERO), compute_deadline(lead));
    let deadline = move |index: u64| match index.checked_sub(FIRST_PROBE) {
        Some(ms) => start + Duration::from_millis(ms),
        None => first_due + pick_seeded_duration(index, 0..run.n.div_ceil(DUE_PER_MS)),
    };
    let (delivery_counts, calls, lateness) = (
        leak_value(DeliveryCounts::new(run.n)),
        leak_value(MaxDuration::default()),
        leak_value(MaxDuration::default()),
    );
    let schedule = move |index| async move {
        let order = run.orders.build_due_at(index, deadline(index));
        let start = Instant::now();
        run.system.schedule(order).await?;
        calls.record_sample(start.elapsed());
        anyhow::Ok(())
    };
    let on_start = move |index| {
        lateness.record_sample(deadline(index).elapsed().unwrap_or_default());
        if index < FIRST_PROBE {
            delivery_counts.record_delivery(index);
        }
    };

    let done = CancellationToken::new();
    let _stop_on_error = done.drop_guard_ref();
    let machine = measure_wakeup_delay(done.clone());
    // Probe timers are due throughout the run, so that a stall is measured even while none of the others is due.
    let probing = done.clone().run_until_cancelled_owned(async move {
        loop {
            let due = compute_deadline(PROBE_DELAY).duration_since(start)?;
            schedule(FIRST_PROBE + due.as_millis() as u64).await?;
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    });
    let measure = async {
        let probing = tokio::spawn(probing);
        let one_caller = CallPlan { callers: 1, step: 1, limit: Duration::MAX };
        let growing = run.call_concurrently(0..run.n, one_caller, move |one| schedule(one.start)).await?.elapsed;
        if SystemTime::now() > first_due {
            return Err(SkipReason::NeedsLead(growing.mul_f64(1.4)).into());
        }
        let (growing_call, growing_late) = (calls.take_ms(), lateness.take_ms());
        let mut handled = delivery_counts.build_progress_counter();
        wait_for_progress(run.n, first_due, async || Ok(handled())).await?;
        done.cancel();
        probing.await?.unwrap_or(anyhow::Ok(()))?;
        let (firing_call, firing_late) = (calls.take_ms(), lateness.take_ms());
        Ok(build_metrics([
            ("n", run.n as f64),
            ("growing_call_ms", growing_call),
            ("growing_late_ms", growing_late),
            ("firing_call_ms", firing_call),
            ("firing_late_ms", firing_late),
            ("max_ms", growing_call.max(growing_late).max(firing_call).max(firing_late)),
            ("machine_ms", machine.take_ms()),
        ]))
    };
    run.run_with_worker(on_start, measure).await
}

/// Measures the longest wake-up delay of an idle thread, which is a lower bound for any timer on this machine.
fn measure_wakeup_delay(done: CancellationToken) -> &'static MaxDuration {
    const SLEEP_INTERVAL: Duration = Duration::from_millis(1);
    let wakeup_delay = leak_value(MaxDuration::default());
    std::thread::spawn(move || {
        while !done.is_cancelled() {
            let start = Instant::now();
            std::thread::sleep(SLEEP_INTERVAL);
            wakeup_delay.record_sample(start.elapsed().saturating_sub(SLEEP_INTERVAL));
        }
    });
    wakeup_delay
}

#[derive(Default)]
struct MaxDuration(AtomicU64);

impl MaxDuration {
    #[inline]
    fn record_sample(&self, duration: Duration) {
        let nanos = duration.as_nanos() as u64;
        if nanos > self.0.load(Relaxed) {
            self.0.fetch_max(nanos, Relaxed);
        }
    }

    fn take_ms(&self) -> f64 {
        self.0.swap(0, Relaxed) as f64 / 1e6
    }
}
