use std::fmt;

use crate::{Error, ErrorKind, Result};

/// The result of a `_many` call: one value for each item, in order, if every item succeeded.
pub type BatchResult<T> = Result<Vec<T>, BatchError<T>>;

/// The error of a `_many` call in which any item failed. `?` converts it into an [`Error`].
#[derive(Clone)]
pub struct BatchError<T> {
    error: Error,
    results: Vec<Result<T>>,
}

impl<T> BatchError<T> {
    /// The error of a call that sent none of its `item_count` items.
    pub(crate) fn from_rejection(error: Error, item_count: usize) -> Self {
        Self { results: (0..item_count).map(|_| Err(error.clone())).collect(), error }
    }

    /// Returns the values of `results`, or all of `results` in an error if any is one.
    pub(crate) fn collect_values(results: Vec<Result<T>>) -> BatchResult<T> {
        let list_errors = || results.iter().filter_map(|result| result.as_ref().err());
        let Some(first_error) = list_errors().next() else { return Ok(results.into_iter().flatten().collect()) };
        let (failure_count, item_count) = (list_errors().count(), results.len());
        let mut error = first_error.with_context(format_args!("{failure_count} of {item_count} items failed"));
        if failure_count < item_count || list_errors().any(|error| error.kind() == ErrorKind::OutcomeUnknown) {
            error = error.into_outcome_unknown();
        }
        Err(Self { error, results })
    }

    /// [`ErrorKind::OutcomeUnknown`] if any item was or may have been written, and otherwise the first item's kind.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// The error of the call as a whole, which describes the first failed item.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// Each item's result, in order.
    pub fn results(&self) -> &[Result<T>] {
        &self.results
    }

    /// Each item's result, in order.
    pub fn into_results(self) -> Vec<Result<T>> {
        self.results
    }
}

impl<T> From<BatchError<T>> for Error {
    fn from(batch_error: BatchError<T>) -> Self {
        batch_error.error
    }
}

impl<T> fmt::Display for BatchError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

/// Omits the results, of which there can be millions.
impl<T> fmt::Debug for BatchError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for BatchError<T> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}
