use async_trait::async_trait;

use crate::{Key, Timer};

/// Why a [`SweepSource`] has no page. Any error converts into it with `?`.
pub type SourceError = Box<dyn std::error::Error + Send + Sync>;

/// The rows of the application's table that should have a timer.
#[async_trait]
pub trait SweepSource: Send + Sync {
    /// The next rows, in a fixed order, after the one whose key is `after`; from the start if that is `None`.
    /// An empty page ends the pass. A page of about 1,000 rows is efficient.
    async fn page(&self, after: Option<&Key>) -> Result<Vec<Timer>, SourceError>;
}

pub(super) struct FromFn<P>(pub P);

#[async_trait]
impl<P, F> SweepSource for FromFn<P>
where
    P: Fn(Option<Key>) -> F + Send + Sync,
    F: Future<Output = Result<Vec<Timer>, SourceError>> + Send,
{
    async fn page(&self, after: Option<&Key>) -> Result<Vec<Timer>, SourceError> {
        (self.0)(after.cloned()).await
    }
}
