//! `cargo bench`: compares the backends with criterion.

#![allow(missing_docs, reason = "criterion's macros write an undocumented function")]

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use expiry::{Cancelled, ExpiryScheduler, Summary, Timer, Worker};
use expiry_benches::{EmptyStore, OrderFactory};
use expiry_testkit::{try_url, url_variable};
use futures_util::future::try_join_all;
use tokio::runtime::Runtime;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

/// Timers in one iteration.
const TIMER_COUNT: u64 = 1_024;
const CALLER_COUNT: usize = 64;

/// Each backend's feature, whether it is enabled, and its URL unless it needs a server.
const BACKENDS: [(&str, bool, Option<&str>); 8] = [
    ("wheel", true, Some("wheel://")),
    ("delay-queue", true, Some("delay-queue://")),
    ("sqlite", cfg!(feature = "sqlite"), Some(concat!("sqlite://", env!("CARGO_TARGET_TMPDIR"), "/bench.db"))),
    ("postgres", cfg!(feature = "postgres"), None),
    ("mysql", cfg!(feature = "mysql"), None),
    ("redis", cfg!(feature = "redis"), None),
    ("kafka", cfg!(feature = "kafka"), None),
    ("rocketmq", cfg!(feature = "rocketmq"), None),
];

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Schedule,
    ScheduleBatch,
    Cancel,
    Deliver,
}

const GROUPS: [(&str, Operation); 4] = [
    ("schedule", Operation::Schedule),
    ("schedule-batch", Operation::ScheduleBatch),
    ("cancel", Operation::Cancel),
    ("schedule-and-deliver", Operation::Deliver),
];

fn list_available_backends() -> Vec<(&'static str, String)> {
    let url = |(name, is_compiled, url): (&'static str, bool, Option<&str>)| {
        let url = url.map(String::from).or_else(|| try_url(name)).filter(|_| is_compiled);
        match (is_compiled, &url) {
            (false, _) => eprintln!("skipped {name}: add `--features {name}` or `--all-features`"),
            (true, None) => eprintln!("skipped {name}: {} is not set (`cargo xtask services up`)", url_variable(name)),
            (true, Some(_)) => {}
        }
        Some((name, url?))
    };
    BACKENDS.into_iter().filter_map(url).collect()
}

fn compare_backends(criterion: &mut Criterion) {
    let runtime = Runtime::new().expect("cannot start the runtime");
    let backends = list_available_backends();
    for (group_name, operation) in GROUPS {
        let mut group = criterion.benchmark_group(group_name);
        group.throughput(Throughput::Elements(TIMER_COUNT)).sampling_mode(SamplingMode::Flat);
        for (name, url) in &backends {
            if operation == Operation::Cancel && !runtime.block_on(can_cancel(url)).expect("cannot open the store") {
                eprintln!("skipped cancel on {name}: the backend does not support keys");
                continue;
            }
            // Opened at the first sample, so that a benchmark that is filtered out costs nothing.
            let mut fixture = None;
            group.bench_function(BenchmarkId::from_parameter(name), |bencher| {
                let fixture = fixture.get_or_insert_with(|| {
                    runtime.block_on(Fixture::open(url, operation)).expect("cannot open the store")
                });
                bencher.iter_custom(|iterations| {
                    runtime.block_on(fixture.measure_iterations(iterations)).expect("a timed operation failed")
                });
            });
            if let Some(fixture) = fixture {
                runtime.block_on(fixture.close()).expect("cannot close the store");
            }
        }
        group.finish();
    }
}

struct Fixture {
    store: EmptyStore,
    scheduler: Arc<dyn ExpiryScheduler>,
    orders: OrderFactory,
    operation: Operation,
    /// Gains a permit for each handler that runs.
    handled: Arc<Semaphore>,
    worker: Option<JoinHandle<expiry::Result<Summary>>>,
    stop_worker: CancellationToken,
}

impl Fixture {
    async fn open(url: &str, operation: Operation) -> Result<Self> {
        let store = EmptyStore::create(url).await?;
        let scheduler = expiry::connect(store.url()).await?;
        let (handled, stop_worker) = (Arc::new(Semaphore::new(0)), CancellationToken::new());
        let worker = (operation == Operation::Deliver).then(|| {
            let handled = handled.clone();
            let worker = Worker::new(scheduler.clone()).shutdown_on(stop_worker.clone().cancelled_owned());
            tokio::spawn(worker.run(move |_| {
                handled.add_permits(1);
                async { Ok(()) }
            }))
        });
        let orders = OrderFactory::new(OrderFactory::KEY_BYTES, OrderFactory::PAYLOAD_BYTES);
        let fixture = Self { store, scheduler, orders, operation, handled, worker, stop_worker };
        // Warm-up: on Kafka and RocketMQ, a worker takes seconds to join its consumer group.
        fixture.measure_iterations(1).await?;
        Ok(fixture)
    }

    /// Returns the total timed duration. Every iteration starts and ends with no timer pending, where the backend can
    /// cancel.
    async fn measure_iterations(&self, iterations: u64) -> Result<Duration> {
        let mut elapsed = Duration::ZERO;
        for _ in 0..iterations {
            let first = fastrand::u64(..1_000_000) * TIMER_COUNT;
            let indexes = first..first + TIMER_COUNT;
            let build_timer = |index| Timer::from(self.orders.build_far_ahead(index));
            if self.operation == Operation::Cancel {
                self.schedule_many(indexes.clone().map(build_timer)).await?;
            }
            let start = Instant::now();
            match self.operation {
                Operation::Schedule => {
                    call_concurrently(indexes.clone(), async |index| {
                        Ok(self.scheduler.schedule(build_timer(index)).await?)
                    })
                    .await?;
                }
                Operation::ScheduleBatch => self.schedule_many(indexes.clone().map(build_timer)).await?,
                Operation::Cancel => call_concurrently(indexes.clone(), async |index| self.cancel(index).await).await?,
                Operation::Deliver => {
                    let past = SystemTime::now() - Duration::from_secs(1);
                    self.schedule_many(indexes.clone().map(|index| self.orders.build_due_at(index, past).into()))
                        .await?;
                    timeout(Duration::from_mins(1), self.handled.acquire_many(TIMER_COUNT as u32)).await??.forget();
                }
            }
            elapsed += start.elapsed();
            let leaves_timers = matches!(self.operation, Operation::Schedule | Operation::ScheduleBatch);
            if leaves_timers && self.scheduler.capabilities().keyed {
                self.scheduler
                    .cancel_many(indexes.map(|index| self.orders.key(index).as_str().into()).collect())
                    .await?;
            }
        }
        Ok(elapsed)
    }

    async fn schedule_many(&self, timers: impl Iterator<Item = Timer>) -> Result<()> {
        self.scheduler.schedule_many(timers.collect()).await?;
        Ok(())
    }

    async fn cancel(&self, index: u64) -> Result<()> {
        let result = self.scheduler.cancel(&self.orders.key(index)).await?;
        ensure!(
            matches!(result, Cancelled::Prevented | Cancelled::Recorded),
            "cancel returned {result}; expected Prevented or Recorded"
        );
        Ok(())
    }

    async fn close(self) -> Result<()> {
        self.stop_worker.cancel();
        if let Some(worker) = self.worker {
            worker.await??;
        }
        self.scheduler.close().await?;
        self.store.remove().await
    }
}

async fn call_concurrently<T>(indexes: Range<u64>, call: impl AsyncFn(u64) -> Result<T>) -> Result<()> {
    let caller = async |offset| {
        for index in indexes.clone().skip(offset).step_by(CALLER_COUNT) {
            call(index).await?;
        }
        anyhow::Ok(())
    };
    try_join_all((0..CALLER_COUNT).map(caller)).await.map(drop)
}

async fn can_cancel(url: &str) -> Result<bool> {
    let fixture = Fixture::open(url, Operation::ScheduleBatch).await?;
    let keyed = fixture.scheduler.capabilities().keyed;
    fixture.close().await?;
    Ok(keyed)
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_secs(1))
        .measurement_time(Duration::from_secs(2));
    targets = compare_backends
}
criterion_main!(benches);
