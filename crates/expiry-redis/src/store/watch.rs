//! Listens for signals. A signal only triggers a claim, so a lost one delays a timer until the next poll at most.

use std::sync::Arc;
use std::time::Duration;

use expiry_core::backend::{Backoff, Millis, WakeupTimer};
use expiry_core::{Deadline, Error, Finding, Result};
use futures_util::future::{select_all, try_join_all};
use redis::{PushInfo, PushKind, Value, from_redis_value_ref};
use tokio::time::{sleep, timeout};

use super::RedisStore;
use crate::options::Wake;
use crate::scripts::create_command;
use crate::server::{Connection, Master, Node, Settings, remove_duplicates, run_with_timeout};

/// How often a subscription is checked, because one on an unresponsive or former master looks the same as an idle one.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
const INITIAL_RETRY_DELAY: Duration = Duration::from_millis(50);

impl RedisStore {
    pub(super) async fn watch_local_signals(&self, wakeup_timer: &WakeupTimer) {
        let mut signals = self.shared.signals.subscribe();
        wakeup_timer.wake_now();
        loop {
            match signals.recv().await {
                Ok((queue, due)) if queue == self.name => wakeup_timer.schedule_wakeup(Deadline::At(due)),
                Ok(_) => {}
                Err(_lagged) => wakeup_timer.wake_now(),
            }
        }
    }

    pub(super) async fn watch_server_signals(&self, wakeup_timer: &WakeupTimer) {
        if self.shared.options.wake == Wake::DelayQueue {
            return;
        }
        let longest_delay = self.shared.options.poll_interval().clamp(HEARTBEAT_INTERVAL, HEARTBEAT_INTERVAL * 15);
        let (backoff, mut failure_count) = (Backoff::new(INITIAL_RETRY_DELAY, longest_delay), 0u32);
        loop {
            let Err(error) = self.receive_signals(wakeup_timer, &mut failure_count).await;
            failure_count = failure_count.saturating_add(1);
            if failure_count == 1 {
                tracing::warn!(queue = &*self.name, %error, "the subscription failed; polling until it is restored");
            }
            // The resulting claim also makes the router discover a new master.
            wakeup_timer.wake_now();
            sleep(backoff.compute_delay(failure_count)).await;
        }
    }

    /// Checks that a worker can subscribe. The usual cause of failure is an ACL that allows no channels.
    pub(super) async fn check_signals(&self) -> Option<Finding> {
        if self.shared.options.wake == Wake::DelayQueue {
            return None;
        }
        Some(match async { self.subscribe_to_masters(&self.find_shard_masters().await?, |_| {}).await }.await {
            Ok(_) => Finding::ok("signals", "workers can subscribe"),
            Err(error) => Finding::warning(
                "signals",
                format!("workers must rely on polling: {error}"),
                "let the user subscribe to the queue's channels, or use wake=delay-queue",
            ),
        })
    }

    async fn receive_signals(&self, wakeup_timer: &WakeupTimer, failure_count: &mut u32) -> Result<!> {
        let masters = self.find_shard_masters().await?;
        let callback_timer = wakeup_timer.clone();
        let connections =
            self.subscribe_to_masters(&masters, move |due| callback_timer.schedule_wakeup(Deadline::At(due))).await?;
        wakeup_timer.wake_now();
        *failure_count = 0;
        loop {
            let closed = select_all(connections.iter().map(|connection| Box::pin(connection.wait_until_closed())));
            if timeout(HEARTBEAT_INTERVAL, closed).await.is_ok() {
                return Err(Error::unavailable("the subscription's connection closed"));
            }
            let ping = create_command("PING");
            self.run_with_timeout(async {
                Ok(try_join_all(connections.iter().map(|connection| connection.send_request::<Value>(&ping))).await?)
            })
            .await?;
            if !self
                .find_shard_masters()
                .await?
                .iter()
                .zip(&masters)
                .all(|(current, previous)| Arc::ptr_eq(current, previous))
            {
                return Err(Error::unavailable("a shard has moved to another node"));
            }
        }
    }

    /// The master of each shard.
    async fn find_shard_masters(&self) -> Result<Vec<Arc<Master>>> {
        let router = self.get_router()?;
        try_join_all(self.shards.iter().map(|shard| router.find_master(shard.slot))).await
    }

    /// Opens one connection to each master, because keyspace events stay on their node.
    async fn subscribe_to_masters(
        &self,
        masters: &[Arc<Master>],
        on_signal: impl Fn(Millis) + Clone + Send + Sync + 'static,
    ) -> Result<Vec<Connection>> {
        let mut connections = Vec::new();
        for master in remove_duplicates(masters.to_vec()) {
            let node_shards = self.shards.iter().zip(masters).filter(|(_, owner)| Arc::ptr_eq(owner, &master));
            let wake_keys: Vec<String> = node_shards.map(|(shard, _)| shard.wake.clone()).collect();
            let channels = self.run_with_timeout(self.select_channels(&master.node, &wake_keys)).await?;
            let on_signal = on_signal.clone();
            let connection = master
                .node
                .open_dedicated_connection(move |push| parse_signal(&push, &wake_keys).into_iter().for_each(&on_signal))
                .await?;
            self.run_with_timeout(connection.subscribe_to_channels(&channels)).await?;
            connections.push(connection);
        }
        Ok(connections)
    }

    async fn select_channels(&self, node: &Node, wake_keys: &[String]) -> Result<Vec<String>> {
        if self.shared.options.wake == Wake::SortedSet {
            return Ok(wake_keys.to_vec());
        }
        let database = node.info().redis_settings().db();
        let mut channels: Vec<_> = wake_keys.iter().map(|name| format!("__keyspace@{database}__:{name}")).collect();
        // This channel carries every key that expires in the database, so it is only a fallback.
        if Settings::read(node).await?.has_events_enabled('K') != Some(true) {
            channels.push(format!("__keyevent@{database}__:expired"));
        }
        Ok(channels)
    }

    async fn run_with_timeout<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        run_with_timeout(self.shared.timeout / 2, call).await
    }
}

/// The time at which to claim after `push`: the published time, or immediately if a shadow key in `wake_keys` has
/// expired.
fn parse_signal(push: &PushInfo, wake_keys: &[String]) -> Option<Millis> {
    let (PushKind::Message, [Value::BulkString(channel), message]) = (&push.kind, &push.data[..]) else { return None };
    let message: String = from_redis_value_ref(message).ok()?;
    match channel {
        _ if channel.starts_with(b"__keyspace@") => (message == "expired").then_some(Millis(0)),
        _ if channel.starts_with(b"__keyevent@") => wake_keys.contains(&message).then_some(Millis(0)),
        _ => message.parse().ok().map(Millis),
    }
}
