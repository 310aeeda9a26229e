//! Sends a batch of writes: one script for each shard and route, concurrently.

use std::collections::BTreeMap;

use expiry_core::backend::transition::{Op, WriteResult};
use expiry_core::backend::{CallDeadline, Caller, Millis, Write, WriteError, ceil_millis};
use expiry_core::{Error, ErrorReason, Result};
use futures_util::future::join_all;

use super::RedisStore;
use super::operation::{CHANGED, DEFERRED, Route, decode_result};
use crate::layout::{Shard, get_shard_index};
use crate::scripts::{self, create_command};
use crate::server::{Connection, ConnectionRole, compute_confirmation_timeout};

/// A result code for each write, the due time that was signalled if any, and the number of quarantined records.
pub type WriteResponse = (Vec<u8>, Option<u64>, u64);

impl RedisStore {
    pub(super) async fn write_to_shards(
        &self,
        batch: &[Write],
        caller: Caller,
        deadline: CallDeadline,
    ) -> Vec<Result<WriteResult, WriteError>> {
        let mut result_codes = vec![Ok(DEFERRED); batch.len()];
        for select_route in [Route::select_fastest as fn(&Op) -> Route, Route::select_general] {
            let mut groups = BTreeMap::<_, Vec<usize>>::new();
            for (index, write) in
                batch.iter().enumerate().filter(|(index, _)| matches!(result_codes[*index], Ok(DEFERRED)))
            {
                groups
                    .entry((get_shard_index(&write.key, self.shards.len()), select_route(&write.op)))
                    .or_default()
                    .push(index);
            }
            let (mut calls, deadline) = (Vec::new(), self.compute_shard_deadline(deadline));
            for (&(shard, route), indexes) in &groups {
                let write = self.write_group(&self.shards[shard], route, batch, indexes, caller, deadline);
                calls.push(self.limit_shard_write(deadline, write));
            }
            for (indexes, response) in groups.values().zip(join_all(calls).await) {
                for (position, &index) in indexes.iter().enumerate() {
                    result_codes[index] = response.as_ref().map(|codes| codes[position]).map_err(Error::clone);
                }
            }
        }
        let decode = |(write, result_code): (&Write, Result<u8>)| {
            let result_code = result_code?;
            Ok(decode_result(&write.op, result_code).ok_or_else(|| create_result_code_error(result_code))?)
        };
        batch.iter().zip(result_codes).map(decode).collect()
    }

    async fn write_group(
        &self,
        shard: &Shard,
        route: Route,
        batch: &[Write],
        indexes: &[usize],
        caller: Caller,
        deadline: CallDeadline,
    ) -> Result<Vec<u8>> {
        let request = route.build_request(shard, &self.shared.options, indexes.iter().map(|&index| &batch[index]));
        let role = if caller == Caller::Worker { ConnectionRole::Worker } else { ConnectionRole::Application };
        let ((result_codes, signalled_due, quarantined_count), origin): (WriteResponse, _) =
            self.send_write(shard, role, request, deadline).await?;
        self.log_quarantined_records(shard, quarantined_count);
        if let Some(due) = signalled_due {
            let _ = self.shared.signals.send((self.name.clone(), Millis(due)));
        }
        if result_codes.iter().any(|&result_code| result_code != DEFERRED) {
            let has_changed = result_codes.iter().any(|result_code| CHANGED.contains(result_code));
            let router = self.get_router()?;
            let marker = (router.waits_for_replicas && !has_changed)
                .then(|| scripts::TOUCH.create_request(&shard.script_keys()));
            router.wait_for_replicas(shard.slot, &origin, marker.as_ref(), deadline).await?;
            if caller == Caller::Application {
                let confirmation = self.confirm_durability(&origin.connection, shard, has_changed, deadline);
                router
                    .run_until_failover(&origin.master.node, confirmation)
                    .await
                    .map_err(Error::into_outcome_unknown)??;
            }
        }
        let (actual, expected) = (result_codes.len(), indexes.len());
        if actual != expected {
            return Err(Error::outcome_unknown(format_args!("Redis returned {actual} results for {expected} writes")));
        }
        Ok(result_codes)
    }

    /// Waits for replicas or the append-only file, as configured. That covers only the writes sent on `connection`.
    pub(super) async fn confirm_durability(
        &self,
        connection: &Connection,
        shard: &Shard,
        has_changed: bool,
        deadline: CallDeadline,
    ) -> Result<()> {
        let options = &self.shared.options;
        let required_replicas = options.wait_for_replicas.unwrap_or_default();
        if required_replicas == 0 && !options.wait_for_aof {
            return Ok(());
        }
        let limit = compute_confirmation_timeout(deadline);
        let wait = async {
            // `Kept` or `NotFound` may depend on another connection's write that was never confirmed.
            if !has_changed {
                connection.send_request::<()>(&scripts::TOUCH.create_request(&shard.script_keys())).await?;
            }
            if options.wait_for_aof {
                connection
                    .send_request(&create_command("WAITAOF").arg((1, required_replicas, ceil_millis(limit))))
                    .await
            } else {
                connection
                    .send_request(&create_command("WAIT").arg((required_replicas, ceil_millis(limit))))
                    .await
                    .map(|replicas| (1, replicas))
            }
        };
        let reason = match wait.await {
            Ok((0u8, _)) => format!("the append-only file was not synced within {limit:?}"),
            Ok((_, replicas)) if required_replicas > replicas => {
                format!("{replicas} of {required_replicas} replicas acknowledged it within {limit:?}")
            }
            Ok(_) => return Ok(()),
            Err(failure) => {
                let context = "the master accepted the write, but waiting for durability failed";
                return Err(failure.error.with_context(context).into_outcome_unknown());
            }
        };
        Err(Error::outcome_unknown(format_args!("the master accepted the write, but {reason}"))
            .with_reason(ErrorReason::TimedOut))
    }
}

fn create_result_code_error(result_code: u8) -> Error {
    let result_code = char::from(result_code);
    Error::outcome_unknown(format_args!("Redis returned result code {result_code:?}, which is invalid for this write"))
}
