//! librdkafka fails a call with "timed out" and passes the cause to a callback. This module combines the two.

use std::fmt::Display;
use std::time::{Duration, Instant};

use expiry_core::{Error, ErrorReason};
use parking_lot::Mutex;
use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

/// librdkafka repeats an unchanged cause only every 30 s.
const MAX_CAUSE_AGE: Duration = Duration::from_secs(35);

/// A client's context, which stores why its connections last failed.
#[derive(Default)]
pub struct LastClientError(Mutex<Option<Cause>>);

struct Cause {
    at: Instant,
    text: String,
    /// The error of a call, if the cause is a refused login or certificate.
    refusal: Option<Error>,
}

impl LastClientError {
    /// Returns the error of a call that wrote nothing.
    pub fn convert_error(&self, context: impl Display, error: &KafkaError) -> Error {
        let converted = match (get_error_code(error), self.get_cause()) {
            (Some(code), _) if is_permanent(code) => convert_error_code(context, code),
            _ if let Some(refusal) = self.get_recent_refusal() => refusal.with_context(context),
            (_, Some(cause)) => Error::unavailable(format_args!("{context}: {cause}")),
            (Some(code), None) => convert_error_code(context, code),
            (None, None) => Error::unavailable(format_args!("{context}: {error}")),
        };
        attach_source(converted, error)
    }

    /// Returns why a connection failed, if one did within [`MAX_CAUSE_AGE`].
    pub fn get_cause(&self) -> Option<String> {
        self.0.lock().as_ref().filter(|cause| cause.at.elapsed() < MAX_CAUSE_AGE).map(|cause| cause.text.clone())
    }

    /// Returns the permanent error of a login or certificate that was refused after `since`.
    pub fn get_refusal(&self, since: Instant) -> Option<Error> {
        self.0.lock().as_ref().filter(|cause| cause.at >= since)?.refusal.clone()
    }

    /// Call it after a successful request, so that a later timeout is not attributed to an earlier refusal.
    pub fn clear_refusal(&self) {
        self.0.lock().take_if(|cause| cause.refusal.is_some());
    }

    fn get_recent_refusal(&self) -> Option<Error> {
        self.0.lock().as_ref().filter(|cause| cause.at.elapsed() < MAX_CAUSE_AGE)?.refusal.clone()
    }
}

impl ClientContext for LastClientError {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(target: "librdkafka", ?level, facility, "{message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let code = error.rdkafka_error_code();
        if matches!(code, Some(Code::AllBrokersDown | Code::PartitionEOF | Code::AutoOffsetReset)) {
            return;
        }
        tracing::debug!(target: "librdkafka", ?code, "{reason}");
        let text = format_one_line(reason);
        let refusal = match code {
            // A connection that drops in the middle of a login is reported under the same code.
            Some(Code::Authentication) if text.contains("SASL authentication error") => {
                Some(Error::access_denied(&text))
            }
            Some(Code::Authentication) if text.contains("Unsupported SASL mechanism") => {
                Some(Error::access_denied(&text))
            }
            Some(Code::SSL) if text.contains("certificate verify failed") => {
                Some(Error::permanently_unavailable(&text))
            }
            _ => None,
        };
        *self.0.lock() = Some(Cause { at: Instant::now(), text, refusal });
    }
}

impl ConsumerContext for LastClientError {}

/// Makes `source` the source of `error`, and sets [`ErrorReason::TimedOut`] if it is a timeout and `error` is transient.
pub(super) fn attach_source(error: Error, source: &KafkaError) -> Error {
    // `ClientConfig` can quote a secret, so only an error with a code becomes a source.
    match get_error_code(source) {
        None => error,
        Some(Code::MessageTimedOut | Code::OperationTimedOut | Code::RequestTimedOut | Code::TimedOutQueue)
            if !error.is_permanent() =>
        {
            error.with_reason(ErrorReason::TimedOut).with_source(source.clone())
        }
        Some(_) => error.with_source(source.clone()),
    }
}

/// Returns the error of a call that the broker or the client refused with `code`.
pub fn convert_error_code(context: impl Display, code: Code) -> Error {
    let message = format!("{context}: {code}");
    match code {
        _ if is_access_denied(code) => Error::access_denied(message),
        Code::InvalidTimestamp => Error::permanently_unavailable(format_args!(
            "{message}; this host's clock is outside the topic's message.timestamp.before.max.ms or \
             message.timestamp.after.max.ms"
        )),
        _ if is_permanent(code) => Error::permanently_unavailable(message),
        _ => Error::unavailable(message),
    }
}

fn get_error_code(error: &KafkaError) -> Option<Code> {
    match error {
        // `rdkafka_error_code` omits this variant.
        KafkaError::AdminOp(code) => Some(*code),
        _ => error.rdkafka_error_code(),
    }
}

fn is_access_denied(code: Code) -> bool {
    matches!(code, Code::TopicAuthorizationFailed | Code::GroupAuthorizationFailed | Code::ClusterAuthorizationFailed)
}

pub(super) fn is_permanent(code: Code) -> bool {
    is_access_denied(code)
        || matches!(
            code,
            Code::InvalidSessionTimeout
                | Code::InconsistentGroupProtocol
                | Code::MessageSizeTooLarge
                | Code::InvalidRecord
                | Code::InvalidTimestamp
                | Code::InvalidReplicationFactor
                | Code::InvalidPartitions
                | Code::InvalidConfig
                | Code::PolicyViolation
        )
}

pub(super) fn format_one_line(text: &str) -> String {
    text.trim().replace(char::is_control, " ")
}
