//! What the scheduler and the worker cost compared with the raw remoting client, which is private to this crate.
//!
//! `cargo test --release -p expiry-rocketmq --lib -- --ignored --nocapture --test-threads 1`

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use expiry_core::backend::{DEFAULT_QUEUE, StoreUrl};
use expiry_core::{Expired, ExpiryScheduler, Timer, Worker};
use expiry_testkit::{Kind, Server};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::Builder;
use crate::queue::Queue;
use crate::remoting::{Delay, MAX_POP_COUNT, OutgoingMessage, PopRequest};

const TIMER_COUNT: usize = 100_000;
const CALLER_COUNT: usize = 64;
const ROUND_COUNT: usize = 7;
const PAYLOAD: [u8; 64] = [b'x'; 64];

fn format_key(index: usize) -> String {
    format!("order:{:012}", index as u64 * 2_654_435_761 % 1_000_000_000_000)
}

/// From 30 to 60 minutes.
fn compute_delay(index: usize) -> Duration {
    Duration::from_millis(1_800_000 + index as u64 * 7919 % 1_800_000)
}

fn build_timer(index: usize, delay: Duration) -> Timer {
    Timer::after(format_key(index), delay).payload(Bytes::from_static(&PAYLOAD))
}

/// Returns the timers per second when `tasks` copies of `task` process [`TIMER_COUNT`] timers together.
async fn measure_rate<F: Future<Output = ()> + Send + 'static>(tasks: usize, task: impl FnMut(usize) -> F) -> f64 {
    let started = Instant::now();
    (0..tasks).map(task).collect::<JoinSet<_>>().join_all().await;
    TIMER_COUNT as f64 / started.elapsed().as_secs_f64()
}

async fn measure_raw_sends(queue: Arc<Queue>) -> f64 {
    measure_rate(CALLER_COUNT, |caller| {
        let (queue, broker) = (queue.clone(), queue.topic.get_readable_brokers().remove(0));
        async move {
            for index in (caller..TIMER_COUNT).step_by(CALLER_COUNT) {
                let message = OutgoingMessage::new([format_key(index).as_bytes(), &PAYLOAD].concat().into());
                broker
                    .send(&queue.topic.spec, &message, |_| Delay::Timer(compute_delay(index)), queue.create_deadline())
                    .await
                    .unwrap();
            }
        }
    })
    .await
}

async fn measure_schedules(scheduler: Arc<dyn ExpiryScheduler>) -> f64 {
    measure_rate(CALLER_COUNT, |caller| {
        let scheduler = scheduler.clone();
        async move {
            for index in (caller..TIMER_COUNT).step_by(CALLER_COUNT) {
                scheduler.schedule(build_timer(index, compute_delay(index))).await.unwrap();
            }
        }
    })
    .await
}

async fn measure_raw_pops(queue: Arc<Queue>, loop_count: usize) -> f64 {
    let popped = Arc::new(AtomicUsize::new(0));
    measure_rate(loop_count, |_| {
        let (queue, broker, popped) = (queue.clone(), queue.topic.get_readable_brokers().remove(0), popped.clone());
        async move {
            let (topic, group) = (&*queue.topic.spec.name, &*queue.context.group);
            while popped.load(Relaxed) < TIMER_COUNT {
                let pop = PopRequest {
                    topic: &queue.topic.spec,
                    group,
                    count: MAX_POP_COUNT,
                    invisible_time: Duration::from_secs(20),
                    poll_timeout: Duration::ZERO,
                };
                let messages = broker.pop(pop).await.unwrap().messages;
                let receipts: Vec<_> = messages.into_iter().map(|(_, receipt)| receipt).collect();
                popped.fetch_add(receipts.len(), Relaxed);
                broker.acknowledge_messages(topic, group, &receipts, queue.create_deadline()).await.unwrap();
            }
        }
    })
    .await
}

async fn measure_drain(scheduler: Arc<dyn ExpiryScheduler>) -> f64 {
    measure_rate(1, |_| {
        let (run_count, all_ran) = (AtomicUsize::new(0), CancellationToken::new());
        let worker = Worker::new(scheduler.clone()).shutdown_on(all_ran.clone().cancelled_owned());
        let run = worker.run(move |_: Expired| {
            if run_count.fetch_add(1, Relaxed) + 1 == TIMER_COUNT {
                all_ran.cancel();
            }
            async { Ok(()) }
        });
        async { assert_eq!(run.await.unwrap().done, TIMER_COUNT as u64) }
    })
    .await
}

/// Prints the median of each variant's runs and the last one's ratio to the best of the others.
///
/// Two rounds warm the broker up. The order rotates, because each run leaves background work on the broker.
async fn compare_variants(variants: &[&str], run: impl AsyncFn(usize, String) -> f64) {
    let mut rates = vec![Vec::new(); variants.len()];
    for round in 0..2 + ROUND_COUNT {
        for variant in (0..variants.len()).map(|step| (round + step) % variants.len()) {
            tokio::time::sleep(Duration::from_millis(500)).await;
            rates[variant].push(run(variant, format!("run-{round}-{variant}")).await);
        }
    }
    let median = |(variant, rates): (&&str, Vec<f64>)| {
        let mut sorted = rates[2..].to_vec();
        sorted.sort_by(f64::total_cmp);
        println!("{variant}: {:.0} a second, the median of {:.0?}", sorted[ROUND_COUNT / 2], &rates[2..]);
        sorted[ROUND_COUNT / 2]
    };
    let mut medians: Vec<_> = variants.iter().zip(rates).map(median).collect();
    println!("{:.2}x", medians.pop().unwrap() / medians.into_iter().fold(0.0, f64::max));
}

fn create_builder(broker: &Server) -> Builder {
    Builder::from_url(StoreUrl::parse(&broker.url()).unwrap()).unwrap()
}

async fn open_raw_queue(builder: Builder) -> Arc<Queue> {
    let context = builder.build_context().unwrap();
    let deadline = context.cluster.connector.create_deadline();
    Queue::open(context, DEFAULT_QUEUE, deadline).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a benchmark"]
async fn compare_schedule_with_raw_sends() {
    let broker = Server::start(Kind::RocketMq).unwrap();
    let run = async |variant, _| match variant {
        0 => measure_raw_sends(open_raw_queue(create_builder(&broker)).await).await,
        _ => measure_schedules(Arc::new(create_builder(&broker).connect().await.unwrap())).await,
    };
    compare_variants(&["raw sends", "schedule"], run).await;
}

/// Every run is a new consumer group on one backlog that is already due, so the worker cannot prefetch early.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "a benchmark"]
async fn compare_drain_with_raw_pops() {
    let broker = Server::start(Kind::RocketMq).unwrap();
    let backlog = (0..TIMER_COUNT).map(|index| build_timer(index, Duration::ZERO)).collect();
    create_builder(&broker).connect().await.unwrap().schedule_many(backlog).await.unwrap();
    let run = async |variant: usize, group: String| match [1, 16, 64].get(variant) {
        Some(loop_count) => {
            measure_raw_pops(open_raw_queue(create_builder(&broker).group(group)).await, *loop_count).await
        }
        None => measure_drain(Arc::new(create_builder(&broker).group(group).connect().await.unwrap())).await,
    };
    compare_variants(&["1 raw loop", "16 raw loops", "64 raw loops", "drain"], run).await;
}
