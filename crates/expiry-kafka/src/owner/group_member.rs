//! Starts and stops a thread for each partition that the consumer group assigns to this process.

use std::collections::HashMap;
use std::mem::DropGuard;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;

use expiry_core::{Error, Result};
use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::KafkaError;
use rdkafka::{ClientContext, TopicPartitionList};

use super::group_state::{Condition, GroupState, PartitionStatus};
use super::partition_session::run_partition;
use super::request::Request;
use super::state_writer::PartitionLogs;
use crate::client::{Appender, LastClientError, Reader};
use crate::partition_source::PartitionSource;
use crate::topics::Topics;

/// What the partitions' threads share.
pub(super) struct SharedClients {
    pub reader: Reader,
    pub appender: Appender,
    pub topics: Arc<Topics>,
    pub group_state: Arc<GroupState>,
}

#[derive(Default)]
struct ThreadFlags {
    stop: AtomicBool,
    /// The group session was lost, and no new assignment has arrived.
    is_unassigned: AtomicBool,
}

type PartitionThread = (Arc<ThreadFlags>, JoinHandle<()>);

/// The context of the consumer that is a member of the group.
pub(super) struct GroupMember {
    clients: Arc<SharedClients>,
    threads: Mutex<HashMap<i32, PartitionThread>>,
    last_error: LastClientError,
}

impl GroupMember {
    pub fn new(clients: Arc<SharedClients>) -> Self {
        Self { clients, threads: Mutex::default(), last_error: LastClientError::default() }
    }

    pub fn convert_error(&self, error: &KafkaError) -> Error {
        self.last_error.convert_error(format_args!("cannot join group {}", self.clients.topics.group), error)
    }

    pub fn has_connection_error(&self) -> bool {
        self.last_error.get_cause().is_some()
    }

    pub fn revoke_all_partitions(&self) {
        self.revoke_partitions(|_, _| true);
    }

    fn assign_partitions(&self, partitions: &[i32]) -> Result<()> {
        let SharedClients { topics, group_state, .. } = &*self.clients;
        self.revoke_partitions(|partition, flags| flags.is_unassigned.load(SeqCst) && !partitions.contains(&partition));
        let mut membership = group_state.lock();
        if membership.should_leave {
            return Ok(());
        }
        // Partitions that were added since `connect` hold no keys of this handle's partition count.
        for &partition in partitions.iter().filter(|&&partition| partition < topics.partitions as i32) {
            let mut threads = self.threads.lock();
            if let Some((flags, _)) = threads.get(&partition) {
                flags.is_unassigned.store(false, SeqCst);
                continue;
            }
            threads.insert(partition, self.spawn_partition_thread(partition)?);
            membership.partitions.insert(partition, PartitionStatus::default());
        }
        membership.condition = Condition::Serving;
        drop(membership);
        group_state.changed.notify_waiters();
        Ok(())
    }

    fn spawn_partition_thread(&self, partition: i32) -> Result<PartitionThread> {
        let flags = Arc::new(ThreadFlags::default());
        let (clients, thread_flags) = (self.clients.clone(), flags.clone());
        let thread = crate::spawn_thread(format!("expiry-kafka-{partition}"), move || {
            let SharedClients { reader, appender, topics, group_state } = &*clients;
            let _guard = DropGuard::new((), |()| group_state.report_panic());
            let source = PartitionSource { reader, topics, partition, stop: &thread_flags.stop };
            run_partition(PartitionLogs { source, appender }, group_state, &thread_flags.is_unassigned);
        })?;
        Ok((flags, thread))
    }

    /// Waits only for requests in flight. Running handlers keep their leases, and settle through the command topic.
    fn revoke_partitions(&self, predicate: impl Fn(i32, &ThreadFlags) -> bool) {
        let revoked =
            Vec::from_iter(self.threads.lock().extract_if(|&partition, (flags, _)| predicate(partition, flags)));
        for (partition, (flags, _)) in &revoked {
            flags.stop.store(true, SeqCst);
            let status = self.clients.group_state.lock().partitions.remove(partition);
            if let Some(inbox) = status.and_then(|status| status.inbox) {
                let _ = inbox.send(Request::Wake);
            }
        }
        revoked.into_iter().for_each(|(_, (_, thread))| drop(thread.join()));
    }
}

impl ClientContext for GroupMember {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.last_error.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.last_error.error(error, reason);
    }
}

impl ConsumerContext for GroupMember {
    fn pre_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        let Rebalance::Revoke(list) = rebalance else { return };
        // An assignment always follows, even if it is empty.
        self.clients.group_state.lock().condition = Condition::Loading;
        let partitions = list_partitions(list);
        if consumer.assignment_lost() {
            // After a coordinator's failover, rejoining can take another session timeout. The fence makes it safe to
            // serve these partitions until the next assignment, or until another process takes them over.
            let threads = self.threads.lock();
            let lost_threads = partitions.iter().filter_map(|partition| threads.get(partition));
            lost_threads.for_each(|(flags, _)| flags.is_unassigned.store(true, SeqCst));
        } else {
            self.revoke_partitions(|partition, _| partitions.contains(&partition));
        }
    }

    fn post_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        let Rebalance::Assign(list) = rebalance else { return };
        // The shared reader fetches the commands. If the pause fails, the group's thread discards what arrives.
        let _ = consumer.pause(list);
        if let Err(error) = self.assign_partitions(&list_partitions(list)) {
            self.clients.group_state.report_failure(error);
        }
    }
}

fn list_partitions(list: &TopicPartitionList) -> Vec<i32> {
    if list.count() == 0 { Vec::new() } else { list.elements().iter().map(|entry| entry.partition()).collect() }
}
