//! An owner's writes to the state topic: its takeover, and batches that a later takeover makes void.

use std::time::Duration;

use expiry_core::Error;
use rdkafka::Offset;

use crate::client::{Appender, NewRecord, PartitionError, StoredRecord};
use crate::format::state::{BatchWriter, CommandChecksum, CommandPosition, Header, StateRecord};
use crate::partition_source::PartitionSource;
use crate::partition_state::Batch;
use crate::topics::CHECK_TIMEOUT;

/// The clients that read and write one partition.
#[derive(Clone, Copy)]
pub(super) struct PartitionLogs<'a> {
    pub source: PartitionSource<'a>,
    pub appender: &'a Appender,
}

impl PartitionLogs<'_> {
    /// Stores `record`. While it is unacknowledged, `on_delay` is called periodically with the time since this call.
    pub fn append_record(&self, record: NewRecord<'_>, mut on_delay: impl FnMut(Duration)) -> Result<i64, Error> {
        self.appender.append_record(record, |delay| {
            on_delay(delay);
            delay < self.source.reader.timeout() || !self.source.is_stopped()
        })
    }

    /// Copies an invalid record to the `rejected` topic. A failure is only logged, so that it cannot stop the queue.
    pub fn quarantine_record(&self, record: &StoredRecord<'_>, reason: &'static str) {
        let StoredRecord { topic, partition, offset, key, value, .. } = *record;
        let rejected = &self.source.topics.rejected;
        let origin = format!("{topic}/{partition}/{offset}");
        let headers = &[("expiry.origin", origin.as_bytes()), ("expiry.reason", reason.as_bytes())];
        let copy = NewRecord { topic: rejected, partition: 0, key, value, headers };
        match self.appender.append_record(copy, |delay| delay < self.source.reader.timeout()) {
            Ok(_) => tracing::warn!(topic, partition, offset, "quarantined a record in {rejected}: {reason}"),
            Err(error) => tracing::error!(topic, partition, offset, %error, "dropped a record: {reason}"),
        }
    }
}

pub(super) struct StateWriter<'a> {
    logs: PartitionLogs<'a>,
    /// The offset of the next batch, unless another process writes first.
    next_offset: i64,
}

impl<'a> StateWriter<'a> {
    /// Makes every later batch of every earlier owner void. Returns the writer and its epoch.
    pub fn take_over(logs: PartitionLogs<'a>, on_delay: impl FnMut(Duration)) -> Result<(Self, i64), PartitionError> {
        let PartitionSource { topics, partition, .. } = logs.source;
        let takeover = StateRecord::encode_takeover();
        let epoch = logs.append_record(NewRecord::new(&topics.state, partition, &takeover), on_delay)?;
        Ok((Self { logs, next_offset: epoch + 1 }, epoch))
    }

    pub fn next_offset(&self) -> i64 {
        self.next_offset
    }

    /// Appends `batch`, and returns its offset once it is known not to be void.
    pub fn commit_batch(&mut self, batch: &Batch, on_delay: impl FnMut(Duration)) -> Result<i64, PartitionError> {
        let PartitionSource { topics, partition, .. } = self.logs.source;
        let checksum = batch.header.last_command.map(CommandChecksum::to_bytes);
        let header = checksum.as_ref().map(|checksum| (CommandChecksum::HEADER_NAME, &checksum[..]));
        let record = NewRecord { headers: header.as_slice(), ..NewRecord::new(&topics.state, partition, &batch.value) };
        let offset = self.logs.append_record(record, on_delay)?;
        if offset < self.next_offset {
            if batch.header.epoch.max(batch.header.base) <= offset {
                // Readers accept this batch. An owner that does not compare checksums would continue at its position
                // in the deleted command topic, and skip commands of the new one.
                let header = Header { applied: CommandPosition::default(), ..batch.header };
                let value = BatchWriter::default().finish_record(header);
                self.logs.append_record(NewRecord::new(&topics.state, partition, &value), drop)?;
            }
            return Err(PartitionError::Recreated(Error::outcome_unknown(self.describe_recreation(offset))));
        }
        if offset != self.next_offset {
            self.check_gap(offset).map_err(|error| match error {
                PartitionError::Fenced => PartitionError::Fenced,
                PartitionError::Failed(error) if error.is_permanent() => PartitionError::Failed(error),
                _ => PartitionError::Failed(Error::outcome_unknown(format_args!(
                    "cannot read offsets {}..{offset} of {}, so another worker may own partition {partition}",
                    self.next_offset, topics.state
                ))),
            })?;
        }
        self.next_offset = offset + 1;
        Ok(offset)
    }

    /// Fails if the state topic ends before this owner's last record, as it does after it was recreated. It
    /// succeeds if the broker does not respond; the next claim or commit reports an outage.
    pub fn check_end_offset(&self) -> Result<(), PartitionError> {
        let PartitionSource { reader, topics, partition, .. } = self.logs.source;
        let fetch_end_offset = || reader.fetch_offset(&topics.state, partition, Offset::End, CHECK_TIMEOUT).ok();
        let mut end_offset = fetch_end_offset();
        if end_offset.is_some_and(|offset| offset < self.next_offset) {
            // A stale leader's log is shorter too.
            reader.refresh_offset_leaders(&topics.log_names());
            end_offset = fetch_end_offset();
        }
        match end_offset {
            Some(offset) if offset < self.next_offset => {
                Err(PartitionError::Recreated(Error::unavailable(self.describe_recreation(offset))))
            }
            _ => Ok(()),
        }
    }

    fn describe_recreation(&self, end_offset: i64) -> String {
        let (topic, partition) = (&self.logs.source.topics.state, self.logs.source.partition);
        format!(
            "partition {partition} of {topic} ends at offset {end_offset}, before {}; it was recreated or truncated",
            self.next_offset
        )
    }

    /// Reads what other processes wrote since the last batch, and fails if that includes a takeover.
    fn check_gap(&self, end_offset: i64) -> Result<(), PartitionError> {
        let PartitionSource { reader, topics, partition, stop } = self.logs.source;
        reader.open_cursor(&topics.state, partition, self.next_offset, || {})?.read_to(end_offset, stop, |record| {
            match StateRecord::decode_record(record.value.unwrap_or_default()) {
                Ok(StateRecord::Takeover) => return Err(PartitionError::Fenced),
                Ok(StateRecord::Batch(..)) => {}
                Err(error) => self.logs.quarantine_record(&record, topics.get_quarantine_reason(error)?),
            }
            Ok(())
        })
    }
}
