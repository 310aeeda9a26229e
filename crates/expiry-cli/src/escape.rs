//! Escapes user-supplied text, so that a terminal does not interpret it as control sequences.

use std::fmt::Write as _;
use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

/// Whether `c` is a control character, a line or paragraph separator, or a bidirectional formatting character.
fn needs_escaping(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes a key or payload to one line, in the syntax of a shell's `$'…'` quoting.
pub fn escape_value(bytes: impl AsRef<[u8]>) -> String {
    let mut escaped = String::new();
    for chunk in bytes.as_ref().utf8_chunks() {
        escaped += &escape_message(&chunk.valid().replace('\\', r"\\"));
        escaped.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    escaped
}

/// Escapes a message to one line. Backslashes are not escaped, since `text` may contain an escaped value.
pub fn escape_message(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        let _ = match c {
            _ if !needs_escaping(c) => escaped.write_char(c),
            _ if c.is_ascii() => write!(escaped, "{}", (c as u8).escape_ascii()),
            _ => write!(escaped, "\\u{:04x}", c as u32),
        };
    }
    escaped
}

/// Appends `object` as a line of JSON.
pub fn append_json_line(buffer: &mut Vec<u8>, object: &impl Serialize) {
    object.serialize(&mut Serializer::with_formatter(&mut *buffer, EscapingFormatter)).expect("plain data serializes");
    buffer.push(b'\n');
}

/// Escapes every character for which [`needs_escaping`] is true. JSON itself requires escapes only below U+0020.
struct EscapingFormatter;

impl Formatter for EscapingFormatter {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, writer: &mut W, fragment: &str) -> io::Result<()> {
        if fragment.is_ascii() && !fragment.contains('\x7f') {
            return writer.write_all(fragment.as_bytes());
        }
        fragment.chars().try_for_each(|c| match needs_escaping(c) {
            true => write!(writer, "\\u{:04x}", c as u32),
            false => writer.write_all(c.encode_utf8(&mut [0; 4]).as_bytes()),
        })
    }
}
