//! The fields that both formats use. Reading one checks it against the contract's limits.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use expiry_core::backend::{Millis, ceil_millis};
use expiry_core::{Key, Timer};

use super::{DecodeError, TRUNCATED_FIELD};

const MAX_ERROR_BYTES: usize = 1024;

pub(super) trait PutFields: BufMut {
    fn put_text(&mut self, text: &str) {
        self.put_u16(text.len() as u16);
        self.put_slice(text.as_bytes());
    }

    fn put_error(&mut self, error: &str) {
        self.put_text(&error[..error.floor_char_boundary(MAX_ERROR_BYTES)]);
    }

    fn put_last_error(&mut self, error: Option<&str>) {
        self.put_u8(error.is_some().into());
        error.into_iter().for_each(|error| self.put_error(error));
    }

    fn put_payload(&mut self, payload: &[u8]) {
        self.put_u32(payload.len() as u32);
        self.put_slice(payload);
    }

    fn put_duration(&mut self, duration: Duration) {
        self.put_u64(ceil_millis(duration));
    }
}

impl PutFields for Vec<u8> {}

/// The unread part of a record's body.
pub(super) struct FieldReader<'a>(pub &'a [u8]);

impl<'a> FieldReader<'a> {
    /// Reads entries up to the end. One invalid entry fails the whole record, so none is applied in part.
    pub fn read_entries<T>(
        mut self,
        read: impl Fn(&mut Self) -> Result<T, DecodeError>,
    ) -> Result<Vec<(Key, T)>, DecodeError> {
        let mut entries = Vec::new();
        while !self.0.is_empty() {
            let key = self.read_text()?;
            Key::check_limits(key).map_err(|_| DecodeError::Foreign("it holds an invalid key"))?;
            entries.push((key.into(), read(&mut self)?));
        }
        Ok(entries)
    }

    pub fn read_flag(&mut self) -> Result<bool, DecodeError> {
        match self.0.try_get_u8()? {
            flag @ (0 | 1) => Ok(flag == 1),
            _ => Err(DecodeError::Foreign("it holds an invalid flag")),
        }
    }

    pub fn read_offset(&mut self) -> Result<i64, DecodeError> {
        self.0.try_get_u64()?.try_into().map_err(|_| DecodeError::Foreign("it holds a negative offset"))
    }

    pub fn read_time(&mut self) -> Result<Millis, DecodeError> {
        let time = Millis(self.0.try_get_u64()?);
        if time <= Millis::MAX { Ok(time) } else { Err(DecodeError::Foreign("it holds a time past the year 9999")) }
    }

    pub fn read_duration(&mut self) -> Result<Duration, DecodeError> {
        Ok(Duration::from_millis(self.0.try_get_u64()?))
    }

    pub fn read_error(&mut self) -> Result<String, DecodeError> {
        match self.read_text()? {
            error if error.len() <= MAX_ERROR_BYTES => Ok(error.to_owned()),
            _ => Err(DecodeError::Foreign("it holds an error above the size limit")),
        }
    }

    pub fn read_last_error(&mut self) -> Result<Option<String>, DecodeError> {
        self.read_flag()?.then(|| self.read_error()).transpose()
    }

    /// Returns a copy, so that one timer does not retain a whole fetch response.
    pub fn read_payload(&mut self) -> Result<Bytes, DecodeError> {
        match self.0.try_get_u32()? as usize {
            length @ ..=Timer::MAX_PAYLOAD_BYTES => self.read_bytes(length).map(Bytes::copy_from_slice),
            _ => Err(DecodeError::Foreign("it holds a payload above the size limit")),
        }
    }

    fn read_text(&mut self) -> Result<&'a str, DecodeError> {
        let length = self.0.try_get_u16()?.into();
        str::from_utf8(self.read_bytes(length)?).map_err(|_| DecodeError::Foreign("it holds text that is not UTF-8"))
    }

    fn read_bytes(&mut self, length: usize) -> Result<&'a [u8], DecodeError> {
        self.0.split_off(..length).ok_or(TRUNCATED_FIELD)
    }
}
