//! Finds or creates a queue's description, and detects a store that changes under an open handle.
//!
//! Each script compares its shard's `queue` key with the handle's description (`guard.lua`). On a cluster it can read
//! no other shard's keys, so every shard has a copy. A missing or different copy is checked against shard 0.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use expiry_core::backend::CallDeadline;
use expiry_core::{Error, Result};
use futures_util::future::try_join_all;
use redis::FromRedisValue;

use super::{DEFAULT_CLUSTER_SHARD_COUNT, RedisStore, SharedState};
use crate::layout::{self, MAX_SHARD_COUNT, Shard};
use crate::record::decode_key;
use crate::scripts::{self, Request};
use crate::server::{ConnectionRole, Origin, Router, Settings};

/// Returns the shard count of `queue`, which is created if it does not exist and the options allow that.
pub(super) async fn open_queue(
    router: &Arc<Router>,
    shared: &SharedState,
    queue: &str,
    deadline: CallDeadline,
) -> Result<u16> {
    let options = &shared.options;
    let default_count = options.shards.unwrap_or(if router.is_cluster() { DEFAULT_CLUSTER_SHARD_COUNT } else { 1 });
    let first_shard = Shard::new(queue, 0);
    let mut description = match find_description(router, queue, default_count, deadline).await? {
        Some(found) => {
            layout::parse_shard_count(queue, &found.value, options.shards)?;
            if let Some(address) = &shared.volatile_master
                && !options.allow_data_loss
            {
                tracing::error!(queue, "{}", describe_data_loss(address));
            }
            found
        }
        None if !shared.create => return Err(create_not_found_error(router, &first_shard, queue).await),
        None => {
            check_persistence(router, shared, queue).await?;
            Description { value: layout::format_description(default_count).into(), is_in_first_shard: false }
        }
    };
    if shared.create && !description.is_in_first_shard {
        description.value = store_description(router, &first_shard, &description.value, false, deadline).await?;
    }
    layout::parse_shard_count(queue, &description.value, options.shards)
}

impl RedisStore {
    /// Runs a guarded script that may write. It is sent again only after the guard has rejected it.
    pub(super) async fn send_write<T: FromRedisValue>(
        &self,
        shard: &Shard,
        role: ConnectionRole,
        request: Request,
        deadline: CallDeadline,
    ) -> Result<(T, Origin)> {
        self.check_not_replaced()?;
        let (router, request) = (self.get_router()?, request.arg(&self.description));
        for _ in 0..3 {
            // Read before sending, since a concurrent first write may store the key after this one is rejected.
            let had_description = shard.had_description.load(Ordering::Relaxed);
            if let (Some(response), origin) = router.send_with_origin(shard.slot, role, &request, deadline).await? {
                shard.had_description.store(true, Ordering::Relaxed);
                return Ok((response, origin));
            }
            let restore = self.restore_description(&router, shard, had_description, deadline);
            Box::pin(deadline.limit_before_send("the queue's description", restore)).await?;
        }
        Err(Error::unavailable(format_args!("the key {} keeps being deleted or changed", shard.description)))
    }

    /// Runs a guarded script that only reads, and stores nothing.
    pub(super) async fn send_read<T: FromRedisValue>(
        &self,
        shard: &Shard,
        request: Request,
        deadline: CallDeadline,
    ) -> Result<T> {
        self.check_not_replaced()?;
        if let Some(response) = self.send_request(shard, request.clone().arg(&self.description), deadline).await? {
            return Ok(response);
        }
        Box::pin(self.check_description(deadline)).await?;
        self.send_request(shard, request.arg(""), deadline).await
    }

    /// Fails if the queue now has another description. Returns whether shard 0 holds it.
    pub(super) async fn check_description(&self, deadline: CallDeadline) -> Result<bool> {
        self.check_not_replaced()?;
        let router = self.get_router()?;
        match find_description(&router, &self.name, self.shards.len() as u16, deadline).await? {
            Some(found) => self.compare_description(&found.value).map(|()| found.is_in_first_shard),
            None if self.shared.create => Ok(false),
            None => Err(create_not_found_error(&router, &self.shards[0], &self.name).await),
        }
    }

    async fn restore_description(
        &self,
        router: &Arc<Router>,
        shard: &Shard,
        had_description: bool,
        deadline: CallDeadline,
    ) -> Result<()> {
        let (first_shard, description) = (&self.shards[0], self.description.as_bytes());
        let _guard = self.restore_lock.lock().await;
        if !self.check_description(deadline).await? {
            self.compare_description(&store_description(router, first_shard, description, false, deadline).await?)?;
            self.log_lost_description(first_shard);
        }
        if shard.description != first_shard.description {
            store_description(router, shard, description, true, deadline).await?;
            if had_description && shard.had_description.swap(false, Ordering::Relaxed) {
                self.log_lost_description(shard);
            }
        }
        Ok(())
    }

    fn log_lost_description(&self, shard: &Shard) {
        tracing::error!(
            queue = &*self.name,
            key = shard.description,
            "restored a missing key; if Redis restarted empty or was flushed, the queue's earlier timers there are lost"
        );
    }

    fn compare_description(&self, stored: &[u8]) -> Result<()> {
        if stored == self.description.as_bytes() {
            return Ok(());
        }
        let error = match layout::parse_shard_count(&self.name, stored, None) {
            Ok(count) => Error::permanently_unavailable(format_args!(
                "queue {} was recreated with shards={count} after this handle opened it with shards={}; connect again",
                self.name,
                self.shards.len()
            )),
            Err(error) => error,
        };
        Err(self.replacement_error.get_or_init(|| error).clone())
    }

    /// Once one shard has reported that the queue was replaced, outdated copies in the others must not admit a write.
    fn check_not_replaced(&self) -> Result<()> {
        self.replacement_error.get().cloned().map_or(Ok(()), Err)
    }
}

struct Description {
    value: Vec<u8>,
    is_in_first_shard: bool,
}

/// Reads the description in shard 0. If that is missing, takes another shard's copy or infers it from stored timers.
async fn find_description(
    router: &Arc<Router>,
    queue: &str,
    preferred_count: u16,
    deadline: CallDeadline,
) -> Result<Option<Description>> {
    if let (Some(value), _) = sample_shard(router, Shard::new(queue, 0), deadline).await? {
        return Ok(Some(Description { value, is_in_first_shard: true }));
    }
    let samples =
        try_join_all((0..MAX_SHARD_COUNT).map(|index| sample_shard(router, Shard::new(queue, index), deadline)))
            .await?;
    if let Some((index, value)) = samples.iter().enumerate().find_map(|(index, (copy, _))| Some((index, copy.clone()?)))
    {
        return Ok(Some(Description { value, is_in_first_shard: index == 0 }));
    }
    let keys: Vec<Vec<_>> =
        samples.iter().map(|(_, keys)| keys.iter().filter_map(|key| decode_key(key)).collect()).collect();
    if keys.iter().all(Vec::is_empty) {
        return Ok(None);
    }
    match layout::infer_shard_count(&keys, preferred_count) {
        Some(count) => {
            Ok(Some(Description { value: layout::format_description(count).into(), is_in_first_shard: false }))
        }
        None => Err(Error::unsupported(format_args!(
            "the key {} is missing, and the queue's timers were stored with different shard counts; set it to \
             \"format=1 shards=N\" for each count, and export the queue",
            Shard::new(queue, 0).description
        ))),
    }
}

/// A shard's description and some of its keys.
async fn sample_shard(
    router: &Arc<Router>,
    shard: Shard,
    deadline: CallDeadline,
) -> Result<(Option<Vec<u8>>, Vec<Vec<u8>>)> {
    router.send_request(shard.slot, &scripts::SAMPLE.create_request(&shard.script_keys()), deadline).await
}

/// Returns the description that `shard` has afterwards.
async fn store_description(
    router: &Arc<Router>,
    shard: &Shard,
    description: &[u8],
    overwrite: bool,
    deadline: CallDeadline,
) -> Result<Vec<u8>> {
    router
        .send_request(
            shard.slot,
            &scripts::OPEN.create_request(&shard.script_keys()).arg((description, overwrite)),
            deadline,
        )
        .await
}

/// Reads the settings again, because a queue may be created long after `connect`.
async fn check_persistence(router: &Arc<Router>, shared: &SharedState, queue: &str) -> Result<()> {
    if shared.options.allow_data_loss {
        return Ok(());
    }
    for master in router.fetch_masters().await? {
        let settings = Settings::read(&master.node).await?;
        if settings.is_volatile() {
            let reason = describe_data_loss(&settings.address);
            return Err(Error::unsupported(format_args!("cannot create queue {queue:?}: {reason}")));
        }
    }
    Ok(())
}

fn describe_data_loss(address: &str) -> String {
    format!(
        "Redis at {address} has neither an append-only file nor a replica, so a crash loses acknowledged timers; set \
         `appendonly yes`, or add allow_data_loss=true to the URL"
    )
}

async fn create_not_found_error(router: &Arc<Router>, first_shard: &Shard, queue: &str) -> Error {
    match router.find_master(first_shard.slot).await {
        Ok(master) => {
            let info = master.node.info();
            let (address, database) = (info.addr(), info.redis_settings().db());
            Error::queue_not_found(queue, format_args!("database {database} of Redis at {address}"))
        }
        Err(error) => error,
    }
}
