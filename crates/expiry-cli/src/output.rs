//! Standard output and standard error.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};
use serde::Serialize;
use tabwriter::TabWriter;

use crate::{escape, stderr};

/// JSON is written in chunks of this size, since escaping can make a page six times larger.
const JSON_CHUNK_BYTES: usize = 256 << 10;

/// Writes one line to standard error.
pub fn print_diagnostic(text: impl Display) {
    stderr::write_bytes((escape::escape_message(&text.to_string()) + "\n").as_bytes());
}

/// Standard output. A broken pipe is not an error: a command that changes timers still completes, and one that only
/// prints checks [`Output::is_closed`].
pub struct Output {
    pub is_json: bool,
    is_closed: bool,
}

impl Output {
    pub fn new(is_json: bool) -> Self {
        Self { is_json, is_closed: false }
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub fn write(&mut self, bytes: impl AsRef<[u8]>) -> Result<()> {
        let mut stdout = io::stdout().lock();
        match stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => self.is_closed = true,
            written => written.context("cannot write the output")?,
        }
        Ok(())
    }

    pub fn write_json(&mut self, objects: impl IntoIterator<Item: Serialize>) -> Result<()> {
        let mut lines = Vec::new();
        for object in objects {
            escape::append_json_line(&mut lines, &object);
            if lines.len() >= JSON_CHUNK_BYTES {
                self.write(&lines)?;
                lines.clear();
            }
        }
        self.write(lines)
    }

    /// Writes rows in aligned columns.
    pub fn write_table<const N: usize>(&mut self, rows: impl IntoIterator<Item = [impl AsRef<str>; N]>) -> Result<()> {
        let mut table = TabWriter::new(Vec::new());
        for row in rows {
            writeln!(table, "{}", row.map(|cell| escape::escape_message(cell.as_ref())).join("\t"))?;
        }
        let table = String::from_utf8(table.into_inner()?)?;
        self.write(table.lines().flat_map(|line| [line.trim_end_matches(' '), "\n"]).collect::<String>())
    }
}
