//! A topic spread over brokers that come and go.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use expiry_core::backend::CallDeadline;
use expiry_core::{Error, ErrorKind, Result};
use futures_util::FutureExt;
use futures_util::future::select_ok;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use super::cluster::Route;
use super::fan_out::collect_successes;
use super::{Broker, Cluster, Delay, OutgoingMessage, Settings, TopicSpec};

const ROUTE_REFRESH_INTERVAL: Duration = Duration::from_secs(3);
/// Replaces [`ROUTE_REFRESH_INTERVAL`] while no writable broker responds.
const OUTAGE_REFRESH_INTERVAL: Duration = Duration::from_millis(250);
/// How long a send waits for the route's brokers before it also looks for others.
const REROUTE_DELAY: Duration = Duration::from_secs(1);
/// How long a send waits for the name servers to list a topic that it has created.
const TOPIC_REGISTRATION_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a broker stays readable after the name servers stop listing it. It may be running, since a restarted name
/// server lists it only after its next registration, up to a minute later.
const UNLISTED_BROKER_TIMEOUT: Duration = Duration::from_mins(5);

pub const NO_WRITABLE_BROKER: &str = "no RocketMQ broker takes writes to the topic; its `perm` must be 6, and its \
                                      writeQueueNums at most its readQueueNums";

pub struct Topic {
    pub spec: TopicSpec,
    cluster: Arc<Cluster>,
    route_cache: Mutex<RouteCache>,
    send_count: AtomicUsize,
}

struct RouteCache {
    /// The last route that listed a broker, so that a broker that restarts is used before it has registered again.
    route: Arc<Route>,
    refreshed_at: Instant,
    rerouted_at: Instant,
    /// The readable brokers, and when a name server last listed each.
    last_listed: Vec<(Arc<Broker>, Instant)>,
}

impl RouteCache {
    fn new(route: Route, now: Instant) -> Self {
        let last_listed = route.readable.iter().map(|broker| (broker.clone(), now)).collect();
        Self { route: Arc::new(route), refreshed_at: now, rerouted_at: now, last_listed }
    }

    fn replace_route(&mut self, Route { writable, readable }: Route, now: Instant) {
        self.last_listed.retain(|(broker, listed_at)| {
            now < *listed_at + UNLISTED_BROKER_TIMEOUT && readable.iter().all(|listed| listed.name != broker.name)
        });
        self.last_listed.extend(readable.into_iter().map(|broker| (broker, now)));
        let readable = self.last_listed.iter().map(|(broker, _)| broker.clone()).collect();
        self.route = Arc::new(Route { writable, readable });
    }
}

/// Returns `true` to one caller in each `interval`, and records that time in `last_started_at`.
fn begin_if_due(last_started_at: &mut Instant, interval: Duration) -> bool {
    let now = Instant::now();
    let is_due = now > *last_started_at + interval;
    if is_due {
        *last_started_at = now;
    }
    is_due
}

impl Topic {
    /// Finds or creates the topic, and reads the settings of its brokers, of which at least one must respond.
    pub async fn open(cluster: Arc<Cluster>, spec: TopicSpec, deadline: CallDeadline) -> Result<Arc<Self>> {
        let route = match cluster.fetch_route(&spec.name, deadline).await? {
            Some(route) => route,
            None => cluster.ensure_topic(&spec, deadline).await?,
        };
        let connects = route.readable.iter().map(|broker| broker.connect(deadline)).collect();
        collect_successes(connects, deadline).await?;
        let route_cache = Mutex::new(RouteCache::new(route, Instant::now()));
        Ok(Arc::new(Self { spec, cluster, route_cache, send_count: AtomicUsize::new(0) }))
    }

    pub fn get_readable_brokers(self: &Arc<Self>) -> Vec<Arc<Broker>> {
        self.get_route().readable.clone()
    }

    pub fn get_writable_brokers(self: &Arc<Self>) -> Vec<Arc<Broker>> {
        self.get_route().writable.clone()
    }

    /// Returns the cached route, and refreshes an old one in the background.
    fn get_route(self: &Arc<Self>) -> Arc<Route> {
        let (route, needs_refresh) = {
            let mut cache = self.route_cache.lock();
            (cache.route.clone(), begin_if_due(&mut cache.refreshed_at, ROUTE_REFRESH_INTERVAL))
        };
        if needs_refresh && let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let topic = self.clone();
            runtime.spawn(async move { topic.refresh_route(topic.cluster.connector.create_deadline()).await });
        }
        route
    }

    pub async fn refresh_route(&self, deadline: CallDeadline) {
        match self.cluster.fetch_route(&self.spec.name, deadline).await {
            Ok(Some(route)) => self.route_cache.lock().replace_route(route, Instant::now()),
            Ok(None) => {}
            Err(error) => tracing::debug!(topic = self.spec.name, %error, "keeping the last known route"),
        }
    }

    /// Stores `message` on one broker, and tries another only if the first certainly stored nothing.
    ///
    /// A send to a frozen broker ends in `OutcomeUnknown`, so among several brokers only a responsive one is used.
    pub async fn send(
        self: &Arc<Self>,
        message: &OutgoingMessage,
        delay: impl Fn(&Settings) -> Delay,
        deadline: CallDeadline,
    ) -> Result<()> {
        let route = self.get_route();
        let (brokers, first_index) = (&route.writable, self.send_count.fetch_add(1, Relaxed));
        let mut last_error = None;
        for broker in (0..brokers.len()).map(|step| &brokers[first_index.wrapping_add(step) % brokers.len()]) {
            let is_usable = if brokers.len() == 1 { broker.is_connected() } else { broker.check_responsive() };
            if is_usable {
                match broker.send(&self.spec, message, &delay, deadline).await {
                    Err(error) if error.kind() != ErrorKind::OutcomeUnknown => last_error = Some((broker, error)),
                    result => return result,
                }
            }
        }
        let broker = match last_error {
            None => Box::pin(self.find_writable_broker(&route, deadline)).await?,
            Some((failed_broker, error)) => {
                let is_untried =
                    |broker: &&Arc<Broker>| !Arc::ptr_eq(broker, failed_broker) && !broker.check_responsive();
                let untried_brokers: Vec<_> = brokers.iter().filter(is_untried).cloned().collect();
                Box::pin(ping_any_broker(&untried_brokers, deadline)).await.map_err(|_| error)?
            }
        };
        Box::pin(broker.send(&self.spec, message, delay, deadline)).await
    }

    /// Returns the first broker to respond: one of `route`, or one that [`Self::reroute_writes`] finds.
    async fn find_writable_broker(&self, route: &Route, deadline: CallDeadline) -> Result<Arc<Broker>> {
        let mut ping = ping_any_broker(&route.writable, deadline).boxed();
        let early_result = tokio::select! {
            result = &mut ping => Some(result),
            () = sleep(REROUTE_DELAY) => None,
        };
        match early_result {
            Some(Err(error)) if !deadline.remaining_time().is_zero() => {
                self.reroute_writes(deadline).await.map_err(|_| error)
            }
            Some(result) => result,
            None => select_ok([ping, self.reroute_writes(deadline).boxed()]).await.map(|(broker, _)| broker),
        }
    }

    /// Refreshes the route. If it has writable brokers and none responds, creates the topic on the cluster's others.
    ///
    /// That is needed for a topic that was created while those were down.
    async fn reroute_writes(&self, deadline: CallDeadline) -> Result<Arc<Broker>> {
        let needs_refresh = begin_if_due(&mut self.route_cache.lock().rerouted_at, OUTAGE_REFRESH_INTERVAL);
        if needs_refresh {
            self.refresh_route(deadline).await;
        }
        let route = self.route_cache.lock().route.clone();
        let mut ping = ping_any_broker(&route.writable, deadline).boxed();
        if !needs_refresh || route.writable.is_empty() || !self.spec.may_create() {
            return ping.await;
        }
        tokio::select! {
            Ok(broker) = &mut ping => return Ok(broker),
            () = sleep(OUTAGE_REFRESH_INTERVAL) => {}
        }
        self.cluster.ensure_topic(&self.spec, deadline).await?;
        // A broker that already had the topic may have a `perm` that excludes it, so the name servers decide. They
        // learn of a new topic asynchronously.
        let registration_deadline = deadline.expires_at().min(Instant::now() + TOPIC_REGISTRATION_TIMEOUT);
        loop {
            self.refresh_route(deadline).await;
            let route = self.route_cache.lock().route.clone();
            let retry_at = Instant::now() + OUTAGE_REFRESH_INTERVAL;
            if retry_at >= registration_deadline {
                return ping_any_broker(&route.writable, deadline).await;
            }
            tokio::select! {
                Ok(broker) = ping_any_broker(&route.writable, deadline) => return Ok(broker),
                () = sleep_until(retry_at) => {}
            }
        }
    }
}

/// Returns the first of `brokers` to respond.
async fn ping_any_broker(brokers: &[Arc<Broker>], deadline: CallDeadline) -> Result<Arc<Broker>> {
    if brokers.is_empty() {
        return Err(Error::unavailable(NO_WRITABLE_BROKER));
    }
    let mut pings = Vec::new();
    for broker in brokers {
        pings.push(Box::pin(async move { broker.send_ping(deadline).await.map(|()| broker.clone()) }));
    }
    select_ok(pings).await.map(|(broker, _)| broker)
}
