//! Real requests by which `diagnose` tests what a producer and a worker need.

use bytes::Bytes;
use expiry_core::backend::{CallDeadline, Millis};
use expiry_core::{Error, Finding, Result};
use futures_util::future::{join_all, try_join_all};

use crate::envelope::Envelope;
use crate::queue::Queue;
use crate::remoting::NO_WRITABLE_BROKER;

/// The group of the message that tests a send. Workers acknowledge and skip a message of another group, and none can
/// belong to this one, because the `group` option accepts no dot.
const PROBE_GROUP: &str = "expiry.doctor";

pub async fn run_probes(queue: &Queue, deadline: CallDeadline) -> [Finding; 3] {
    let (schedule, claim, dead_letter) =
        tokio::join!(probe_schedule(queue, deadline), probe_claim(queue, deadline), probe_dead_letter(queue, deadline));
    let (topic, dead_topic, group) = (&queue.topic.spec.name, queue.format_dead_topic_name(), &queue.context.group);
    [
        ("schedule", schedule, format!("send to {topic}")),
        ("claim", claim, format!("receive from {topic} as group {group}")),
        ("dead timers", dead_letter, format!("send to {dead_topic}")),
    ]
    .map(|(check, result, action)| match result {
        Ok(()) => Finding::ok(check, format!("this login can {action}")),
        Err(error) => Finding::problem(check, error.to_string(), format!("allow this login to {action}")),
    })
}

/// One broker is enough, because a send that a broker refuses goes to the next.
async fn probe_schedule(queue: &Queue, deadline: CallDeadline) -> Result<()> {
    let timer =
        Envelope { group: Some(PROBE_GROUP.into()), ..Envelope::new(PROBE_GROUP.into(), Bytes::new(), Millis(0)) };
    let (message, brokers) = (timer.encode(), queue.topic.get_writable_brokers());
    let sends: Vec<_> =
        brokers.iter().map(|broker| broker.probe_send(&queue.topic.spec.name, &message, deadline)).collect();
    require_any_success(join_all(sends).await)
}

/// Every broker is needed, because each may hold timers.
async fn probe_claim(queue: &Queue, deadline: CallDeadline) -> Result<()> {
    let brokers = queue.topic.get_readable_brokers();
    let pops: Vec<_> =
        brokers.iter().map(|broker| broker.probe_pop(&queue.topic.spec, &queue.context.group, deadline)).collect();
    try_join_all(pops).await.map(drop)
}

async fn probe_dead_letter(queue: &Queue, deadline: CallDeadline) -> Result<()> {
    let (topic, brokers) = (queue.format_dead_topic_name(), queue.topic.get_readable_brokers());
    let sends: Vec<_> = brokers.iter().map(|broker| broker.probe_send_permission(&topic, deadline)).collect();
    require_any_success(join_all(sends).await)
}

fn require_any_success(results: Vec<Result<()>>) -> Result<()> {
    results.into_iter().reduce(Result::or).unwrap_or_else(|| Err(Error::unavailable(NO_WRITABLE_BROKER)))
}
