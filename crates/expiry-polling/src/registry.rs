//! Maps a queue's name to the id that its rows store, which keeps rows and indexes small.
//!
//! An id starts from a hash of the name, so that a handle still means the same queue after a restore or a failover
//! that lost the newest rows of `expiry_queues`.

use crate::dialect::{Dialect, WriteQuery};
use crate::session::Session;

/// The id of the timers that `diagnose` writes. No queue has a negative id.
pub const PROBE_QUEUE_ID: i32 = -1;

/// The id of the queue `name`, if that queue exists.
pub async fn find_queue_id<D: Dialect>(session: &mut Session<'_, D>, name: &str) -> sqlx::Result<Option<i32>> {
    if let Some(id) = select_queue_id(session, name).await? {
        return Ok(Some(id));
    }
    // A live handle keeps writing under its id after its row in `expiry_queues` is lost.
    let (id, prefix, table) = (compute_queue_id(name, 0), &session.database.sql.read_prefix, D::TABLE_BY_KEY);
    let sql = format!(
        "{prefix}SELECT 1 FROM {table} WHERE queue = {id} AND NOT EXISTS (SELECT 1 FROM expiry_queues WHERE id = {id}) \
         LIMIT 1"
    );
    Ok((!session.read_rows(sql).await?.is_empty()).then_some(id))
}

/// The id of the queue `name`, which is created if it does not exist.
pub async fn register_queue<D: Dialect>(session: &mut Session<'_, D>, name: &str) -> sqlx::Result<i32> {
    let mut collision_count = 0;
    loop {
        if let Some(id) = select_queue_id(session, name).await? {
            return Ok(id);
        }
        let id = compute_queue_id(name, collision_count);
        let insert = session.build_write(WriteQuery::InsertQueue { id, name: name.as_bytes() });
        session.run_autocommit(&insert).await?;
        collision_count += 1;
    }
}

async fn select_queue_id<D: Dialect>(session: &mut Session<'_, D>, name: &str) -> sqlx::Result<Option<i32>> {
    let (prefix, name) = (&session.database.sql.read_prefix, D::format_bytes(name.as_bytes()));
    Ok(session.read_int(format!("{prefix}SELECT id FROM expiry_queues WHERE name = {name}")).await?.map(|id| id as i32))
}

/// 32-bit FNV-1a, then linear probing.
fn compute_queue_id(name: &str, collision_count: u32) -> i32 {
    let hash = name.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    (hash.wrapping_add(collision_count) & 0x7fff_ffff) as i32
}
