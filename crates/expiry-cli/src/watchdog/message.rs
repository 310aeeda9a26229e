//! Messages from the worker to the watchdog. Each run sends three, so they have a fixed size and need no parser.

use super::RunId;

pub enum Message {
    /// Sent before the program starts, and again with its process group.
    Watch(RunId, Option<i32>),
    /// The program has exited, and the processes that it left may keep running.
    Forget(RunId),
    /// The run was interrupted, so its descendants must end now.
    Kill(RunId),
}

/// The run id in the high half. In the low half, a process group id, 0 for none yet, or a negative tag.
pub type EncodedMessage = [u8; 16];

const FORGET_TAG: i32 = -1;
const KILL_TAG: i32 = -2;

impl Message {
    pub fn to_bytes(&self) -> EncodedMessage {
        let (run_id, value) = match *self {
            Self::Watch(run_id, group_id) => (run_id, group_id.unwrap_or(0)),
            Self::Forget(run_id) => (run_id, FORGET_TAG),
            Self::Kill(run_id) => (run_id, KILL_TAG),
        };
        (u128::from(run_id) << 64 | u128::from(value.cast_unsigned())).to_le_bytes()
    }

    pub fn from_bytes(bytes: EncodedMessage) -> Self {
        let bits = u128::from_le_bytes(bytes);
        let run_id = (bits >> 64) as RunId;
        match bits as i32 {
            FORGET_TAG => Self::Forget(run_id),
            KILL_TAG => Self::Kill(run_id),
            group_id => Self::Watch(run_id, (group_id > 0).then_some(group_id)),
        }
    }
}
