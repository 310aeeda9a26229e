use std::any::Any;
use std::fmt;
use std::sync::Arc;

/// The result of a scheduler call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What the caller should do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The input or the configuration is invalid. Nothing was written; fix it.
    InvalidInput,
    /// This backend, or the server as it is configured, does not support the call. Nothing was written.
    Unsupported,
    /// The store could not serve the call. Nothing was written; retry unless [`Error::is_permanent`].
    Unavailable,
    /// The call may have taken effect, or may take effect later.
    OutcomeUnknown,
}

/// A cause that callers handle differently from other errors of the same [`ErrorKind`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorReason {
    /// The handle was closed.
    Closed,
    /// The server refused the login, or the role lacks a privilege.
    AccessDenied,
    /// With `create=false`, the queue does not exist.
    QueueNotFound,
    /// The store lacks a migration that this handle may not or cannot apply.
    MigrationRequired,
    /// The call's timeout expired. The error's kind states whether a write may have been sent.
    TimedOut,
    /// The backend panicked during the call, which is a bug.
    Panicked,
}

/// A failed call. The message names the cause and never contains a password or a payload.
///
/// Its [`source`](std::error::Error::source) is the client library's error, if there is one.
#[derive(Clone)]
pub struct Error(Arc<ErrorDetails>);

#[derive(Clone)]
struct ErrorDetails {
    kind: ErrorKind,
    is_permanent: bool,
    reason: Option<ErrorReason>,
    message: String,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    fn new(kind: ErrorKind, is_permanent: bool, message: impl fmt::Display) -> Self {
        Self(Arc::new(ErrorDetails { kind, is_permanent, reason: None, message: message.to_string(), source: None }))
    }

    /// An [`ErrorKind::InvalidInput`].
    pub fn invalid_input(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, true, message)
    }

    /// An [`ErrorKind::Unsupported`].
    pub fn unsupported(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unsupported, true, message)
    }

    /// A transient [`ErrorKind::Unavailable`], such as a lost connection.
    pub fn unavailable(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unavailable, false, message)
    }

    /// An [`ErrorKind::Unavailable`] that a retry will not fix, such as a dropped table. It stops a worker.
    pub fn permanently_unavailable(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unavailable, true, message)
    }

    /// A permanent [`ErrorKind::Unavailable`] with [`ErrorReason::AccessDenied`].
    ///
    /// A running worker retries it, because credentials and grants that once worked change during a deploy.
    pub fn access_denied(message: impl fmt::Display) -> Self {
        Self::permanently_unavailable(message).with_reason(ErrorReason::AccessDenied)
    }

    /// A permanent [`ErrorKind::Unavailable`] with [`ErrorReason::QueueNotFound`].
    pub fn queue_not_found(queue_name: &str, address: impl fmt::Display) -> Self {
        Self::permanently_unavailable(format_args!("queue {queue_name:?} does not exist in {address}"))
            .with_reason(ErrorReason::QueueNotFound)
    }

    /// A permanent [`ErrorKind::Unavailable`] with [`ErrorReason::MigrationRequired`].
    pub fn migration_required(message: impl fmt::Display) -> Self {
        Self::permanently_unavailable(message).with_reason(ErrorReason::MigrationRequired)
    }

    /// An [`ErrorKind::OutcomeUnknown`].
    pub fn outcome_unknown(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::OutcomeUnknown, false, message)
    }

    /// The error of every call after [`close`](crate::ExpiryScheduler::close).
    pub fn closed() -> Self {
        Self::permanently_unavailable("the scheduler is closed").with_reason(ErrorReason::Closed)
    }

    /// What to do next.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The cause, if it is one that callers handle separately.
    pub fn reason(&self) -> Option<ErrorReason> {
        self.0.reason
    }

    /// Whether the same call will keep failing until the input, the configuration or the server changes.
    pub fn is_permanent(&self) -> bool {
        self.0.is_permanent
    }

    /// Whether its reason is [`ErrorReason::AccessDenied`].
    pub fn is_access_denied(&self) -> bool {
        self.reason() == Some(ErrorReason::AccessDenied)
    }

    /// Whether its reason is [`ErrorReason::QueueNotFound`].
    pub fn is_queue_not_found(&self) -> bool {
        self.reason() == Some(ErrorReason::QueueNotFound)
    }

    /// Whether its reason is [`ErrorReason::MigrationRequired`].
    pub fn is_migration_required(&self) -> bool {
        self.reason() == Some(ErrorReason::MigrationRequired)
    }

    /// The same error, with `context: ` before its message.
    #[must_use]
    pub fn with_context(&self, context: impl fmt::Display) -> Self {
        Self(Arc::new(ErrorDetails { message: format!("{context}: {}", self.0.message), ..(*self.0).clone() }))
    }

    /// The same error, with this [`reason`](Self::reason).
    #[must_use]
    pub fn with_reason(mut self, reason: ErrorReason) -> Self {
        Arc::make_mut(&mut self.0).reason = Some(reason);
        self
    }

    /// The same error, with this [`source`](std::error::Error::source). Its text must contain no password or payload.
    #[must_use]
    pub fn with_source(mut self, source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Arc::make_mut(&mut self.0).source = Some(source.into().into());
        self
    }

    /// The same cause as an [`ErrorKind::OutcomeUnknown`], for a call that may have written before it failed.
    #[must_use]
    pub fn into_outcome_unknown(mut self) -> Self {
        let details = Arc::make_mut(&mut self.0);
        (details.kind, details.is_permanent) = (ErrorKind::OutcomeUnknown, false);
        self
    }

    /// The same cause as an [`ErrorKind::Unavailable`], for a write that was not sent because of it.
    pub(crate) fn into_unavailable(mut self) -> Self {
        Arc::make_mut(&mut self.0).kind = ErrorKind::Unavailable;
        self
    }

    /// Converts a panic that was caught in a backend.
    pub(crate) fn from_backend_panic(panic: Box<dyn Any + Send>) -> Self {
        let message = format!("the backend panicked: {}", get_panic_message(&*panic));
        Self::new(ErrorKind::OutcomeUnknown, true, message).with_reason(ErrorReason::Panicked)
    }

    /// Continues a backend's panic in a worker's task, which then ends the worker.
    pub(crate) fn resume_backend_panic(&self) {
        if self.reason() == Some(ErrorReason::Panicked) {
            std::panic::resume_unwind(Box::new(self.0.message.clone()));
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        match self.0.kind {
            ErrorKind::OutcomeUnknown => f.write_str(" (the call may have taken effect)"),
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

/// Formats an error and its sources on one line, omitting a source whose text is already included.
pub fn format_error_chain(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for source in std::iter::successors(error.source(), |source| source.source()) {
        let cause = source.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

pub(crate) fn get_panic_message(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
