//! Starts a worker's tasks, and stops them.

use std::mem::DropGuard;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::maybe_done;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::Instrument;

use super::Worker;
use super::claim_buffer::BufferState;
use super::claimed::FinishedTimer;
use super::claimer::Claimer;
use super::context::WorkerContext;
use super::handler::Handler;
use super::handler_slot::HandlerSlot;
use super::lease_renewal::run_lease_renewal;
use super::reporter::{Summary, publish_backlog};
use super::settings::Until;
use super::settler::run_settler;
use crate::backend::WorkerRegistration;
use crate::{Error, Outcome, Result};

/// How long the last outcomes have to reach the store, after the grace.
const FINAL_FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn run_worker<H: Handler>(worker: Worker, handler: H, until: Until) -> Result<Summary> {
    let Worker { queues, mut settings, shutdown, on_dead, was_open } = worker;
    settings.check_limits()?;
    if !H::TAKES_BATCHES {
        settings.batch_size = 1;
    }
    let context = Arc::new(WorkerContext::new(queues, settings, until, on_dead)?);
    let WorkerContext { buffer, queues, slot_leases, .. } = &*context;
    let queue = context.reporters[0].queue();
    let registration = match WorkerRegistration::new(queues, settings.grace.saturating_add(2 * FINAL_FLUSH_TIMEOUT)) {
        Ok(registration) => registration,
        // `close` can be called before a spawned worker is first polled.
        Err(_) if was_open => {
            tracing::info!(queue, "worker stopped: the scheduler was closed");
            return Ok(Summary::default());
        }
        Err(error) => {
            tracing::error!(queue, %error, "worker stopped: cannot claim timers");
            return Err(error);
        }
    };
    let mut has_returned = DropGuard::new(false, |has_returned| {
        if !has_returned {
            tracing::warn!(
                queue,
                "worker stopped: its future was dropped; its timers run again when their leases expire"
            );
        }
    });
    let (mut slots, mut background_tasks) = (spawn_handler_slots(&context, handler), spawn_background_tasks(&context));

    let run_claims = AssertUnwindSafe(Claimer::new(&context).run_claims()).catch_unwind();
    let run_claims = async { run_claims.await.map_err(Error::from_backend_panic)? };
    let mut claimer = pin!(maybe_done(run_claims));
    let run_until_grace_ends = async {
        let result = tokio::select! {
            biased;
            () = shutdown => Ok("shutdown was requested"),
            () = registration.wait_for_close_request() => Ok("the scheduler was closed"),
            () = &mut claimer => claimer.as_mut().output_mut().map_or(Ok(()), |result| result.clone()).map(|()| "no timer is due"),
        };
        buffer.stop_handlers();
        slot_leases.iter().for_each(|slot| slot.notify_shutdown());
        // A claim may still be in flight. Its timers are released, during the grace or after it.
        let _ =
            timeout(settings.grace, claimer.as_mut().then(|()| buffer.wait_until(BufferState::holds_no_lease))).await;
        result
    };
    // After a panic there is no grace, because leases may no longer be renewed.
    let mut result = tokio::select! {
        result = run_until_grace_ends => result,
        error = wait_for_panic(&mut slots) => Err(error),
        error = wait_for_panic(&mut background_tasks) => Err(error),
    };
    buffer.stop_handlers();
    slots.shutdown().await;
    release_interrupted_runs(&context);

    tokio::select! {
        flush = timeout(FINAL_FLUSH_TIMEOUT, claimer.then(|()| buffer.wait_until(BufferState::is_settled))) => {
            if flush.is_err() {
                tracing::warn!(queue, "stopped with outcomes unrecorded; those timers will run again");
            }
        }
        error = wait_for_panic(&mut background_tasks) => result = result.and(Err(error)),
    }
    background_tasks.shutdown().await;
    *has_returned = true;
    match &result {
        Ok(reason) => tracing::info!(queue, "worker stopped: {reason}"),
        Err(error) => tracing::error!(queue, %error, "worker stopped: cannot claim or settle timers"),
    }
    result.map(|_| *context.summary.lock())
}

fn spawn_handler_slots<H: Handler>(context: &Arc<WorkerContext>, handler: H) -> JoinSet<()> {
    let handler = Arc::new(handler);
    let create_task = |leases: &Arc<_>| {
        let slot = HandlerSlot::new(context.clone(), handler.clone(), Arc::clone(leases));
        WorkerRegistration::mark_handler_task(context.queues.clone(), slot.run_handlers()).in_current_span()
    };
    context.slot_leases.iter().map(create_task).collect()
}

fn spawn_background_tasks(context: &Arc<WorkerContext>) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    tasks.spawn(run_settler(context.clone()).in_current_span());
    tasks.spawn(run_lease_renewal(context.clone()).in_current_span());
    if context.until == Until::Shutdown {
        tasks.extend(context.queues.iter().map(|queue| publish_backlog(queue.clone()).in_current_span()));
    }
    tasks
}

async fn wait_for_panic(tasks: &mut JoinSet<()>) -> Error {
    while let Some(result) = tasks.join_next().await {
        if let Err(error) = result {
            return Error::permanently_unavailable(format_args!("a task of the worker failed: {error}"));
        }
    }
    std::future::pending().await
}

/// Releases the timers whose handlers were dropped.
fn release_interrupted_runs(context: &WorkerContext) {
    for slot in &context.slot_leases {
        let leases = std::mem::take(&mut *slot.leases.lock());
        slot.notify_watchers();
        let leases = leases.into_iter().filter(|lease| !lease.is_completed);
        let releases =
            leases.map(|lease| FinishedTimer::new(lease.queue_index, lease.into_settlement(Outcome::RELEASE)));
        context.buffer.push_finished(releases.collect());
    }
}
