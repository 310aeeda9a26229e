//! The worker and `close` on backends that are slow, deny access or panic.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use expiry_core::backend::{
    Batching, Caller, Operation, Proxy, Store, StoreClaims, StoreConfig, WriteError, create_proxy_handle, open_store,
};
use expiry_core::testing::FailingScheduler;
use expiry_core::{Error, Expired, Finding, Interruption, Timer, Worker, create_lazy_scheduler};
use tokio::time::{Instant, sleep, timeout};

use expiry_core::backend::{Backend, CallDeadline, CommonOptions, QueueHandle, Write, WriteResult, async_trait};
use expiry_core::{
    Capabilities, ClaimRequest, Claims, ExpiryScheduler, ListQuery, Page, Result, Stats, TimerInfo, Token,
};
use parking_lot::Mutex;

use crate::map_backend::{MapBackend, MapQueue, open_map_queue};
use crate::ms;

fn create_due_timers(count: usize) -> Vec<Timer> {
    (0..count).map(|index| Timer::after(format!("key:{index}"), Duration::ZERO)).collect()
}

/// Injects the fault that the name of its queue selects.
#[derive(Debug)]
struct FaultInjector(QueueHandle);

#[async_trait]
impl Proxy for FaultInjector {
    fn target(&self) -> Option<&QueueHandle> {
        Some(&self.0)
    }

    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    async fn resolve_target(&self, operation: Operation, deadline: CallDeadline) -> Result<&QueueHandle> {
        match (self.0.queue_name(), operation) {
            ("claim-timeout", Operation::Claim) => deadline.limit_read("a claim", std::future::pending()).await,
            ("claim-panic", Operation::Claim) => panic!("injected panic"),
            _ => Ok(&self.0),
        }
    }

    async fn open_queue(&self, name: &str) -> Result<Self> {
        Ok(Self(self.0.open_queue(name).await?))
    }
}

async fn open_faulty_queue(name: &str) -> Result<Arc<dyn ExpiryScheduler>> {
    let target = open_map_queue(name).await?.backend().clone();
    let options = target.options().clone();
    Ok(Arc::new(create_proxy_handle(FaultInjector(target), options)))
}

#[derive(Debug, Default)]
struct MapStore {
    queue: Arc<MapQueue>,
    denies_settlements: Arc<AtomicBool>,
    panics_on_settlement: bool,
}

#[async_trait]
impl Store for MapStore {
    fn capabilities(&self) -> Capabilities {
        MapBackend::default().capabilities(&self.queue)
    }

    fn config(&self) -> StoreConfig {
        let batching = Batching { max_writes: 2, max_bytes: 1 << 20, max_in_flight: 1, overlap_at: 1 };
        StoreConfig { poll_interval: ms(100), batching }
    }

    async fn write_batch(
        &self,
        batch: &[Write],
        caller: Caller,
        deadline: CallDeadline,
    ) -> Vec<Result<WriteResult, WriteError>> {
        assert!(!(caller == Caller::Worker && self.panics_on_settlement), "injected panic");
        if caller == Caller::Worker && self.denies_settlements.load(Ordering::SeqCst) {
            return vec![Err(Error::access_denied("injected denial").into()); batch.len()];
        }
        let results = MapBackend::default().write_timers(&self.queue, batch.to_vec(), deadline).await;
        results.into_iter().map(|result| Ok(result?)).collect()
    }

    async fn claim_timers(&self, request: ClaimRequest, _: Token, deadline: CallDeadline) -> Result<StoreClaims> {
        let Claims { timers, store_time, .. } =
            MapBackend::default().claim_timers(&self.queue, request, deadline).await?;
        Ok(StoreClaims { timers, store_time, next_due: None, is_partial: false })
    }

    async fn get_timer(&self, _: &str, _: CallDeadline) -> Result<Option<TimerInfo>> {
        Err(Error::unsupported("get"))
    }

    async fn list_timers(&self, _: &ListQuery, _: CallDeadline) -> Result<Page> {
        Err(Error::unsupported("list"))
    }

    async fn count_timers(&self, _: CallDeadline) -> Result<Stats> {
        Err(Error::unsupported("stats"))
    }

    async fn diagnose_queue(&self, _: CallDeadline) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    async fn open_queue(&self, _: &str, _: CallDeadline) -> Result<Self> {
        Ok(Self::default())
    }
}

#[tokio::test(start_paused = true)]
async fn slow_claim_does_not_hold_timers_claimed_from_another_queue() -> Result<()> {
    let healthy = open_faulty_queue("healthy").await?;
    let unresponsive = healthy.queue("claim-timeout").await?;
    healthy.schedule_many(create_due_timers(1)).await?;
    unresponsive.schedule_many(create_due_timers(1)).await?;
    let (started_at, runs) = (Instant::now(), Arc::new(Mutex::new(Vec::new())));
    let handler_runs = runs.clone();
    let worker = Worker::new(healthy).add_queue(unresponsive).shutdown_on(sleep(ms(9000)));
    let record_run = move |expired: Expired| {
        handler_runs.lock().push((started_at.elapsed(), expired.lateness));
        async { Ok(()) }
    };
    worker.run(record_run).await?;
    let (delay, lateness) = runs.lock()[0];
    assert!(delay < ms(1000), "the handler started after {delay:?}, with a lateness of {lateness:?}");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn denied_settlements_are_retried_in_every_part() -> Result<()> {
    let store = MapStore { denies_settlements: Arc::new(true.into()), ..MapStore::default() };
    let denies_settlements = store.denies_settlements.clone();
    let queue = Arc::new(open_store(store, CommonOptions::default()).await?);
    queue.schedule_many(create_due_timers(10)).await?;
    let restore_access = async move {
        sleep(ms(1000)).await;
        denies_settlements.store(false, Ordering::SeqCst);
    };
    let worker = Worker::new(queue).shutdown_on(restore_access);
    let summary = worker.run_batch(async |batch: Vec<Expired>| Ok(vec![Ok(()); batch.len()])).await?;
    assert_eq!((summary.done, summary.lost_leases), (10, 0));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn handler_is_interrupted_when_renewals_fail_past_the_lease() -> Result<()> {
    let queue = FailingScheduler::new(open_map_queue("default").await?);
    queue.schedule_many(create_due_timers(1)).await?;
    queue.fail_always(Operation::Settle, Error::unavailable("injected outage"));
    let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
    tokio::spawn(Worker::new(queue).concurrency(1).run(move |expired: Expired| {
        let sender = sender.clone();
        async move { Ok(sender.send(expired.wait_for_interruption().await)?) }
    }));
    sleep(ms(14_000)).await;
    assert!(receiver.is_empty(), "the lease of 15 s has not expired yet");
    assert_eq!(timeout(ms(2000), receiver.recv()).await, Ok(Some(Interruption::LeaseLost)));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn panic_in_claim_makes_run_return_an_error() -> Result<()> {
    let run = Worker::new(open_faulty_queue("claim-panic").await?).run_until_idle(async |_| Ok(()));
    assert!(tokio::spawn(run).await.expect("`run` should not panic").is_err());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn panic_in_store_write_makes_run_return_an_error() -> Result<()> {
    let store = MapStore { panics_on_settlement: true, ..MapStore::default() };
    let queue = Arc::new(open_store(store, CommonOptions::default()).await?);
    queue.schedule_many(create_due_timers(1)).await?;
    let run = Worker::new(queue).run_until_idle(async |_| Ok(()));
    assert!(timeout(ms(10_000), run).await.expect("`run_until_idle` should return").is_err());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn close_completes_when_selected_against_the_worker() -> Result<()> {
    let queue = open_map_queue("default").await?;
    tokio::select! {
        biased;
        result = Worker::new(queue.clone()).run(async |_| Ok(())) => drop(result?),
        result = async { sleep(ms(10)).await; queue.close().await } => result?,
    }
    sleep(ms(1000)).await;
    assert!(queue.schedule(Timer::after("key", ms(1))).await.is_err(), "the handle should be closed");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn close_before_first_poll_makes_run_return_ok() -> Result<()> {
    let queue = open_map_queue("default").await?;
    let worker = tokio::spawn(Worker::new(queue.clone()).run(async |_| Ok(())));
    queue.close().await?;
    worker.await.unwrap().map(drop)
}

#[tokio::test(start_paused = true)]
async fn lazy_scheduler_finishes_a_slow_connection() -> Result<()> {
    let capabilities = Capabilities::with_all_flags(ms(1));
    let queue = create_lazy_scheduler(CommonOptions::default(), capabilities, async || {
        sleep(ms(7000)).await;
        open_map_queue("default").await
    });
    for _ in 0..10 {
        let _ = queue.stats().await;
    }
    queue.stats().await.map(drop)
}
