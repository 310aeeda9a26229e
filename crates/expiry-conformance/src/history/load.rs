//! A workload that causes races: clients modify timers near their deadlines, and handlers fail, snooze or run slowly.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use expiry_core::{Deadline, Expired, ExpiryScheduler, HandlerError, HandlerResult, Key, Timer};
use fastrand::Rng;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use super::{Journal, Recorder};
use crate::fixture::ms;

/// The maximum delay that a client requests.
pub const MAX_TIMER_DELAY: Duration = ms(6000);
/// Bounds a client's memory while the store is down.
const MAX_OPEN_ORDERS: usize = 2000;

/// Starts `orders_per_second` simulated orders each second until `stop`, then waits for their calls to finish.
///
/// All clients choose keys from one small range that changes every second, so they also race with each other.
pub async fn run_client(queue: Arc<Recorder>, seed: u64, orders_per_second: u32, stop: impl Future) {
    let mut random = Rng::with_seed(seed);
    let mut orders = JoinSet::new();
    let mut ticks = interval(Duration::from_secs(1) / orders_per_second.max(1));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    let open_orders = async {
        loop {
            ticks.tick().await;
            while let Some(result) = orders.try_join_next() {
                result.expect("no call should panic");
            }
            if orders.len() < MAX_OPEN_ORDERS {
                orders.spawn(
                    SimulatedOrder {
                        queue: queue.clone(),
                        random: random.fork(),
                        key_count: 8 * orders_per_second.max(1),
                    }
                    .run_lifecycle(),
                );
            }
        }
    };
    tokio::select! {
        _ = stop => {}
        () = open_orders => {}
    }
    orders.join_all().await;
}

struct SimulatedOrder {
    queue: Arc<Recorder>,
    random: Rng,
    key_count: u32,
}

impl SimulatedOrder {
    async fn run_lifecycle(mut self) {
        let (queue, is_keyed) = (self.queue.clone(), self.queue.capabilities().keyed);
        let key = self.generate_key();
        let mut delay = self.generate_delay();
        if self.random.u8(..10) == 0 {
            let keys: Vec<_> = (0..self.random.usize(2..12)).map(|_| self.generate_key()).collect();
            let timers = keys.iter().map(|key| self.generate_timer(key, delay)).collect();
            self.await_call(queue.schedule_many(timers)).await;
            if is_keyed && self.random.bool() {
                self.sleep_before_update(delay).await;
                self.await_call(queue.cancel_many(keys)).await;
            }
            return;
        }

        let timer = self.generate_timer(&key, delay);
        self.await_call(queue.schedule(timer)).await;
        for _ in 0..if is_keyed { self.random.u8(..3) } else { 0 } {
            self.sleep_before_update(delay).await;
            delay = self.generate_delay();
            let timer = self.generate_timer(&key, delay);
            match self.random.u8(..10) {
                0..4 => self.await_call(queue.cancel(&key)).await,
                4..7 => self.await_call(queue.schedule(timer)).await,
                7 => self.await_call(queue.schedule(timer.keep_existing())).await,
                _ => self.await_call(queue.reschedule(&key, timer.deadline)).await,
            }
        }
    }

    /// Awaits `call` and discards its result, which the journal records. One call in 30 is dropped if it takes over 0
    /// to 3 ms.
    async fn await_call(&mut self, call: impl Future) {
        match self.random.u8(..30) {
            0 => drop(timeout(ms(self.random.u64(..4)), call).await),
            _ => drop(call.await),
        }
    }

    /// Sleeps until close to the deadline with probability 0.5, and otherwise for a random fraction of `delay`.
    async fn sleep_before_update(&mut self, delay: Duration) {
        let near_deadline = (delay + ms(self.random.u64(..60))).saturating_sub(ms(20));
        sleep(if self.random.bool() { near_deadline } else { delay.mul_f64(self.random.f64()) }).await;
    }

    fn generate_key(&mut self) -> Key {
        let second = self.queue.journal().now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        format!("order:{second}:{}", self.random.u32(..self.key_count)).into()
    }

    fn generate_delay(&mut self) -> Duration {
        match self.random.u8(..10) {
            0 => Duration::ZERO,
            1..3 => MAX_TIMER_DELAY.mul_f64(self.random.f64()),
            _ => Duration::from_micros(self.random.u64(..1_500_000)),
        }
    }

    fn generate_timer(&mut self, key: &Key, delay: Duration) -> Timer {
        let at = Deadline::at(self.queue.journal().now() + delay);
        let deadline = if self.random.bool() { at } else { Deadline::after(delay) };
        Timer::new(key, deadline).payload(self.random.u64(1..1 << 40).to_string())
    }
}

/// A recorded handler that usually succeeds, and sometimes fails, snoozes, runs again or runs longer than `lease`.
pub async fn handle_timer(journal: Arc<Journal>, expired: Expired, lease: Duration) -> HandlerResult {
    // Seeded from the thread-local generator, which a simulation can seed.
    let mut random = Rng::new();
    let handler = async {
        let handler_duration = if random.u8(..100) == 0 { lease.mul_f64(1.2) } else { ms(random.u64(..50)) };
        sleep(handler_duration).await;
        let next_deadline = journal.now() + ms(random.u64(..500));
        match random.u8(..20) {
            0 | 1 => Err("injected handler failure".into()),
            2 => Err(HandlerError::snooze(next_deadline)),
            3 => Err(HandlerError::again(next_deadline)),
            _ => Ok(()),
        }
    };
    journal.record_run(&expired, handler).await
}
