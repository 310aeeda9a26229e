//! Deletes the records that this process's partitions no longer need.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use rdkafka::admin::{AdminClient, AdminOptions};
use rdkafka::error::KafkaResult;
use rdkafka::{Offset, TopicPartitionList};

use super::group_state::{Checkpoint, GroupState, Membership};
use crate::client::{BackgroundDrop, LastClientError, Role, Settings};
use crate::topics::Topics;

const REQUEST_INTERVAL: Duration = Duration::from_millis(200);
/// The oldest header whose offsets are used. In a topic that was recreated since, they would delete new timers.
const MAX_HEADER_AGE: Duration = Duration::from_millis(400);
const RETRY_DELAY: Duration = Duration::from_secs(30);

/// For a topic and a partition, the first offset to keep.
type StartOffsets<'a> = HashMap<(&'a str, i32), i64>;
type DeletionError = Box<dyn std::error::Error>;

pub(super) struct LogTruncator<'a> {
    settings: &'a Settings,
    topics: &'a Topics,
    /// Dropped after a failure, with its cached leaders and the error events that nothing can read from it.
    admin: Option<BackgroundDrop<AdminClient<LastClientError>>>,
    request: Option<(BoxFuture<'static, KafkaResult<TopicPartitionList>>, StartOffsets<'a>)>,
    completed: StartOffsets<'a>,
    next_request_time: Option<Instant>,
}

impl<'a> LogTruncator<'a> {
    pub fn new(settings: &'a Settings, topics: &'a Topics) -> Self {
        Self { settings, topics, admin: None, request: None, completed: StartOffsets::new(), next_request_time: None }
    }

    /// Handles the response to the last request, and sends the next one if it is due. It does not block.
    pub fn poll_deletion(&mut self, group_state: &GroupState, now: Instant) {
        if let Err(error) = self.poll_response().and_then(|()| self.send_request(group_state, now)) {
            let queue = &self.topics.queue;
            tracing::warn!(queue, %error, "cannot delete obsolete records, which needs the Delete permission; retrying in {RETRY_DELAY:?}");
            (self.admin, self.next_request_time) = (None, Some(now + RETRY_DELAY));
        }
    }

    fn poll_response(&mut self) -> Result<(), DeletionError> {
        let Some(response) = self.request.as_mut().and_then(|(request, _)| request.now_or_never()) else {
            return Ok(());
        };
        let offsets = self.request.take().map(|(_, offsets)| offsets);
        response?.elements().iter().try_for_each(|partition| partition.error())?;
        self.completed.extend(offsets.into_iter().flatten());
        Ok(())
    }

    fn send_request(&mut self, group_state: &GroupState, now: Instant) -> Result<(), DeletionError> {
        if self.request.is_some() || self.next_request_time.is_some_and(|time| now < time) {
            return Ok(());
        }
        self.next_request_time = Some(now + REQUEST_INTERVAL);
        let mut offsets = select_start_offsets(&group_state.lock(), self.topics.log_names(), now);
        // An offset decreases after a log was truncated.
        offsets.retain(|partition, offset| *offset != self.completed.get(partition).copied().unwrap_or(0));
        if offsets.is_empty() {
            return Ok(());
        }
        let mut list = TopicPartitionList::new();
        for (&(topic, partition), &offset) in &offsets {
            list.add_partition_offset(topic, partition, Offset::Offset(offset))?;
        }
        let admin = match &self.admin {
            Some(admin) => admin,
            None => {
                self.admin.insert(BackgroundDrop::new(self.settings.create(Role::Admin, LastClientError::default())?))
            }
        };
        let options = AdminOptions::new().request_timeout(Some(self.settings.timeout));
        self.request = Some((admin.delete_records(&list, &options).boxed(), offsets));
        Ok(())
    }
}

fn select_start_offsets<'a>(
    membership: &Membership,
    [commands, state]: [&'a str; 2],
    now: Instant,
) -> StartOffsets<'a> {
    let mut offsets = StartOffsets::new();
    for (&partition, status) in membership.partitions.iter().filter(|(_, status)| status.is_serving()) {
        if let Some(Checkpoint { header, first_recent_offset, verified_at }) = status.checkpoint
            && now - verified_at < MAX_HEADER_AGE
        {
            // The last applied command stays, so that its checksum can be compared.
            let command_offset = header.last_command.map_or(header.applied.offset, |command| command.offset);
            let command_offset = command_offset.min(first_recent_offset.unwrap_or(i64::MAX));
            offsets.extend([((commands, partition), command_offset), ((state, partition), header.base)]);
        }
    }
    offsets
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::state::{CommandChecksum, CommandPosition, Header};
    use crate::owner::group_state::{Condition, PartitionStatus};

    #[test]
    fn start_offsets_keep_last_and_recent_commands_and_ignore_old_header() {
        let last_command = Some(CommandChecksum::new(6, b"command"));
        let header = Header { base: 3, applied: CommandPosition::start_of(7), last_command, ..Header::default() };
        let (mut membership, verified_at) = (Membership::default(), Instant::now());
        let checkpoint = Some(Checkpoint { header, first_recent_offset: None, verified_at });
        membership
            .partitions
            .insert(1, PartitionStatus { condition: Condition::Serving, checkpoint, ..Default::default() });

        let select_offsets = |now| select_start_offsets(&membership, ["commands", "state"], now);
        assert_eq!(select_offsets(verified_at), [(("commands", 1), 6), (("state", 1), 3)].into());
        assert_eq!(select_offsets(verified_at + MAX_HEADER_AGE), [].into());

        let checkpoint = Checkpoint { header, first_recent_offset: Some(2), verified_at };
        membership.partitions.get_mut(&1).unwrap().checkpoint = Some(checkpoint);
        assert_eq!(select_start_offsets(&membership, ["commands", "state"], verified_at)[&("commands", 1)], 2);
    }
}
