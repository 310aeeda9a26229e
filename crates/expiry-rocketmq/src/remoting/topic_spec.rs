/// What a request needs to know about its topic.
pub struct TopicSpec {
    pub name: String,
    pub if_missing: IfMissing,
}

/// What a call does when its topic does not exist.
pub enum IfMissing {
    Create,
    /// Fails with [`Error::queue_not_found`](expiry_core::Error::queue_not_found).
    Fail {
        queue_name: String,
    },
}

impl TopicSpec {
    pub(super) fn may_create(&self) -> bool {
        matches!(self.if_missing, IfMissing::Create)
    }
}
