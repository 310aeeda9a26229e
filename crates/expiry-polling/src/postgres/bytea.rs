//! Decodes `bytea` values whatever `bytea_output` is. Changing that setting would affect the application's transaction.

use sqlx::postgres::{PgRow, PgValueFormat};
use sqlx::{Row, ValueRef};

pub fn read_column(row: &PgRow, column: usize) -> sqlx::Result<Option<Vec<u8>>> {
    let value = row.try_get_raw(column)?;
    if value.is_null() || value.format() == PgValueFormat::Binary {
        return row.try_get_unchecked(column);
    }
    let text = value.as_bytes().map_err(sqlx::Error::Decode)?;
    // The escape format doubles a backslash, so it never starts with `\x`.
    if text.starts_with(br"\x") {
        return row.try_get_unchecked(column);
    }
    let bytes = decode_escape_format(text).ok_or_else(|| sqlx::Error::Decode("invalid escape in a bytea value".into()));
    bytes.map(Some)
}

fn decode_escape_format(mut text: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(text.len());
    loop {
        let (byte, rest) = match text {
            [] => return Some(bytes),
            [b'\\', b'\\', rest @ ..] => (b'\\', rest),
            [b'\\', rest @ ..] => {
                let (digits, rest) = rest.split_at_checked(3)?;
                (u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok()?, rest)
            }
            [byte, rest @ ..] => (*byte, rest),
        };
        bytes.push(byte);
        text = rest;
    }
}
