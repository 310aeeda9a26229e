//! Workloads that need no worker.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{CallPlan, Run};
use crate::job::{Metrics, build_metrics, not_applicable};
use crate::stores;
use crate::systems::TimerSystem;

/// A slower system stops here and reports a smaller `n`.
const MEASUREMENT_TIMEOUT: Duration = Duration::from_secs(15);
const POSTPONEMENTS: u64 = 10;

fn plan_single_calls(callers: usize) -> CallPlan {
    CallPlan { callers, step: 1, limit: MEASUREMENT_TIMEOUT }
}

pub async fn measure_schedule(run: &'static Run<impl TimerSystem>, callers: usize) -> Result<Metrics> {
    let rate = run
        .call_concurrently(0..run.n, plan_single_calls(callers), |one| {
            run.system.schedule(run.orders.build_far_ahead(one.start))
        })
        .await?;
    run.check_unfinished_count(rate.n).await?;
    Ok(rate.into())
}

pub async fn measure_schedule_batch(run: &'static Run<impl TimerSystem>) -> Result<Metrics> {
    let rate = run.load_within(MEASUREMENT_TIMEOUT, 0..run.n, |index| run.orders.build_far_ahead(index)).await?;
    run.check_unfinished_count(rate.n).await?;
    Ok(rate.into())
}

pub enum Sequence {
    AsScheduled,
    Shuffled,
}

pub async fn measure_cancel(run: &'static Run<impl TimerSystem>, sequence: Sequence) -> Result<Metrics> {
    run.load_timers(0..run.n, |index| run.orders.build_far_ahead(index)).await?;
    let indexes = Vec::from_iter(0..run.n).leak();
    if let Sequence::Shuffled = sequence {
        fastrand::Rng::with_seed(1).shuffle(indexes);
    }
    let indexes = &*indexes;
    let cancel = move |one: std::ops::Range<u64>| async move {
        let key = run.orders.key(indexes[one.start as usize]);
        ensure!(run.system.cancel(&key).await?, "a pending timer was not cancelled");
        Ok(())
    };
    let rate = run.call_concurrently(0..run.n, plan_single_calls(run.callers()), cancel).await?;
    run.check_unfinished_count(run.n - rate.n).await?;
    Ok(rate.into())
}

pub async fn measure_postpone(run: &'static Run<impl TimerSystem>) -> Result<Metrics> {
    let keys = run.n.div_ceil(POSTPONEMENTS);
    run.load_timers(0..keys, |index| run.orders.build_far_ahead(index)).await?;
    let postpone = move |call: std::ops::Range<u64>| {
        let mut order = run.orders.build_far_ahead(call.start % keys);
        order.deadline += Duration::from_mins(1 + call.start / keys);
        run.system.postpone_timer(order)
    };
    let rate = run.call_concurrently(0..run.n, plan_single_calls(run.callers()), postpone).await?;
    run.check_unfinished_count(keys).await?;
    Ok(rate.into())
}

pub async fn measure_size(run: &'static Run<impl TimerSystem>) -> Result<Metrics> {
    let Some(before) = stores::measure_bytes(&run.job.url).await? else {
        return not_applicable("the driver cannot measure the size of this store");
    };
    run.load_timers(0..run.n, |index| run.orders.build_far_ahead(index)).await?;
    let after = stores::measure_bytes(&run.job.url).await?.context("the store no longer reports its size")?;
    run.check_unfinished_count(run.n).await?;
    Ok(build_metrics([("n", run.n as f64), ("bytes", (after - before) as f64 / run.n as f64)]))
}
