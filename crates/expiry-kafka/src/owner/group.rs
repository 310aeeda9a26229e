//! The thread that is a member of the queue's consumer group.
//!
//! The group only distributes partitions. Safety comes from the fence in the state topic, and no offset is committed.

use std::mem::DropGuard;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use expiry_core::{Error, Result};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

use super::group_member::{GroupMember, SharedClients};
use super::group_state::{Condition, GroupState, PartitionStatus};
use super::log_truncator::LogTruncator;
use crate::client::{Appender, BrokerMonitor, Reader, Role, Settings};
use crate::topics::{CHECK_TIMEOUT, TopicStatus, Topics};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A process that claims without a `Worker` leaves the group once timers are due and it has not called for this long.
const INACTIVITY_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a worker checks that the command topic still exists with the same partition count.
const TOPIC_CHECK_INTERVAL: Duration = Duration::from_secs(2);
const FETCH_WAIT_TIMEOUT: Duration = Duration::from_millis(100);
/// The least timeout of an owner's write. It outlasts a failover, which takes 9 s by default: a claim with an unknown
/// outcome would consume an attempt, and delay its timers by a whole lease.
const MIN_WRITE_TIMEOUT: Duration = Duration::from_secs(30);

/// Stays in the group until `group_state` says to leave.
pub(super) fn run_membership(settings: &Settings, topics: Arc<Topics>, group_state: &Arc<GroupState>) {
    let _guard = DropGuard::new((), |()| {
        group_state.report_panic();
        let mut membership = group_state.lock();
        (membership.is_running, membership.condition) = (false, Condition::Loading);
        drop(membership);
        group_state.changed.notify_waiters();
    });
    if let Err(error) = join_group(settings, topics, group_state) {
        group_state.report_failure(error);
    }
}

fn join_group(settings: &Settings, topics: Arc<Topics>, group_state: &Arc<GroupState>) -> Result<()> {
    let clients = Arc::new(SharedClients {
        reader: Reader::new(settings, &topics.group, FETCH_WAIT_TIMEOUT)?,
        // Not the application's producer, whose backlog could delay a lease renewal.
        appender: Appender::new(&settings.with_timeout(settings.timeout.max(MIN_WRITE_TIMEOUT)))?,
        topics,
        group_state: group_state.clone(),
    });
    let topics = &*clients.topics;
    let role = Role::Member { group: &topics.group };
    let consumer: BaseConsumer<GroupMember> = settings.create(role, GroupMember::new(clients.clone()))?;
    consumer.subscribe(&[&topics.commands]).map_err(|error| consumer.context().convert_error(&error))?;

    let (stop_sender, stop_receiver) = mpsc::channel::<()>();
    let [fetcher, probe] = clients.reader.clients();
    let monitored_clients = [fetcher, probe, &clients.appender, consumer.client()];
    let monitor_brokers = move || {
        let mut monitor = BrokerMonitor::new(settings, topics.log_names());
        while stop_receiver.recv_timeout(BrokerMonitor::POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            monitor.poll_brokers(&monitored_clients);
        }
    };
    thread::scope(|scope| {
        let _stop_sender = stop_sender;
        let monitor = thread::Builder::new().name("expiry-monitor".into()).spawn_scoped(scope, monitor_brokers);
        monitor.map_err(|error| Error::unavailable(format_args!("cannot spawn thread expiry-monitor: {error}")))?;
        // A failure is reported before the revocation, which can wait a whole timeout for a write to a deleted topic.
        if let Err(error) = poll_group(settings, &consumer, &clients) {
            group_state.report_failure(error);
        }
        consumer.context().revoke_all_partitions();
        Ok(())
    })
}

/// Returns when the process should leave the group.
fn poll_group(settings: &Settings, consumer: &BaseConsumer<GroupMember>, clients: &SharedClients) -> Result<()> {
    let (SharedClients { reader, appender, topics, group_state }, member) = (clients, consumer.context());
    let mut truncator = LogTruncator::new(settings, topics);
    let (mut last_assigned_at, mut next_topic_check) = (Instant::now(), Instant::now());
    loop {
        if Instant::now() >= next_topic_check {
            TopicStatus::fetch_status(appender, topics, Instant::now() + CHECK_TIMEOUT).check_usable()?;
            next_topic_check = Instant::now() + TOPIC_CHECK_INTERVAL;
        }
        if let Some(Err(error)) = consumer.poll(POLL_INTERVAL) {
            let is_fatal = matches!(error, KafkaError::MessageConsumptionFatal(_));
            let error = member.convert_error(&error);
            if is_fatal || error.is_permanent() {
                return Err(error);
            }
        }
        reader.poll_events();
        let now = Instant::now();
        truncator.poll_deletion(group_state, now);

        let mut membership = group_state.lock();
        if matches!(membership.condition, Condition::Serving) {
            last_assigned_at = now;
        } else if now - last_assigned_at > settings.timeout && member.has_connection_error() {
            membership.condition =
                Condition::Stalled(member.convert_error(&KafkaError::Global(Code::OperationTimedOut)));
        }
        let is_inactive =
            !membership.has_worker && membership.last_call.is_none_or(|call| now - call > INACTIVITY_TIMEOUT);
        membership.should_leave |= is_inactive && membership.partitions.values().any(PartitionStatus::is_claimable);
        if membership.should_leave {
            return Ok(());
        }
    }
}
