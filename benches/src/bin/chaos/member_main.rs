//! The entry point of a client or worker process.

use std::io::Read;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use expiry::Worker;
use expiry_conformance::history::{Recorder, load};
use tokio::sync::{mpsc, oneshot};

use crate::cluster::LEASE;
use crate::member::{CONFIG_VARIABLE, MemberConfig, Role, open_journal};
use crate::{clock, idle};

/// Runs this process as a client or worker, or returns `None` if `CONFIG_VARIABLE` is not set.
pub fn run_if_configured() -> Option<Result<()>> {
    let config = std::env::var(CONFIG_VARIABLE).ok()?;
    Some(serde_json::from_str(&config).map_err(Into::into).and_then(run_member))
}

fn run_member(config: MemberConfig) -> Result<()> {
    // A frozen process cannot detect that the driver has exited.
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    clock::set_skew(config.skew_seconds)?;
    let ((stop_sender, stop_receiver), (request_sender, request_receiver)) =
        (oneshot::channel::<()>(), mpsc::unbounded_channel());
    std::thread::spawn(move || {
        while std::io::stdin().read(&mut [0]).is_ok_and(|byte_count| byte_count == 1) {
            let _ = request_sender.send(());
        }
        drop(stop_sender);
    });

    let journal = open_journal(&config.journal)?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    runtime.block_on(async {
        let open_queue = async || {
            let scheduler = expiry::connect(&config.url).await?;
            if !matches!(config.role, Role::FarAheadProducer { .. } | Role::IdleWorker) {
                return Ok(scheduler);
            }
            let idle_queue = scheduler.queue(idle::QUEUE_NAME).await;
            scheduler.close().await.and(idle_queue)
        };
        let scheduler = loop {
            match open_queue().await {
                Err(error) if !error.is_permanent() => tokio::time::sleep(Duration::from_millis(200)).await,
                connected => break connected?,
            }
        };
        let anchor = if config.uses_server_clock { clock::read_unskewed_time } else { SystemTime::now };
        let queue = Recorder::new(scheduler.clone(), journal.clone(), anchor);
        match config.role {
            Role::Client { rate } => load::run_client(queue, config.seed, rate, stop_receiver).await,
            Role::IdleProducer => idle::run_idle_producer(&queue, request_receiver).await?,
            Role::FarAheadProducer { interval, deadline_count } => {
                idle::schedule_far_ahead(&queue, interval, deadline_count).await?
            }
            Role::IdleWorker => {
                let handle = move |expired| {
                    let journal = journal.clone();
                    async move { journal.record_run(&expired, async { Ok(()) }).await }
                };
                Worker::new(queue).lease(LEASE).shutdown_on(stop_receiver).run(handle).await?;
            }
            Role::Worker { lease } | Role::StuckWorker { lease } => {
                let backoff = Duration::from_millis(200);
                let worker = Worker::new(queue).lease(lease).backoff(backoff, 5 * backoff).shutdown_on(stop_receiver);
                let is_stuck = matches!(config.role, Role::StuckWorker { .. });
                let handle = move |expired| {
                    let journal = journal.clone();
                    async move {
                        match is_stuck {
                            true => journal.record_run(&expired, std::future::pending()).await,
                            false => load::handle_timer(journal, expired, lease).await,
                        }
                    }
                };
                worker.run(handle).await?;
            }
        }
        // Flushing is expected to fail while the store is down, and the journal already records the unknown outcomes.
        let _ = scheduler.close().await;
        Ok(())
    })
}
