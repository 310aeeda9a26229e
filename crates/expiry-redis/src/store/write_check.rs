//! Checks that a schedule, a claim and a settlement would work.

use std::error::Error as _;

use expiry_core::backend::CallDeadline;
use expiry_core::{Error, Finding, Result};
use futures_util::future::try_join_all;
use redis::RedisError;

use super::RedisStore;
use super::response_limit::MAX_RESPONSE_BYTES;
use crate::layout::Shard;
use crate::scripts::{self, create_command};
use crate::server::{ConnectionRole, Node};

impl RedisStore {
    /// Writes and removes an entry in every shard.
    pub(super) async fn check_writes(&self, deadline: CallDeadline) -> Finding {
        const CHECK: &str = "writes";
        let deadline = deadline.shorten_for_step();
        let probe_shards = async {
            self.check_description(deadline).await?;
            try_join_all(self.shards.iter().map(|shard| self.probe_shard(shard, deadline))).await
        };
        match deadline.limit_read("a response from Redis", probe_shards).await {
            Ok(_) => Finding::ok(CHECK, "a test entry was written and removed"),
            Err(error) => Finding::problem(CHECK, format!("a test write failed: {error}"), suggest_fix(&error)),
        }
    }

    async fn probe_shard(&self, shard: &Shard, deadline: CallDeadline) -> Result<()> {
        let router = self.get_router()?;
        // A write retries `READONLY` for most of its timeout, so the first attempt bypasses the router.
        let (master, request) =
            (router.find_master(shard.slot).await?, scripts::PROBE.create_request(&shard.script_keys()));
        master.node.send_request::<()>(ConnectionRole::Read, &request).await?;
        // A cached script needs only `EVALSHA`, but after a restart every script needs `EVAL`.
        master.node.send_request::<()>(ConnectionRole::Read, &create_command("EVAL").arg(("return", 0))).await?;
        let ((), origin) = router.send_with_origin(shard.slot, ConnectionRole::Application, &request, deadline).await?;
        self.confirm_durability(&origin.connection, shard, true, deadline).await?;
        router.wait_for_replicas(shard.slot, &origin, None, deadline).await
    }

    /// A warning if `node` closes a connection instead of sending a timer with the largest payload.
    pub(super) async fn check_output_buffer(&self, node: &Node) -> Result<Option<Finding>> {
        let request = create_command("EVAL").arg(("return string.rep(' ', ARGV[1])", 0, MAX_RESPONSE_BYTES + 1024));
        // A dedicated connection, so that no other call is lost with it.
        let response = node.open_dedicated_connection(|_| {}).await?.send_request::<Vec<u8>>(&request).await;
        Ok(response.is_err_and(|failure| failure.is_connection_lost()).then(|| {
            Finding::warning(
                "output buffer",
                format!("the server drops a response of {MAX_RESPONSE_BYTES} bytes, so large timers cannot be claimed"),
                "raise `client-output-buffer-limit normal` and `maxmemory-clients` to at least 1mb",
            )
        }))
    }
}

fn suggest_fix(error: &Error) -> &'static str {
    const FIXES_BY_CODE: [(&str, &str); 5] = [
        ("OOM", "raise `maxmemory`, or free memory"),
        ("READONLY", "connect to the master"),
        ("NOREPLICAS", "restore the replicas, or lower `min-replicas-to-write`"),
        ("MISCONF", "check the server's disk"),
        ("WRONGTYPE", "delete or rename the other application's key"),
    ];
    let source = error.source().and_then(|source| source.downcast_ref::<RedisError>());
    // Redis 6.2 puts the code of a script's command in the detail of a generic error.
    let has_code = |code| {
        source.is_some_and(|source| {
            source.code() == Some(code) || source.detail().is_some_and(|detail| detail.contains(code))
        })
    };
    match FIXES_BY_CODE.into_iter().find(|&(code, _)| has_code(code)) {
        _ if error.is_access_denied() => "check the login, and grant the user the ACL in docs/redis.md",
        Some((_, fix)) => fix,
        // An unknown command has no error code of its own.
        None if error.to_string().contains("command") => {
            "remove the `rename-command` settings for the commands that expiry uses"
        }
        None => "correct the cause in the message",
    }
}
