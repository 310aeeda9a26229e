//! The name servers, and the brokers that they know.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::future::ready;
use std::sync::{Arc, Weak};

use expiry_core::backend::CallDeadline;
use expiry_core::{Error, Result};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::endpoint::Endpoint;
use super::fan_out::collect_successes;
use super::frame::Request;
use super::route::{self, BrokerGroup, ClusterInfo, TopicRoute};
use super::{Broker, Connector, TopicSpec, request_code, response_code};

pub struct Cluster {
    pub connector: Arc<Connector>,
    /// Where topics are created, if the name servers know several clusters.
    name: Option<String>,
    name_servers: Vec<Endpoint>,
    brokers: Mutex<HashMap<String, Weak<Broker>>>,
}

/// The brokers of one topic.
pub struct Route {
    pub writable: Vec<Arc<Broker>>,
    pub readable: Vec<Arc<Broker>>,
}

impl Cluster {
    pub fn new(name_servers: &[String], name: Option<String>, connector: Connector) -> Self {
        let connector = Arc::new(connector);
        let endpoint = |address: &String| Endpoint::new("name server", address.clone(), connector.clone());
        let name_servers = name_servers.iter().map(endpoint).collect();
        Self { connector, name, name_servers, brokers: Mutex::default() }
    }

    /// Returns `None` if no name server lists a live broker with `topic`.
    pub(super) async fn fetch_route(&self, topic: &str, deadline: CallDeadline) -> Result<Option<Route>> {
        let routes =
            self.query_name_servers(|| Request::new(request_code::ROUTE).field("topic", topic), deadline).await?;
        let route = routes.into_iter().reduce(TopicRoute::merge).map(|route| Route {
            writable: self.resolve_masters(route.writable()),
            readable: self.resolve_masters(route.readable()),
        });
        Ok(route.filter(|route| !route.readable.is_empty()))
    }

    /// Finds or creates `topic` on every broker that responds.
    pub(super) async fn ensure_topic(&self, topic: &TopicSpec, deadline: CallDeadline) -> Result<Route> {
        let infos: Vec<ClusterInfo> =
            self.query_name_servers(|| Request::new(request_code::CLUSTER_INFO), deadline).await?;
        let groups: BTreeMap<_, _> = infos.into_iter().flat_map(|info| info.broker_addr_table).collect();
        let clusters: BTreeSet<_> = groups.values().map(|group| &group.cluster).collect();
        let is_ambiguous = clusters.len() > 1 && topic.may_create();
        if self.name.as_ref().map_or(is_ambiguous, |name| !clusters.is_empty() && !clusters.contains(name)) {
            return Err(Error::invalid_input(format_args!(
                "topic {} does not exist; set the `cluster` option to one of {clusters:?}",
                topic.name
            )));
        }
        let is_selected = |group: &&BrokerGroup| self.name.as_ref().is_none_or(|name| *name == group.cluster);
        let brokers = self.resolve_masters(groups.values().filter(is_selected));
        if brokers.is_empty() {
            return Err(Error::unavailable("the RocketMQ name server knows no broker; check that one is running"));
        }
        let ensure_on_broker =
            |broker: Arc<Broker>| async move { broker.ensure_topic(topic, deadline).await.map(|()| broker) };
        let requests = brokers.into_iter().map(ensure_on_broker).collect();
        let brokers = collect_successes(requests, deadline).await?;
        Ok(Route { writable: brokers.clone(), readable: brokers })
    }

    /// Queries all name servers, because one that has restarted lists only the brokers that have registered since.
    async fn query_name_servers<T: DeserializeOwned>(
        &self,
        build_request: impl Fn() -> Request,
        deadline: CallDeadline,
    ) -> Result<Vec<T>> {
        let queries =
            self.name_servers.iter().map(|server| query_name_server(server, build_request(), deadline)).collect();
        Ok(collect_successes(queries, deadline).await?.into_iter().flatten().collect())
    }

    /// Topics share a broker's connection. A broker that moves to another address counts as a new one.
    fn resolve_masters<'a>(&self, groups: impl Iterator<Item = &'a BrokerGroup>) -> Vec<Arc<Broker>> {
        let mut known_brokers = self.brokers.lock();
        known_brokers.retain(|_, broker| broker.strong_count() > 0);
        let resolve_master = |group: &BrokerGroup| {
            let (name, address) = (&group.broker_name, group.master()?);
            let existing = known_brokers.get(name).and_then(Weak::upgrade).filter(|broker| broker.address() == address);
            let broker = existing.unwrap_or_else(|| Arc::new(Broker::new(name, address, self.connector.clone())));
            known_brokers.insert(name.clone(), Arc::downgrade(&broker));
            Some(broker)
        };
        groups.filter_map(resolve_master).collect()
    }
}

async fn query_name_server<T: DeserializeOwned>(
    server: &Endpoint,
    request: Request,
    deadline: CallDeadline,
) -> Result<Option<T>> {
    let response = server.ensure_connection(deadline, |_| ready(Ok(()))).await?.send_request(request, deadline).await?;
    let peer = &server.peer;
    match response.code {
        response_code::OK => route::parse(&response.body)
            .map(Some)
            .map_err(|_| Error::unavailable(format_args!("{peer} sent a malformed response"))),
        response_code::NO_TOPIC => Ok(None),
        response_code::NO_PERMISSION => {
            Err(Error::access_denied(format_args!("{peer} responded: {}", response.format_remark())))
        }
        response_code::UNSUPPORTED_REQUEST => Err(Error::invalid_input(format_args!(
            "{} is not a RocketMQ name server; give the name server's address, not a broker's or a proxy's",
            server.address
        ))),
        _ => Err(Error::unavailable(format_args!("{peer} responded: {}", response.format_remark()))),
    }
}
