//! Forwards the bytes of proxied connections under the current faults.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

const CHUNK_BYTES: usize = 64 * 1024;
const CHUNKS_IN_FLIGHT: usize = 256;

#[derive(Default)]
pub struct Conditions {
    pub server: String,
    pub stalled: bool,
    pub drops_responses: bool,
    pub one_way_delay: Duration,
}

#[derive(Default)]
pub struct Network {
    conditions: Mutex<Conditions>,
    changed: Condvar,
    connections: Mutex<Vec<Weak<Connection>>>,
}

/// One client's connection, and the proxy's connection to the server on its behalf.
pub struct Connection {
    client: TcpStream,
    server: TcpStream,
    /// Whether response bytes were discarded.
    has_lost_bytes: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Request,
    Response,
}

struct Chunk {
    bytes: Vec<u8>,
    read_at: Instant,
}

impl Network {
    pub fn new(server: &str) -> Self {
        let network = Self::default();
        network.update_conditions(|conditions| conditions.server = server.to_owned());
        network
    }

    pub fn update_conditions(&self, change: impl FnOnce(&mut Conditions)) {
        change(&mut self.conditions.lock());
        self.changed.notify_all();
    }

    pub fn close(&self, predicate: impl Fn(&Connection) -> bool) {
        self.connections
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|connection| predicate(connection))
            .for_each(|connection| connection.close());
    }

    pub fn connect(self: &Arc<Self>, client: TcpStream) -> io::Result<()> {
        let address = self.conditions.lock().server.clone();
        let server = TcpStream::connect(address)?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let connection = Arc::new(Connection { client, server, has_lost_bytes: AtomicBool::new(false) });
        let mut connections = self.connections.lock();
        connections.retain(|connection| connection.strong_count() > 0);
        connections.push(Arc::downgrade(&connection));

        // Reading continues while the writer sleeps for a delay, so that latency does not limit throughput.
        for direction in [Direction::Request, Direction::Response] {
            let (sender, receiver) = sync_channel(CHUNKS_IN_FLIGHT);
            let (reading, writing, network) = (connection.clone(), connection.clone(), self.clone());
            thread::spawn(move || read_chunks(reading.select_streams(direction).0, &sender));
            thread::spawn(move || network.write_chunks(&writing, direction, receiver));
        }
        Ok(())
    }

    fn write_chunks(&self, connection: &Connection, direction: Direction, chunks: Receiver<Chunk>) {
        let mut destination = connection.select_streams(direction).1;
        for chunk in chunks {
            let mut conditions = self.conditions.lock();
            self.changed.wait_while(&mut conditions, |conditions| conditions.stalled);
            if direction == Direction::Response && (conditions.drops_responses || connection.has_lost_bytes()) {
                connection.has_lost_bytes.store(true, Ordering::SeqCst);
                continue;
            }
            let delay = conditions.one_way_delay.saturating_sub(chunk.read_at.elapsed());
            drop(conditions);
            thread::sleep(delay);
            if destination.write_all(&chunk.bytes).is_err() {
                return connection.close();
            }
        }
        let _ = destination.shutdown(Shutdown::Write);
    }
}

impl Connection {
    pub fn has_lost_bytes(&self) -> bool {
        self.has_lost_bytes.load(Ordering::SeqCst)
    }

    /// Returns the source and the destination of `direction`.
    fn select_streams(&self, direction: Direction) -> (&TcpStream, &TcpStream) {
        match direction {
            Direction::Request => (&self.client, &self.server),
            Direction::Response => (&self.server, &self.client),
        }
    }

    fn close(&self) {
        let _ = self.client.shutdown(Shutdown::Both);
        let _ = self.server.shutdown(Shutdown::Both);
    }
}

fn read_chunks(mut source: &TcpStream, chunks: &SyncSender<Chunk>) {
    let mut buffer = vec![0; CHUNK_BYTES];
    while let Ok(length @ 1..) = source.read(&mut buffer) {
        if chunks.send(Chunk { bytes: buffer[..length].to_vec(), read_at: Instant::now() }).is_err() {
            return;
        }
    }
}
