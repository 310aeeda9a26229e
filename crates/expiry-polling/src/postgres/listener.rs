//! One `LISTEN` connection for all queues of a database.

use std::sync::{Arc, Weak};
use std::time::Duration;

use expiry_core::Deadline;
use expiry_core::backend::{Millis, WakeupTimer};
use parking_lot::Mutex;
use sqlx::postgres::PgListener;
use sqlx::{Executor, PgPool};
use tokio::time::{sleep, timeout};

/// A notification's payload is a queue's id and a due time, separated by a space.
pub const CHANNEL: &str = "expiry";

/// The connection is pinged after this long without a notification.
const PING_INTERVAL: Duration = Duration::from_secs(30);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(5);
const RECONNECT_DELAY: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Listener {
    subscribers: Mutex<Vec<(i32, Weak<WakeupTimer>)>>,
    /// The `watch_queue` call that holds this lock listens for all queues. When it is dropped, the next call takes the
    /// lock.
    listen_lock: tokio::sync::Mutex<()>,
}

impl Listener {
    pub async fn watch_queue(&self, pool: &PgPool, queue: i32, wakeup_timer: WakeupTimer) {
        let wakeup_timer = Arc::new(wakeup_timer);
        self.subscribers.lock().push((queue, Arc::downgrade(&wakeup_timer)));
        wakeup_timer.wake_now();
        let _listen_guard = self.listen_lock.lock().await;
        loop {
            let Err(error) = self.receive_notifications(pool).await;
            tracing::debug!(%error, "LISTEN failed; workers poll until it reconnects");
            sleep(RECONNECT_DELAY).await;
        }
    }

    async fn receive_notifications(&self, pool: &PgPool) -> sqlx::Result<!> {
        let mut listener = PgListener::connect_with(pool).await?;
        listener.eager_reconnect(false);
        timeout(RESPONSE_TIMEOUT, listener.listen(CHANNEL)).await.map_err(std::io::Error::from)??;
        // Notifications are lost while there is no listener, so every queue must poll.
        self.notify_subscribers(None, Millis(0));
        loop {
            while let Ok(notification) = timeout(PING_INTERVAL, listener.try_recv()).await {
                let notification = notification?.ok_or(std::io::Error::from(std::io::ErrorKind::ConnectionReset))?;
                if let Some((queue, due)) = notification.payload().split_once(' ')
                    && let (Ok(queue), Ok(due)) = (queue.parse(), due.parse())
                {
                    self.notify_subscribers(Some(queue), Millis(due).min(Millis::MAX));
                }
            }
            timeout(RESPONSE_TIMEOUT, listener.execute("SELECT 1")).await.map_err(std::io::Error::from)??;
        }
    }

    fn notify_subscribers(&self, target_queue: Option<i32>, due: Millis) {
        self.subscribers.lock().retain(|(queue, wakeup_timer)| {
            let Some(wakeup_timer) = wakeup_timer.upgrade() else { return false };
            if target_queue.is_none_or(|target_queue| target_queue == *queue) {
                wakeup_timer.schedule_wakeup(Deadline::At(due));
            }
            true
        });
    }
}
