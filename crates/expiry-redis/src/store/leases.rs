//! Finds the timers that a claim leased when its response was lost.

use std::collections::HashSet;

use expiry_core::backend::transition::Op;
use expiry_core::backend::{CallDeadline, Caller, LeaseSearch, Write, WriteError};
use expiry_core::{Claim, Key, Outcome, Result, Token};
use futures_util::future::join_all;

use super::RedisStore;
use super::cursor::IndexPosition;
use crate::layout::Shard;
use crate::record::decode_key;
use crate::scripts;

/// The next position, and a key and token for each lease.
type LeasePage = (Option<IndexPosition>, Vec<(Vec<u8>, Vec<u8>)>);

impl RedisStore {
    /// Omits shards that are down, because the scheduler claims nothing until this call succeeds.
    pub(super) async fn find_leases_in_shards(&self, tokens: &[Token], deadline: CallDeadline) -> Result<LeaseSearch> {
        let (mut calls, deadline) = (Vec::new(), self.compute_shard_deadline(deadline));
        for (_, shard) in self.shards.iter().enumerate().filter(|(index, _)| !self.shard_health.is_down(*index)) {
            calls.push(
                deadline.limit_read("a response from a shard", self.find_leases_in_shard(shard, tokens, deadline)),
            );
        }
        let results = join_all(calls).await;
        match results.first() {
            Some(Err(error)) if results.iter().all(Result::is_err) => Err(error.clone()),
            _ => {
                let is_complete = results.iter().flatten().count() == self.shards.len();
                Ok(LeaseSearch { leases: results.into_iter().flatten().flatten().collect(), is_complete })
            }
        }
    }

    /// Releases the leases of `token` in `shard`, except those of `received_timers`, and returns their count.
    pub(super) async fn release_lost_leases(
        &self,
        shard: &Shard,
        token: Token,
        received_timers: &[Claim],
        deadline: CallDeadline,
    ) -> Result<usize> {
        let received_keys: HashSet<_> = received_timers.iter().map(|claim| claim.key.as_str()).collect();
        let mut writes = Vec::new();
        for (key, _) in self.find_leases_in_shard(shard, &[token], deadline).await? {
            if !received_keys.contains(key.as_str()) {
                writes.push(Write { key, op: Op::Settle(token, Outcome::RELEASE) });
            }
        }
        for result in self.write_to_shards(&writes, Caller::Worker, deadline).await {
            if let Err(WriteError::Failed(error)) = result {
                return Err(error);
            }
        }
        Ok(writes.len())
    }

    async fn find_leases_in_shard(
        &self,
        shard: &Shard,
        tokens: &[Token],
        deadline: CallDeadline,
    ) -> Result<Vec<(Key, Token)>> {
        let tokens: Vec<_> = tokens.iter().map(|token| token.0.to_be_bytes().to_vec()).collect();
        let (mut leases, mut next_position) = (Vec::new(), Some(IndexPosition::default()));
        while let Some(position) = next_position {
            let request = scripts::FIND_LEASES.create_request(&shard.script_keys()).arg(position).arg(&tokens);
            let (position, page): LeasePage = self.send_request(shard, request, deadline).await?;
            next_position = position;
            for (key, token) in page {
                leases.extend(decode_key(&key).zip(token.try_into().ok().map(u64::from_be_bytes).map(Token)));
            }
        }
        Ok(leases)
    }
}
