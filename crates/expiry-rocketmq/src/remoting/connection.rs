//! One socket that multiplexes concurrent requests.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use expiry_core::backend::CallDeadline;
use expiry_core::{Error, ErrorReason, Result};
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::codec::FramedRead;
use tokio_util::task::AbortOnDropHandle;

use super::frame::{Request, Response, build_frame_codec};
use super::{Credentials, request_code};

/// Bounds the requests in flight to 8 MiB of bodies, or 1,024 requests. The broker rejects sends queued for 200 ms.
const MAX_IN_FLIGHT_BYTES: usize = 8 << 20;
const MIN_REQUEST_BYTES: usize = MAX_IN_FLIGHT_BYTES / 1024;
/// One periodic scan for expired requests costs less than a timer for each.
const TIMEOUT_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Dropping it closes the socket.
pub struct Connection {
    shared: Arc<Shared>,
    capacity: Arc<Semaphore>,
    login: Option<Credentials>,
    _task: AbortOnDropHandle<()>,
}

struct Shared {
    peer: String,
    state: Mutex<ConnectionState>,
    has_output: Notify,
}

#[derive(Default)]
struct ConnectionState {
    /// The frames that the socket task has not taken yet.
    output: Vec<u8>,
    /// How many times the socket task has taken `output`.
    batch_count: u64,
    pending_requests: HashMap<i32, PendingRequest>,
    last_id: i32,
    frames_read: u64,
    last_response_at: Option<Instant>,
    /// Why the connection ended.
    close_cause: Option<Error>,
}

struct PendingRequest {
    response_sender: oneshot::Sender<Result<Response>>,
    deadline: CallDeadline,
    frames_read_before: u64,
    is_write: bool,
    /// The request is unsent while this equals `batch_count`.
    batch_index: u64,
    /// The position of its frame in `output`, while it is unsent.
    frame_range: Range<usize>,
    _capacity_permit: OwnedSemaphorePermit,
}

impl PendingRequest {
    /// An unsent request's frame must be removed from `output` under the same lock.
    fn send_error(self, error: Error, batch_count: u64) {
        let may_be_written = self.is_write && self.batch_index != batch_count;
        let _ = self.response_sender.send(Err(if may_be_written { error.into_outcome_unknown() } else { error }));
    }
}

impl ConnectionState {
    /// Fails the requests whose deadline has passed, and removes their frames if they are unsent.
    fn fail_expired_requests(&mut self, peer: &str, now: Instant) {
        let mut has_unsent_frame = false;
        for (_, pending) in self.pending_requests.extract_if(|_, pending| pending.deadline.expires_at() <= now) {
            has_unsent_frame |= pending.batch_index == self.batch_count;
            let error = build_timeout_error(peer, pending.deadline);
            pending.send_error(error, self.batch_count);
        }
        if has_unsent_frame {
            let old_output = std::mem::take(&mut self.output);
            for pending in self.pending_requests.values_mut().filter(|pending| pending.batch_index == self.batch_count)
            {
                let start = self.output.len();
                self.output.extend_from_slice(&old_output[pending.frame_range.clone()]);
                pending.frame_range = start..self.output.len();
            }
        }
    }
}

pub fn build_timeout_error(peer: &str, deadline: CallDeadline) -> Error {
    Error::unavailable(format_args!("{peer} did not respond within the timeout of {:?}", deadline.timeout()))
        .with_reason(ErrorReason::TimedOut)
}

impl Connection {
    /// `peer` names the server in errors.
    pub fn new(stream: impl AsyncRead + AsyncWrite + Send + 'static, peer: String, login: Option<Credentials>) -> Self {
        let shared = Arc::new(Shared { peer, state: Mutex::default(), has_output: Notify::new() });
        let task = AbortOnDropHandle::new(tokio::spawn(SocketTask(shared.clone()).run_io(stream)));
        Self { shared, capacity: Arc::new(Semaphore::new(MAX_IN_FLIGHT_BYTES)), login, _task: task }
    }

    pub fn is_open(&self) -> bool {
        self.shared.state.lock().close_cause.is_none()
    }

    /// Whether a response arrived during the last `period`.
    pub fn has_responded_within(&self, period: Duration) -> bool {
        self.shared.state.lock().last_response_at.is_some_and(|time| time.elapsed() < period)
    }

    /// Returns the response, whatever its code. A write that was sent and got no response is `OutcomeUnknown`.
    pub async fn send_request(&self, request: Request, deadline: CallDeadline) -> Result<Response> {
        let peer = &self.shared.peer;
        if deadline.remaining_time().is_zero() {
            return Err(deadline.create_timeout_error(peer));
        }
        let request = match &self.login {
            Some(login) => login.sign_request(request),
            None => request,
        };
        let size = request.body.len().clamp(MIN_REQUEST_BYTES, MAX_IN_FLIGHT_BYTES) as u32;
        let capacity = match self.capacity.clone().try_acquire_many_owned(size) {
            Ok(capacity) => Some(capacity),
            Err(_) => timeout_at(deadline.expires_at(), self.capacity.clone().acquire_many_owned(size))
                .await
                .ok()
                .and_then(Result::ok),
        };
        let capacity = capacity.ok_or_else(|| {
            Error::unavailable(format_args!(
                "request to {peer} timed out: {MAX_IN_FLIGHT_BYTES} bytes are already in flight"
            ))
            .with_reason(ErrorReason::TimedOut)
        })?;

        let is_write = matches!(
            request.code,
            request_code::SEND | request_code::ACK | request_code::BATCH_ACK | request_code::CHANGE_INVISIBLE_TIME
        );
        let (response_sender, response_receiver) = oneshot::channel();
        {
            let state = &mut *self.shared.state.lock();
            state.close_cause.clone().map_or(Ok(()), Err)?;
            state.last_id = state.last_id.wrapping_add(1);
            let frame_start = state.output.len();
            request.encode_frame(state.last_id, &mut state.output);
            let pending = PendingRequest {
                response_sender,
                deadline,
                frames_read_before: state.frames_read,
                is_write,
                batch_index: state.batch_count,
                frame_range: frame_start..state.output.len(),
                _capacity_permit: capacity,
            };
            state.pending_requests.insert(state.last_id, pending);
        }
        self.shared.has_output.notify_one();
        drop(request);
        response_receiver.await.unwrap_or_else(|_| Err(Error::outcome_unknown(format_args!("{peer} was disconnected"))))
    }
}

/// The socket's task. Dropping it ends the connection, as happens when its runtime shuts down.
struct SocketTask(Arc<Shared>);

impl SocketTask {
    async fn run_io(self, stream: impl AsyncRead + AsyncWrite) {
        let (reader, writer) = tokio::io::split(stream);
        let Err(cause) = tokio::select! {
            biased;
            close_cause = self.read_responses(reader) => close_cause,
            close_cause = self.write_requests(writer) => close_cause,
            close_cause = self.expire_requests() => close_cause,
        };
        tracing::debug!(peer = self.0.peer, %cause, "a RocketMQ connection ended");
        self.close_with_cause(&cause);
    }

    async fn read_responses(&self, reader: impl AsyncRead + Unpin) -> Result<!> {
        const NOT_ROCKETMQ: &str = "sent a malformed frame; check that the address is RocketMQ's";
        let mut frames = FramedRead::with_capacity(reader, build_frame_codec(), 64 << 10);
        loop {
            let frame = frames.next().await.ok_or_else(|| self.build_error("closed the connection"))?;
            let frame = frame.map_err(|cause| match cause.kind() {
                io::ErrorKind::InvalidData => self.build_error(&format!("{NOT_ROCKETMQ} ({cause})")).with_source(cause),
                _ => self.convert_io_error(cause),
            })?;
            let response = Response::decode_frame(frame.freeze()).map_err(|_| self.build_error(NOT_ROCKETMQ))?;
            let Some(response) = response else { continue };
            let pending = {
                let mut state = self.0.state.lock();
                state.frames_read += 1;
                state.last_response_at = Some(Instant::now());
                state.pending_requests.remove(&response.id)
            };
            if let Some(pending) = pending {
                let _ = pending.response_sender.send(Ok(response));
            }
        }
    }

    /// Requests that are queued during one write are sent together in the next.
    async fn write_requests(&self, mut writer: impl AsyncWrite + Unpin) -> Result<!> {
        let mut batch = Vec::new();
        loop {
            self.0.has_output.notified().await;
            {
                let mut state = self.0.state.lock();
                std::mem::swap(&mut batch, &mut state.output);
                state.batch_count += 1;
            }
            writer.write_all(&batch).await.map_err(|cause| self.convert_io_error(cause))?;
            writer.flush().await.map_err(|cause| self.convert_io_error(cause))?;
            batch.clear();
            batch.shrink_to(256 << 10);
        }
    }

    /// Fails requests at their deadline, and closes the connection if no frame arrived during one of them.
    async fn expire_requests(&self) -> Result<!> {
        loop {
            sleep(TIMEOUT_CHECK_INTERVAL).await;
            let (now, mut state) = (Instant::now(), self.0.state.lock());
            let is_unresponsive = |pending: &&PendingRequest| {
                pending.deadline.expires_at() <= now && pending.frames_read_before == state.frames_read
            };
            if let Some(pending) = state.pending_requests.values().find(is_unresponsive) {
                return Err(build_timeout_error(&self.0.peer, pending.deadline));
            }
            state.fail_expired_requests(&self.0.peer, now);
        }
    }

    fn close_with_cause(&self, cause: &Error) {
        let state = &mut *self.0.state.lock();
        state.close_cause.get_or_insert_with(|| cause.clone());
        state.output = Vec::new();
        for (_, pending) in state.pending_requests.drain() {
            pending.send_error(cause.clone(), state.batch_count);
        }
    }

    fn build_error(&self, description: &str) -> Error {
        Error::unavailable(format_args!("{} {description}", self.0.peer))
    }

    fn convert_io_error(&self, cause: io::Error) -> Error {
        self.build_error(&format!("dropped the connection: {cause}")).with_source(cause)
    }
}

impl Drop for SocketTask {
    fn drop(&mut self) {
        self.close_with_cause(&self.build_error("was disconnected"));
    }
}

#[cfg(test)]
mod tests {
    use expiry_core::ErrorKind;
    use tokio::io::{AsyncReadExt, duplex};

    use super::*;

    async fn send_write(connection: &Connection, body: &'static str, timeout_millis: u64) -> Error {
        let deadline = CallDeadline::from_timeout(Duration::from_millis(timeout_millis));
        let result = connection.send_request(Request::new(request_code::SEND).body(body), deadline).await;
        result.err().expect("the peer never responds")
    }

    #[tokio::test(start_paused = true)]
    async fn timed_out_write_is_outcome_unknown_only_if_sent() {
        // The first frame blocks the socket, so the later ones stay in `output`.
        let (stream, mut peer) = duplex(1);
        let connection = Connection::new(stream, "peer".into(), None);
        assert_eq!(send_write(&connection, "expired", 0).await.kind(), ErrorKind::Unavailable);
        let send_later = async |body, timeout_millis| {
            sleep(Duration::from_millis(10)).await;
            send_write(&connection, body, timeout_millis).await
        };
        let read_frames = async {
            sleep(Duration::from_millis(20)).await;
            // As after a response, so that the first timeout does not close the connection.
            connection.shared.state.lock().frames_read += 1;
            sleep(Duration::from_millis(500)).await;
            let mut bytes = Vec::new();
            peer.read_to_end(&mut bytes).await.unwrap();
            String::from_utf8_lossy(&bytes).into_owned()
        };
        let close_later = async {
            sleep(Duration::from_secs(2)).await;
            send_write(&connection, "last", 100).await
        };
        let (first, expired, retained, frames, _) = tokio::join!(
            send_write(&connection, "first", 100),
            send_later("expired", 100),
            send_later("retained", 1000),
            read_frames,
            close_later
        );
        let errors = [first, expired, retained];
        let expected_kinds = [ErrorKind::OutcomeUnknown, ErrorKind::Unavailable, ErrorKind::OutcomeUnknown];
        assert_eq!(errors.each_ref().map(Error::kind), expected_kinds);
        assert!(errors.iter().all(|error| error.reason() == Some(ErrorReason::TimedOut)));
        assert!(frames.contains("first") && frames.contains("retained") && !frames.contains("expired"), "{frames:?}");
    }
}
