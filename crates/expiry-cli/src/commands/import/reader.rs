//! Reads and parses the input on a separate thread, at most `MAX_PREFETCHED_CHUNKS` ahead of the store.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use expiry::Timer;
use tokio::sync::mpsc;

use crate::timer_line;

/// A chunk holds the lines of one read, so that a slow writer's lines are not delayed until a batch is full.
const READ_BUFFER_BYTES: usize = 128 << 10;
const MAX_PREFETCHED_CHUNKS: usize = 8;
/// Fits the largest payload with every byte escaped as `\u0000`.
const MAX_LINE_BYTES: usize = 8 * Timer::MAX_PAYLOAD_BYTES;

/// Consecutive lines.
#[derive(Default)]
pub struct Chunk {
    pub timers: Vec<Timer>,
    /// The line number of each of `timers`.
    pub line_numbers: Vec<u64>,
    /// The line number and error message of each invalid line.
    pub rejected: Vec<(u64, String)>,
    pub last_line: u64,
    pub bytes_read: u64,
    /// `Some` in the last chunk: `Ok` at the end of the input, or the read error.
    pub end: Option<Result<()>>,
}

pub struct Input {
    source: Box<dyn Read + Send>,
    /// The size of a regular file.
    pub byte_count: Option<u64>,
}

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        if path == Path::new("-") {
            return Ok(Self { source: Box::new(io::stdin()), byte_count: None });
        }
        // The message about a missing file would show the URL's password.
        if path.to_string_lossy().contains("://") {
            let message =
                "import reads a file, not a URL; name the store with --url, and pipe `export` into `import -`";
            return Err(expiry::Error::invalid_input(message).into());
        }
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        let metadata = file.metadata()?;
        ensure!(!metadata.is_dir(), "{} is a directory; name a JSON Lines file", path.display());
        Ok(Self { source: Box::new(file), byte_count: metadata.is_file().then_some(metadata.len()) })
    }

    pub fn spawn_reader(self) -> Reader {
        let (sender, receiver) = mpsc::channel(MAX_PREFETCHED_CHUNKS);
        std::thread::spawn(move || {
            let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(self.source);
            let mut line_reader =
                LineReader { text: BufReader::with_capacity(READ_BUFFER_BYTES, text), line_number: 0, bytes_read: 0 };
            loop {
                let chunk = line_reader.read_chunk();
                let is_last = chunk.end.is_some();
                if sender.blocking_send(chunk).is_err() || is_last {
                    return;
                }
            }
        });
        Reader(receiver)
    }
}

pub struct Reader(mpsc::Receiver<Chunk>);

impl Reader {
    /// Returns all lines that have been parsed, merged into one chunk. Cancel safe.
    pub async fn next_chunk(&mut self) -> Chunk {
        let mut chunks = Vec::new();
        self.0.recv_many(&mut chunks, MAX_PREFETCHED_CHUNKS).await;
        let joined = chunks.into_iter().reduce(|mut earlier, later| {
            earlier.timers.extend(later.timers);
            earlier.line_numbers.extend(later.line_numbers);
            earlier.rejected.extend(later.rejected);
            Chunk { last_line: later.last_line, bytes_read: later.bytes_read, end: later.end, ..earlier }
        });
        joined.expect("the reader thread sends a chunk with `end` set before it returns")
    }
}

struct LineReader<R> {
    text: BufReader<R>,
    line_number: u64,
    bytes_read: u64,
}

impl<R: Read> LineReader<R> {
    fn read_chunk(&mut self) -> Chunk {
        let (mut chunk, mut line) = (Chunk::default(), Vec::new());
        loop {
            match self.read_line(&mut line) {
                Err(error) => chunk.end = Some(Err(anyhow!("cannot read line {}: {error}", self.line_number + 1))),
                Ok(0) => chunk.end = Some(Ok(())),
                Ok(byte_count) if byte_count > MAX_LINE_BYTES => {
                    chunk
                        .rejected
                        .push((self.line_number, "longer than 2 MiB; put each timer on a line of its own".into()));
                }
                Ok(_) if line.trim_ascii().is_empty() => {}
                Ok(_) => match timer_line::parse_line(line.trim_ascii_end()) {
                    Ok(timer) => {
                        chunk.timers.push(timer);
                        chunk.line_numbers.push(self.line_number);
                    }
                    Err(cause) => chunk.rejected.push((self.line_number, format!("{cause:#}"))),
                },
            }
            if chunk.end.is_some() || !self.text.buffer().contains(&b'\n') {
                return Chunk { last_line: self.line_number, bytes_read: self.bytes_read, ..chunk };
            }
        }
    }

    /// Returns the line's full length in bytes, but stores at most `MAX_LINE_BYTES` of it in `line`.
    fn read_line(&mut self, line: &mut Vec<u8>) -> io::Result<usize> {
        line.clear();
        let mut byte_count = self.text.by_ref().take(MAX_LINE_BYTES as u64).read_until(b'\n', line)?;
        if byte_count == MAX_LINE_BYTES && !line.ends_with(b"\n") {
            byte_count += self.text.skip_until(b'\n')?;
        }
        self.line_number += u64::from(byte_count > 0);
        self.bytes_read += byte_count as u64;
        Ok(byte_count)
    }
}
