//! Memory use of the in-process backends.

use std::time::Duration;

use allocation_counter::measure;
use expiry::{Cancelled, Timer, Worker};

use crate::fixture::{IN_PROCESS_URLS, create_backlog};

/// Returns the peak bytes allocated during `workload`, and the bytes still allocated after it, before the queue is
/// dropped.
fn measure_memory(url: &str, workload: impl AsyncFnOnce(&dyn expiry::ExpiryScheduler)) -> (u64, i64) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let queue = runtime.block_on(expiry::connect(url)).unwrap();
    let usage = measure(|| runtime.block_on(workload(&*queue)));
    (usage.bytes_max, usage.bytes_current)
}

fn measure_churn_peak(url: &str, pair_count: usize) -> u64 {
    let churn = async |queue: &dyn expiry::ExpiryScheduler| {
        for n in 0..pair_count {
            queue.schedule(Timer::after(format!("order:{n}"), Duration::from_mins(30))).await.unwrap();
            if let Some(paid) = n.checked_sub(1000) {
                assert_eq!(queue.cancel(&format!("order:{paid}")).await.unwrap(), Cancelled::Prevented);
            }
        }
    };
    measure_memory(url, churn).0
}

fn assert_memory_is_bounded(pair_count: usize) {
    for url in IN_PROCESS_URLS {
        let (baseline_peak, actual_peak) = (measure_churn_peak(url, 20_000), measure_churn_peak(url, pair_count));
        assert!(actual_peak < baseline_peak * 3 / 2, "{url}: {baseline_peak} bytes grew to {actual_peak}");
    }
}

#[test]
fn schedule_and_cancel_keep_memory_bounded() {
    assert_memory_is_bounded(200_000);
}

#[test]
#[ignore = "takes minutes without --release"]
fn ten_million_schedule_cancel_pairs_keep_memory_bounded() {
    assert_memory_is_bounded(10_000_000);
}

#[test]
fn memory_is_freed_after_cancelling_burst() {
    for url in IN_PROCESS_URLS {
        let keys = || (0..200_000).map(|n| format!("coupon:{n}"));
        let (peak, retained) = measure_memory(url, async |queue| {
            for key in keys() {
                queue.schedule(Timer::after(key, Duration::from_mins(1))).await.unwrap();
            }
            for key in keys() {
                queue.cancel(&key).await.unwrap();
            }
        });
        assert!(retained < peak as i64 / 8, "{url}: {retained} of {peak} bytes are still held");
    }
}

#[test]
fn emptied_queues_are_freed_when_closed_or_dropped() {
    let (_, retained) = measure_memory("wheel://", async |root| {
        for index in 0..500 {
            let queue = root.queue(&format!("tenant-{index}")).await.unwrap();
            queue.schedule(Timer::after("order", Duration::from_mins(1))).await.unwrap();
            queue.cancel("order").await.unwrap();
            if index % 2 == 0 {
                queue.close().await.unwrap();
            }
        }
    });
    assert!(retained < 16 * 1024, "{retained} bytes are still held");
}

#[tokio::test]
async fn closed_queue_keeps_its_timers() {
    let root = create_backlog(0).await;
    let queue = root.queue("tenant").await.unwrap();
    queue.schedule(Timer::after("order", Duration::from_mins(1))).await.unwrap();
    queue.close().await.unwrap();
    drop(queue);
    assert_eq!(root.queue("tenant").await.unwrap().stats().await.unwrap().pending, 1);
}

#[test]
fn slow_worker_uses_bounded_memory_with_million_due_timers() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build().unwrap();
    let worker = Worker::new(runtime.block_on(create_backlog(1_000_000)));
    let usage = measure(|| {
        let run = worker.shutdown_on(async { tokio::time::sleep(Duration::from_secs(30)).await }).run(async |_| {
            tokio::time::sleep(Duration::from_secs(1)).await;
            Ok(())
        });
        assert!(runtime.block_on(run).unwrap().done >= 29 * 64);
    });
    assert!(usage.bytes_max < 4 << 20, "{usage:?}");
}
