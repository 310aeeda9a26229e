//! A running shop, and a client for it.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::service::run_service;
use crate::shop::{Settings, Shop};

pub struct Fixture {
    pub client: Client,
    pub shop: Shop,
    shutdown: CancellationToken,
    service_task: JoinHandle<anyhow::Result<()>>,
}

impl Fixture {
    /// Without `timers_url`, the timers share the shop's file.
    pub async fn start_shop(directory: &Path, timers_url: Option<&str>, pay_within: Duration) -> Self {
        let database = directory.join("shop.db");
        let timers_url = timers_url.map_or(format!("sqlite://{}", database.display()), str::to_owned);
        let queue_prefix = format!("shop-{}-{}", std::process::id(), Timestamp::now().as_nanosecond());
        let shop = Shop::open(Settings { database, timers_url, queue_prefix, pay_within }).await.unwrap();
        let (listener, shutdown) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), CancellationToken::new());
        let client = Client(listener.local_addr().unwrap());
        Self {
            client,
            service_task: tokio::spawn(run_service(shop.clone(), listener, shutdown.clone())),
            shop,
            shutdown,
        }
    }

    pub async fn shut_down(self) {
        self.shutdown.cancel();
        self.service_task.await.unwrap().unwrap();
    }
}

#[derive(Clone, Copy)]
pub struct Client(pub SocketAddr);

impl Client {
    pub async fn send_request(self, method: &str, path: &str, body: Value) -> (u16, Value) {
        let body = body.to_string();
        let head =
            format!("{method} {path} HTTP/1.0\r\ncontent-type: application/json\r\ncontent-length: {}", body.len());
        let (mut stream, mut response) = (TcpStream::connect(self.0).await.unwrap(), String::new());
        stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await.unwrap();
        stream.read_to_string(&mut response).await.unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        (head.split(' ').nth(1).unwrap().parse().unwrap(), serde_json::from_str(body).unwrap_or_else(|_| body.into()))
    }

    /// The status of a POST that has no body.
    pub async fn post_without_body(self, path: &str) -> u16 {
        self.send_request("POST", path, Value::Null).await.0
    }

    pub async fn post_json(self, path: &str, body: Value) -> Value {
        self.request_successfully("POST", path, body).await
    }

    pub async fn get(self, path: &str) -> Value {
        self.request_successfully("GET", path, Value::Null).await
    }

    async fn request_successfully(self, method: &str, path: &str, body: Value) -> Value {
        let (status, response) = self.send_request(method, path, body).await;
        assert_eq!(status, 200, "{method} {path}: {response}");
        response
    }

    /// Polls `path` until `is_expected` accepts the response, and returns that response.
    pub async fn poll_until(self, path: &str, is_expected: impl Fn(&Value) -> bool) -> Value {
        let deadline = Instant::now() + Duration::from_mins(1);
        loop {
            let response = self.get(path).await;
            if is_expected(&response) {
                return response;
            }
            assert!(Instant::now() < deadline, "timed out polling {path}; last response: {response}");
            sleep(Duration::from_millis(20)).await;
        }
    }
}
