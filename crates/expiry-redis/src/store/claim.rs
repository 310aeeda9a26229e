//! Claims from every shard of a queue.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use expiry_core::backend::{CallDeadline, Millis, StoreClaims, ceil_millis};
use expiry_core::{Claim, ClaimRequest, ErrorKind, Result, Token};
use futures_util::future::join_all;
use tokio::time::Instant;

use super::response_limit::MAX_RESPONSE_BYTES;
use super::write::WriteResponse;
use super::{RedisStore, decode_server_time, operation};
use crate::layout::Shard;
use crate::record::{STATE_BYTES, decode_claim};
use crate::scripts;
use crate::server::{ConnectionRole, Origin};

/// The maximum number of timers that one script claims, which limits its run time to 1 or 2 ms.
const MAX_TIMERS_PER_SCRIPT: usize = 512;
/// The maximum number of rounds once a claim has leased a timer. Each script also stops at `MAX_RESPONSE_BYTES`.
const MAX_ROUNDS: usize = 4;
/// A claim that has leased a timer starts no further round after this time, or after a tenth of the lease.
const ROUNDS_TIMEOUT: Duration = Duration::from_millis(100);

/// The server's time, the next due time, the number of quarantined records, the keys, the payloads, and the
/// concatenated states.
type ClaimResponse = ((u64, u64), Option<u64>, u64, Vec<Vec<u8>>, Vec<Vec<u8>>, Vec<u8>);

struct ShardClaims {
    timers: Vec<Claim>,
    server_time: SystemTime,
    next_due: Option<Millis>,
    is_partial: bool,
}

impl RedisStore {
    /// Divides `request.limit` among the shards, then divides the remainder among those that still have due timers.
    pub(super) async fn claim_from_shards(
        &self,
        request: ClaimRequest,
        token: Token,
        deadline: CallDeadline,
    ) -> Result<StoreClaims> {
        let (mut shard_indexes, mut failure) = self.shard_health.select_shards();
        let mut claims = StoreClaims { timers: Vec::new(), store_time: UNIX_EPOCH, next_due: None, is_partial: false };
        let mut next_due_by_shard = vec![None; self.shards.len()];
        let (started_at, mut round_count) = (Instant::now(), 0);
        while !shard_indexes.is_empty() {
            let remaining_count = request.limit - claims.timers.len();
            let (mut calls, deadline) = (Vec::new(), self.compute_shard_deadline(deadline));
            for (position, &shard) in shard_indexes.iter().enumerate() {
                let limit = (remaining_count / shard_indexes.len()
                    + usize::from(position < remaining_count % shard_indexes.len()))
                .min(MAX_TIMERS_PER_SCRIPT);
                let request = ClaimRequest { limit, ..request };
                let claim = self.claim_from_shard(&self.shards[shard], request, token, &claims.timers, deadline);
                calls.push(self.limit_shard_write(deadline, claim));
            }
            for (response, shard) in join_all(calls).await.into_iter().zip(std::mem::take(&mut shard_indexes)) {
                match response {
                    Ok(ShardClaims { timers, server_time, next_due, is_partial }) => {
                        claims.is_partial |= is_partial;
                        claims.timers.extend(timers);
                        claims.store_time = claims.store_time.max(server_time);
                        next_due_by_shard[shard] = next_due;
                        shard_indexes
                            .extend(next_due.is_some_and(|due| due <= Millis::floor(server_time)).then_some(shard));
                    }
                    Err(error) => {
                        self.shard_health.record_failure(
                            &self.get_router()?,
                            shard,
                            &self.shards[shard],
                            &error,
                            started_at,
                        );
                        claims.is_partial |= error.kind() == ErrorKind::OutcomeUnknown;
                        failure = Some(error);
                    }
                }
            }
            round_count += 1;
            // Leases are already running, so a slow server gets no further round.
            let is_last_round =
                round_count >= MAX_ROUNDS || started_at.elapsed() > ROUNDS_TIMEOUT.min(request.lease / 10);
            if claims.timers.len() >= request.limit || is_last_round && !claims.timers.is_empty() {
                break;
            }
        }
        claims.next_due = next_due_by_shard.into_iter().flatten().min();
        match failure {
            // The scheduler must see an unknown outcome, even if the last failure is of another kind.
            Some(error) if claims.timers.is_empty() && claims.is_partial => Err(error.into_outcome_unknown()),
            Some(error) if claims.timers.is_empty() => Err(error),
            Some(_) => Ok(StoreClaims { next_due: Some(Millis(0)), ..claims }),
            None => Ok(claims),
        }
    }

    /// Runs the claim script. If the response is lost, its timers are released at once and claimed again with a lower
    /// byte limit, so that they consume no attempt even if this process exits next.
    ///
    /// Also returns whether a lost request may still be in the network, and may lease timers later.
    async fn send_claim(
        &self,
        shard: &Shard,
        request: ClaimRequest,
        token: Token,
        received_timers: &[Claim],
        deadline: CallDeadline,
    ) -> Result<(ClaimResponse, Origin, bool)> {
        let mut unresolved_error = None;
        loop {
            let max_bytes = self.response_limit.max_bytes();
            let is_reduced = max_bytes < MAX_RESPONSE_BYTES;
            let _guard = if is_reduced { Some(self.response_limit.claim_lock.lock().await) } else { None };
            let arguments = (request.limit, ceil_millis(request.lease), &token.0.to_be_bytes()[..], max_bytes);
            let script_call = scripts::CLAIM.create_request(&shard.script_keys()).arg(arguments);
            let error = match self.send_write(shard, ConnectionRole::Worker, script_call, deadline).await {
                Ok((response, origin)) => return Ok((response, origin, unresolved_error.is_some())),
                Err(error) if error.kind() == ErrorKind::OutcomeUnknown => error,
                Err(error) => return Err(unresolved_error.unwrap_or(error)),
            };
            match Box::pin(self.release_lost_leases(shard, token, received_timers, deadline)).await {
                Ok(timer_count @ 1..) => {
                    tracing::warn!(queue = &*self.name, timer_count, %error, "released the timers of a lost claim");
                    if max_bytes == 0 {
                        return Err(error.with_context("check `client-output-buffer-limit` and `maxmemory-clients`"));
                    }
                }
                // Another shard's response may have closed the connection before the server read this request.
                Ok(0) if self.shards.len() > 1 && unresolved_error.is_none() => unresolved_error = Some(error),
                _ => return Err(error),
            }
            self.response_limit.reduce_below(max_bytes);
        }
    }

    async fn claim_from_shard(
        &self,
        shard: &Shard,
        request: ClaimRequest,
        token: Token,
        received_timers: &[Claim],
        deadline: CallDeadline,
    ) -> Result<ShardClaims> {
        let ((clock, next_due, quarantined_count, keys, payloads, states), origin, is_partial) =
            self.send_claim(shard, request, token, received_timers, deadline).await?;
        self.log_quarantined_records(shard, quarantined_count);

        let (mut timers, mut unreadable_keys) = (Vec::with_capacity(keys.len()), Vec::new());
        for ((key, payload), state) in keys.into_iter().zip(payloads).zip(states.chunks(STATE_BYTES)) {
            match decode_claim(&key, state, payload) {
                Some(claim) => timers.push(claim),
                None => unreadable_keys.push(key),
            }
        }
        // If this fails, their leases expire and a later claim tries again.
        if !unreadable_keys.is_empty() {
            let request = operation::build_quarantine_request(shard, &self.shared.options, &unreadable_keys, token);
            if let Ok(((_, _, quarantined_count), _)) =
                self.send_write::<WriteResponse>(shard, ConnectionRole::Worker, request, deadline).await
            {
                self.log_quarantined_records(shard, quarantined_count);
            }
        }
        // A failover that lost these leases would let `cancel` return `Prevented` for a timer that has run.
        if !timers.is_empty() {
            self.get_router()?.wait_for_replicas(shard.slot, &origin, None, deadline).await?;
        }
        Ok(ShardClaims { timers, server_time: decode_server_time(clock), next_due: next_due.map(Millis), is_partial })
    }
}
