//! The read-only calls: `get`, `list`, `stats` and `diagnose`.

use std::time::Duration;

use expiry_core::backend::{CallDeadline, Millis};
use expiry_core::{Error, Finding, Key, ListQuery, Page, Result, Severity, State, Stats, TimerInfo};
use futures_util::future::try_join_all;

use super::cursor::{Cursor, IndexPosition, create_cursor_error};
use super::{RedisStore, decode_server_time};
use crate::layout::{Shard, get_shard_index};
use crate::record::{decode_key, decode_record};
use crate::scripts::{self, create_command};
use crate::server::{ConnectionRole, Settings};

/// The maximum number of records that one script reads. Payloads can be large, and a script blocks the server.
const READ_BATCH_SIZE: usize = 32;
/// A page ends early after this many requests or payload bytes, so that a rare match cannot make it time out.
const MAX_PAGE_REQUESTS: usize = 400;
const MAX_PAGE_BYTES: usize = 16 << 20;

type HashValues = Vec<Option<Vec<u8>>>;

impl RedisStore {
    pub(super) async fn read_timer(&self, key: &str, deadline: CallDeadline) -> Result<Option<TimerInfo>> {
        let shard = &self.shards[get_shard_index(key, self.shards.len())];
        self.read_timers(shard, &mut vec![key.into()], 1, 0, deadline).await?.pop().transpose()
    }

    pub(super) async fn list_page(&self, query: &ListQuery, deadline: CallDeadline) -> Result<Page> {
        let create_start_cursor = |shard| Cursor { shard, scan: Some(0), ..Cursor::default() };
        let mut cursor = query.cursor.as_deref().map_or(Ok(create_start_cursor(0)), str::parse)?;
        if query.cursor.is_none() {
            self.check_description(deadline).await?;
        }
        let (mut timers, mut bytes) = (Vec::new(), 0);
        let page_deadline = deadline.shorten_for_step();
        for _ in 0..MAX_PAGE_REQUESTS {
            let shard = self.shards.get(cursor.shard).ok_or_else(create_cursor_error)?;
            let capacity = query.limit - timers.len();
            if !cursor.pending_keys.is_empty() {
                for timer in self
                    .read_with_retry(shard, &mut cursor.pending_keys, capacity.min(READ_BATCH_SIZE), deadline)
                    .await?
                {
                    match timer {
                        Ok(timer) if query.is_match(&timer.key, timer.state) => {
                            bytes += timer.payload.len();
                            timers.push(timer);
                        }
                        Ok(_) => {}
                        Err(error) => {
                            tracing::warn!(queue = &*self.name, %error, "omitted an unreadable record from the listing")
                        }
                    }
                }
            } else if let (Some(score), Some(State::Dead)) = (cursor.scan, query.state) {
                let position = (score, std::mem::take(&mut cursor.last_key));
                let (next_position, keys) = self.scan_dead(shard, position, query, capacity, deadline).await?;
                let (score, last_key) = next_position.unzip();
                (cursor.scan, cursor.last_key, cursor.pending_keys) = (score, last_key.unwrap_or_default(), keys);
            } else if let Some(scan) = cursor.scan {
                (cursor.scan, cursor.pending_keys) = self.scan_keys(shard, scan, query, capacity, deadline).await?;
            }
            if cursor.pending_keys.is_empty() && cursor.scan.is_none() {
                if cursor.shard + 1 == self.shards.len() {
                    return Ok(Page::new(timers, None));
                }
                cursor = create_start_cursor(cursor.shard + 1);
            }
            if timers.len() == query.limit || bytes >= MAX_PAGE_BYTES || page_deadline.remaining_time().is_zero() {
                break;
            }
        }
        Ok(Page::new(timers, Some(cursor.to_string())))
    }

    /// The keys of the next dead timers that may match. They are contiguous in the index, so no other timer is visited.
    async fn scan_dead(
        &self,
        shard: &Shard,
        position: IndexPosition,
        query: &ListQuery,
        capacity: usize,
        deadline: CallDeadline,
    ) -> Result<(Option<IndexPosition>, Vec<Key>)> {
        let request = scripts::LIST_DEAD
            .create_request(&shard.script_keys())
            .arg(position)
            .arg((capacity.clamp(16, 256), &query.prefix));
        let (next_position, keys): (_, Vec<Vec<u8>>) = self.send_request(shard, request, deadline).await?;
        Ok((next_position, keys.iter().filter_map(|key| decode_key(key)).collect()))
    }

    /// [`Self::read_timers`] within the response limit, which is lowered if the server drops the response.
    async fn read_with_retry(
        &self,
        shard: &Shard,
        keys: &mut Vec<Key>,
        max_count: usize,
        deadline: CallDeadline,
    ) -> Result<Vec<Result<TimerInfo>>> {
        let max_bytes = self.response_limit.max_bytes();
        match self.read_timers(shard, keys, max_count, max_bytes, deadline).await {
            Err(error) if !error.is_permanent() && max_bytes > 0 => {
                let timers = self.read_timers(shard, keys, 1, 0, deadline).await?;
                self.response_limit.reduce_below(max_bytes);
                Ok(timers)
            }
            result => result,
        }
    }

    /// Runs one `HSCAN` or `ZSCAN` step, and returns the next scan cursor and the keys that may match `query`.
    async fn scan_keys(
        &self,
        shard: &Shard,
        scan_cursor: u64,
        query: &ListQuery,
        capacity: usize,
        deadline: CallDeadline,
    ) -> Result<(Option<u64>, Vec<Key>)> {
        let request = match query.state {
            // These always have a state, and few other timers do.
            Some(State::Running | State::Dead) => create_command("HSCAN").arg(&shard.states),
            _ => create_command("ZSCAN").arg(&shard.index),
        };
        let pattern: String =
            query.prefix.chars().flat_map(|c| ['\\', c].into_iter().skip((!c.is_ascii()).into())).collect();
        let request = request.arg((scan_cursor, "MATCH", pattern + "*", "COUNT", capacity.clamp(16, 256)));
        let (next, entries): (u64, Vec<Vec<u8>>) = self.send_request(shard, request, deadline).await?;
        Ok(((next != 0).then_some(next), entries.iter().step_by(2).filter_map(|key| decode_key(key)).collect()))
    }

    /// Reads up to `max_count` of the last `keys`, within `max_bytes` or just one, and removes them from `keys`. Each
    /// timer may be unreadable.
    async fn read_timers(
        &self,
        shard: &Shard,
        keys: &mut Vec<Key>,
        max_count: usize,
        max_bytes: usize,
        deadline: CallDeadline,
    ) -> Result<Vec<Result<TimerInfo>>> {
        let request = scripts::READ.create_request(&shard.script_keys()).arg(max_bytes);
        let request = keys.iter().rev().take(max_count).fold(request, |request, key| request.arg(key.as_str()));
        let (now, scores, states, payloads): (u64, Vec<Option<f64>>, HashValues, HashValues) =
            self.send_read(shard, request, deadline).await?;
        let keys = keys.split_off(keys.len().saturating_sub(scores.len()));
        let records = keys.iter().rev().zip(scores).zip(states.into_iter().zip(payloads));
        let timers = records.filter_map(|((key, score), (state, payload))| {
            match decode_record(score?, state.as_deref(), payload.unwrap_or_default()) {
                Some(record) => record.to_timer_info(key.clone(), Millis(now)).map(Ok),
                None => Some(Err(Error::unsupported(format_args!(
                    "the record of {key:?} is corrupt or in another format; schedule the key again or cancel it"
                )))),
            }
        });
        Ok(timers.collect())
    }

    pub(super) async fn fetch_stats(&self, deadline: CallDeadline) -> Result<Stats> {
        let calls = self
            .shards
            .iter()
            .map(|shard| self.send_read(shard, scripts::STATS.create_request(&shard.script_keys()), deadline));
        let mut stats = Stats::default();
        for counts in try_join_all(calls).await? {
            let mut shard_stats = Stats::default();
            let oldest_due: Option<u64>;
            (shard_stats.pending, shard_stats.due, shard_stats.running, shard_stats.dead, oldest_due) = counts;
            shard_stats.oldest_due = oldest_due.map(Duration::from_millis);
            stats += shard_stats;
        }
        Ok(stats)
    }

    pub(super) async fn collect_findings(&self, deadline: CallDeadline) -> Result<Vec<Finding>> {
        let mut findings = Vec::new();
        let (result, writes) = tokio::join!(self.check_servers(&mut findings, deadline), self.check_writes(deadline));
        match result {
            // The failed write explains the error, and names the fix.
            Err(error) if error.is_permanent() && writes.severity == Severity::Problem => {}
            result => result?,
        }
        findings.push(writes);
        Ok(findings)
    }

    async fn check_servers(&self, findings: &mut Vec<Finding>, deadline: CallDeadline) -> Result<()> {
        let router = self.get_router()?;
        for master in router.fetch_masters().await? {
            let node = &master.node;
            let settings = Settings::read(node).await?;
            let mut node_findings = Vec::from(settings.collect_findings(&self.shared.options));
            node_findings.push(Finding::clock_skew(decode_server_time(
                node.send_request(ConnectionRole::Read, &create_command("TIME")).await?,
            )));
            node_findings.extend(self.check_output_buffer(node).await?);
            node_findings.extend(settings.check_failover(&self.shared.options, &router));
            // A master that has become a replica fails the write check.
            if router.waits_for_replicas {
                node_findings.extend(master.replicas.check_replicas(node).await.ok());
            }
            for mut finding in node_findings {
                if router.is_cluster() {
                    finding.message = format!("{}: {}", settings.address, finding.message);
                }
                findings.push(finding);
            }
        }
        findings.extend(self.check_signals().await);
        findings.push(self.check_records(deadline).await?);
        Ok(())
    }

    async fn check_records(&self, deadline: CallDeadline) -> Result<Finding> {
        let mut descriptions = Vec::new();
        for shard in &self.shards {
            let count: u64 = self.send_request(shard, create_command("HLEN").arg(&shard.quarantine), deadline).await?;
            descriptions.extend((count > 0).then(|| format!("{count} in {}", shard.quarantine)));
        }
        if descriptions.is_empty() {
            return Ok(Finding::ok("records", "no unreadable record has been quarantined"));
        }
        let message = format!("unreadable records were quarantined and not delivered: {}", descriptions.join(", "));
        Ok(Finding::problem("records", message, "schedule the keys of that hash again if they matter, then delete it"))
    }
}
