use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::{Duration, Instant};

use expiry_testkit::Proxy;

const TEST_TIMEOUT: Duration = Duration::from_secs(30);
const OBSERVATION_WINDOW: Duration = Duration::from_millis(200);

/// A proxy for a server that echoes each byte, and the bytes that reached that server.
fn start_echo_proxy() -> (Proxy, Receiver<u8>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy = Proxy::start(&listener.local_addr().unwrap().to_string()).unwrap();
    let (sender, received) = channel();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let (sender, mut byte) = (sender.clone(), [0]);
            thread::spawn(move || {
                while stream.read_exact(&mut byte).and_then(|()| stream.write_all(&byte)).is_ok() {
                    let _ = sender.send(byte[0]);
                }
            });
        }
    });
    (proxy, received)
}

fn connect(proxy: &Proxy) -> TcpStream {
    let mut stream = TcpStream::connect(proxy.url()).unwrap();
    stream.write_all(&[0]).unwrap();
    assert_eq!(read_response(&mut stream, TEST_TIMEOUT), Ok(0));
    stream
}

fn read_response(stream: &mut TcpStream, timeout: Duration) -> Result<u8, ErrorKind> {
    let mut byte = [0];
    stream.set_read_timeout(Some(timeout)).unwrap();
    stream.read_exact(&mut byte).map(|()| byte[0]).map_err(|error| error.kind())
}

#[test]
fn url_replaces_only_address() {
    let ports = expiry_testkit::Ports::reserve().unwrap();
    let proxy = Proxy::start(&format!("postgres://shop:a:b@127.0.0.1:{}/orders?queue=a@b", ports.main)).unwrap();
    assert_eq!(proxy.url(), format!("postgres://shop:a:b@127.0.0.1:{}/orders?queue=a@b", proxy.port()));
    assert!(Proxy::start("redis://localhost/0").is_err());
}

#[test]
fn cut_closes_open_connections_and_allows_new_ones() {
    let (proxy, _) = start_echo_proxy();
    let mut stream = connect(&proxy);
    proxy.close_connections();
    assert_eq!(read_response(&mut stream, TEST_TIMEOUT), Err(ErrorKind::UnexpectedEof));
    connect(&proxy);
}

#[test]
fn refuse_rejects_connections_until_heal() {
    let (proxy, _) = start_echo_proxy();
    proxy.refuse();
    assert!(TcpStream::connect(proxy.url()).is_err());
    proxy.clear_faults();
    connect(&proxy);
}

#[test]
fn stall_holds_traffic_and_loses_none() {
    let (proxy, received) = start_echo_proxy();
    let mut stream = connect(&proxy);
    assert_eq!(received.recv(), Ok(0));
    proxy.stall();
    stream.write_all(&[1]).unwrap();
    assert!(received.recv_timeout(OBSERVATION_WINDOW).is_err());
    proxy.clear_faults();
    assert_eq!(read_response(&mut stream, TEST_TIMEOUT), Ok(1));
}

#[test]
fn lose_replies_forwards_request_and_drops_response() {
    let (proxy, received) = start_echo_proxy();
    let mut stream = connect(&proxy);
    proxy.lose_replies();
    stream.write_all(&[1]).unwrap();
    assert_eq!(received.iter().take(2).collect::<Vec<_>>(), [0, 1]);
    assert_eq!(read_response(&mut stream, OBSERVATION_WINDOW), Err(ErrorKind::WouldBlock));
}

#[test]
fn delay_lengthens_the_round_trip() {
    let (proxy, _) = start_echo_proxy();
    proxy.delay(OBSERVATION_WINDOW);
    let start = Instant::now();
    connect(&proxy);
    assert!(start.elapsed() >= OBSERVATION_WINDOW);
}
