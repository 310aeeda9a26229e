//! Runs the HTTP server, the workers and the sweeps until shutdown.

use std::time::Duration;

use anyhow::Result;
use expiry::{Sweep, SweepSource, Worker, with_state};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::shop::{Queue, Shop};
use crate::{coupons, meetings, orders};

/// The longest time that a row has no timer after a crash or an outage.
const SWEEP_INTERVAL: Duration = Duration::from_mins(1);
/// How long requests get to finish at shutdown: as long as the workers' handlers.
const REQUEST_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(20);

pub async fn run_service(shop: Shop, listener: TcpListener, shutdown: CancellationToken) -> Result<()> {
    let mut service_tasks = ServiceTasks { tasks: JoinSet::new(), shutdown };

    let worker = service_tasks.build_worker(&shop.timeouts);
    service_tasks.spawn_task(worker.run(with_state(shop.db.clone(), orders::close_if_unpaid)));
    service_tasks.spawn_sweep(&shop.timeouts, orders::build_sweep_source(shop.db.clone()));

    let worker = service_tasks.build_worker(&shop.reminders).discard_if_later_than(meetings::REMINDER_LEAD_TIME);
    service_tasks.spawn_task(worker.run(with_state(shop.db.clone(), meetings::store_reminder)));
    service_tasks.spawn_sweep(&shop.reminders, meetings::build_sweep_source(shop.db.clone()));

    let worker = service_tasks.build_worker(&shop.coupons).concurrency(1);
    service_tasks.spawn_task(worker.run_batch(with_state(shop.db.clone(), coupons::expire_coupons)));
    service_tasks.spawn_sweep(&shop.coupons, coupons::build_sweep_source(shop.db.clone()));

    let routes =
        orders::build_router().merge(meetings::build_router()).merge(coupons::build_router()).with_state(shop.clone());
    let server = axum::serve(listener, routes).with_graceful_shutdown(service_tasks.shutdown.clone().cancelled_owned());
    let shutdown = service_tasks.shutdown.clone();
    service_tasks.spawn_task(async move {
        tokio::select! {
            served = server.into_future() => served,
            () = async { shutdown.cancelled().await; tokio::time::sleep(REQUEST_SHUTDOWN_TIMEOUT).await } => Ok(()),
        }
    });

    let results = service_tasks.tasks.join_all().await;
    for queue in [shop.timeouts, shop.reminders, shop.coupons] {
        queue.0.close().await?;
    }
    shop.db.close().await;
    results.into_iter().collect()
}

/// The service's tasks. If one fails, all stop: a shop whose orders no longer close should not look healthy.
struct ServiceTasks {
    tasks: JoinSet<Result<()>>,
    shutdown: CancellationToken,
}

impl ServiceTasks {
    fn spawn_task<T, E: Into<anyhow::Error>>(&mut self, task: impl Future<Output = Result<T, E>> + Send + 'static) {
        let shutdown_guard = self.shutdown.clone().drop_guard();
        self.tasks.spawn(async move {
            let _shutdown_guard = shutdown_guard;
            task.await.map(drop).map_err(Into::into)
        });
    }

    fn build_worker(&self, queue: &Queue) -> Worker {
        Worker::new(queue.0.clone()).shutdown_on(self.shutdown.clone().cancelled_owned())
    }

    /// Restores missing timers at startup and every `SWEEP_INTERVAL`. Skipped on a backend without keys, where each
    /// pass would duplicate every timer.
    fn spawn_sweep(&mut self, queue: &Queue, rows: impl SweepSource + 'static) {
        if queue.0.capabilities().keyed {
            let sweep = Sweep::new(queue.0.clone(), rows).every(SWEEP_INTERVAL);
            self.spawn_task(sweep.shutdown_on(self.shutdown.clone().cancelled_owned()).run());
        }
    }
}
