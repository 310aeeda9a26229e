//! The response to `INFO replication`.

/// A server's role and position in the replication stream.
#[derive(Clone, Debug, Default)]
pub struct ReplicationInfo {
    pub is_master: bool,
    /// The number of bytes of the stream that the server has applied.
    pub offset: u64,
    /// The host and port of each replica that has acknowledged the stream within the last two seconds.
    pub online_replicas: Vec<(String, u16)>,
    /// How many replicas have a connection to the server, lagging ones included.
    pub connected_count: usize,
    /// Whether `min-replicas-to-write` is in force. `INFO` shows that even where `CONFIG` is blocked.
    pub requires_replica: bool,
    is_link_up: bool,
    stream_id: String,
    /// The stream that this one continues, after a promotion.
    previous_stream_id: Option<String>,
}

/// How a server that is listed as a replica relates to the master that accepted a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplicaState {
    /// It receives the master's writes, and has applied them up to `offset`.
    Following { offset: u64 },
    /// It, or the server that it follows, has replaced the master.
    Promoted,
    /// It accepts connections but does not respond.
    Stalled,
    /// It is unreachable or not synchronized, or it is the former master and has not been demoted yet.
    Unavailable,
}

impl ReplicationInfo {
    pub fn parse(text: &str) -> Self {
        let mut info = Self::default();
        for (name, value) in text.lines().filter_map(|line| line.split_once(':')) {
            match name {
                "role" => info.is_master = value == "master",
                "master_link_status" => info.is_link_up = value == "up",
                "connected_slaves" => info.connected_count = value.parse().unwrap_or_default(),
                "min_slaves_good_slaves" => info.requires_replica = true,
                "master_repl_offset" => info.offset = value.parse().unwrap_or_default(),
                "master_replid" => info.stream_id = value.to_owned(),
                "master_replid2" if value.contains(|digit| digit != '0') => {
                    info.previous_stream_id = Some(value.into())
                }
                _ if name.starts_with("slave") => info.online_replicas.extend(parse_online_replica(value)),
                _ => {}
            }
        }
        info
    }

    /// Whether this master has replaced another, which Sentinel then lists as a replica before it is one.
    pub fn was_promoted(&self) -> bool {
        self.previous_stream_id.is_some()
    }

    /// The state of `replica` relative to this master.
    pub fn classify_replica(&self, replica: &Self) -> ReplicaState {
        let continues_this_stream = replica.previous_stream_id.as_ref() == Some(&self.stream_id);
        if continues_this_stream || replica.is_master && !self.was_promoted() {
            ReplicaState::Promoted
        } else if replica.is_link_up && replica.stream_id == self.stream_id {
            ReplicaState::Following { offset: replica.offset }
        } else {
            ReplicaState::Unavailable
        }
    }
}

/// `ip=10.0.0.2,port=6379,state=online,offset=14,lag=0`
fn parse_online_replica(fields: &str) -> Option<(String, u16)> {
    let get_field = |name: &str| fields.split(',').find_map(|field| field.strip_prefix(name)?.strip_prefix('='));
    let is_online = get_field("state")? == "online" && get_field("lag")?.parse::<u64>().ok()? <= 1;
    is_online.then_some((get_field("ip")?.to_owned(), get_field("port")?.parse().ok()?))
}
