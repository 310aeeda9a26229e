//! Detects a command record that its sender's retry stored a second time.

use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};

use crate::format::command::RecordId;

/// A record is forgotten once this many records or bytes follow it. They bound the memory and the cost of a takeover.
pub const MAX_RECENT_RECORDS: i64 = 100_000;
const MAX_RECENT_BYTES: u64 = 16 << 20;
/// Otherwise it is remembered for twice its sender's timeout and this long.
const EXPIRY_DELAY: Duration = Duration::from_secs(15);

/// The sender's id, the sequence number and the value's CRC-32.
type Fingerprint = (u64, u64, [u8; 4]);

struct Entry {
    fingerprint: Fingerprint,
    offset: i64,
    /// [`RecentCommands::read_bytes`] before this record.
    byte_position: u64,
}

/// The fingerprints of the latest records that have a [`RecordId`].
#[derive(Default)]
pub struct RecentCommands {
    fingerprints: HashSet<Fingerprint>,
    /// In offset order.
    entries: VecDeque<Entry>,
    /// The offset after the last record that was read.
    next_offset: i64,
    read_bytes: u64,
    /// The longest timeout of the records that no element of `expiry_times` covers yet.
    longest_timeout: Option<Duration>,
    /// After each time, no sender can resend the records between the previous offset and this one.
    expiry_times: VecDeque<(Instant, i64)>,
    /// The records before the first offset can be forgotten once those before the second one have been read.
    pending_expiry: Option<(i64, i64)>,
}

impl RecentCommands {
    /// The first offset that the next owner must be able to read.
    pub fn first_offset(&self) -> Option<i64> {
        self.entries.front().map(|entry| entry.offset)
    }

    pub fn next_offset(&self) -> i64 {
        self.next_offset
    }

    /// Remembers the record at `offset`. Returns `false` if it is a copy of a recent one.
    pub fn insert(&mut self, offset: i64, key: Option<&[u8]>, value: &[u8]) -> bool {
        let byte_position = self.read_bytes;
        self.remove_oldest(|entry| {
            offset - entry.offset > MAX_RECENT_RECORDS || byte_position - entry.byte_position > MAX_RECENT_BYTES
        });
        (self.next_offset, self.read_bytes) = (offset + 1, byte_position + value.len() as u64);
        // Without an id, two calls can have identical bytes.
        let Some(id) = key.and_then(RecordId::from_bytes) else { return true };
        let fingerprint = (id.sender, id.sequence, value.last_chunk().copied().unwrap_or_default());
        let is_new = self.fingerprints.insert(fingerprint);
        if is_new {
            self.entries.push_back(Entry { fingerprint, offset, byte_position });
            self.longest_timeout = self.longest_timeout.max(Some(id.timeout));
        }
        is_new
    }

    /// Forgets the records from `offset` on, so that they can be applied again.
    pub fn rewind_to(&mut self, offset: i64) {
        while let Some(entry) = self.entries.pop_back_if(|entry| entry.offset >= offset) {
            self.fingerprints.remove(&entry.fingerprint);
            self.read_bytes = entry.byte_position;
        }
        self.next_offset = self.next_offset.min(offset);
    }

    /// Continues at `offset` of a log that was truncated or recreated. The fingerprints stay.
    pub(super) fn reset_position(&mut self, offset: i64) {
        self.entries.iter_mut().for_each(|entry| entry.offset = entry.offset.min(offset));
        self.expiry_times.iter_mut().for_each(|(_, end_offset)| *end_offset = (offset + 1).min(*end_offset));
        (self.next_offset, self.pending_expiry) = (offset, None);
    }

    /// Forgets the records that can no longer be resent, and whose copies have all been read. Call it periodically.
    ///
    /// It compares no clocks of different hosts. `fetch_end_offset` returns the current end of the log, if known.
    pub fn remove_expired(&mut self, now: Instant, fetch_end_offset: impl FnOnce() -> Option<i64>) {
        if let Some(timeout) = self.longest_timeout.take() {
            self.expiry_times.push_back((now + 2 * timeout + EXPIRY_DELAY, self.next_offset));
        }
        if self.pending_expiry.is_none()
            && let Some(&(_, expired_offset)) = self.expiry_times.iter().take_while(|(time, _)| *time <= now).last()
        {
            self.pending_expiry = fetch_end_offset().map(|end_offset| (expired_offset, end_offset));
        }
        if let Some((expired_offset, _)) = self.pending_expiry.take_if(|(_, end)| *end <= self.next_offset) {
            self.remove_oldest(|entry| entry.offset < expired_offset);
            self.fingerprints.shrink_to(2 * self.entries.len());
            self.entries.shrink_to(2 * self.entries.len());
        }
        let first_offset = self.first_offset().unwrap_or(i64::MAX);
        while self.expiry_times.pop_front_if(|(_, end_offset)| *end_offset <= first_offset).is_some() {}
    }

    fn remove_oldest(&mut self, should_remove: impl Fn(&Entry) -> bool) {
        while let Some(entry) = self.entries.pop_front_if(|entry| should_remove(entry)) {
            self.fingerprints.remove(&entry.fingerprint);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(8);

    fn insert_record(recent: &mut RecentCommands, offset: i64, sequence: u64) -> bool {
        recent.insert(offset, Some(&RecordId { sender: 1, sequence, timeout: TIMEOUT }.to_bytes()), b"value")
    }

    #[test]
    fn record_expires_only_after_its_timeout_and_after_log_is_read_to_end() {
        let (mut recent, start) = (RecentCommands::default(), Instant::now());
        let expiry_time = start + 2 * TIMEOUT + EXPIRY_DELAY;
        assert!(insert_record(&mut recent, 0, 0));
        recent.remove_expired(start, || Some(1));
        recent.remove_expired(expiry_time - Duration::from_millis(1), || Some(1));
        recent.remove_expired(expiry_time, || None);
        recent.remove_expired(expiry_time, || Some(3));
        assert!(!insert_record(&mut recent, 1, 0));
        assert!(insert_record(&mut recent, 2, 1));
        recent.remove_expired(expiry_time, || None);
        assert_eq!((recent.first_offset(), recent.fingerprints.len(), recent.expiry_times.len()), (Some(2), 1, 1));
    }

    #[test]
    fn record_count_and_bytes_are_bounded() {
        let mut recent = RecentCommands::default();
        insert_record(&mut recent, 0, 0);
        insert_record(&mut recent, 1, 1);
        assert!(!insert_record(&mut recent, MAX_RECENT_RECORDS + 1, 1));
        assert_eq!(recent.first_offset(), Some(1));

        let mut recent = RecentCommands::default();
        insert_record(&mut recent, 0, 0);
        recent.insert(1, None, &vec![0; MAX_RECENT_BYTES as usize]);
        recent.insert(2, None, b"");
        assert_eq!((recent.first_offset(), recent.fingerprints.len()), (None, 0));
    }

    #[test]
    fn truncation_keeps_only_records_before_rewind_offset() {
        let mut recent = RecentCommands::default();
        insert_record(&mut recent, 10, 0);
        insert_record(&mut recent, 11, 1);
        recent.rewind_to(11);
        recent.reset_position(5);
        assert_eq!(recent.first_offset(), Some(5));
        assert_eq!([insert_record(&mut recent, 10, 0), insert_record(&mut recent, 11, 1)], [false, true]);
    }
}
