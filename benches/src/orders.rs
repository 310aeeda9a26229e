//! The timers that every workload uses, built cheaply enough not to distort an in-process measurement.

use std::ops::Range;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use compact_str::CompactString;
use expiry::Timer;

const PREFIX: &[u8] = b"order:";
const DIGITS: Range<usize> = PREFIX.len()..PREFIX.len() + 12;
const MODULUS: u64 = 1_000_000_000_000;
const SCRAMBLE: u64 = 2_654_435_761;
const UNSCRAMBLE: u64 = 443_645_525_841;
const HALF_HOUR_MS: u64 = 30 * 60_000;

/// One timer to schedule, on expiry or on a peer.
pub struct Order {
    /// `order:` and twelve digits, then any padding.
    pub key: CompactString,
    /// Always a whole millisecond, so that rounding does not count as lateness.
    pub deadline: SystemTime,
    /// One static buffer, shared by all orders.
    pub payload: Bytes,
}

impl From<Order> for Timer {
    #[inline]
    fn from(order: Order) -> Self {
        Timer::at(order.key.as_str(), order.deadline).payload(order.payload)
    }
}

/// Builds the order with a given index, and recovers the index from its key.
#[derive(Clone, Copy)]
pub struct OrderFactory {
    padding: &'static str,
    payload: &'static [u8],
    created: SystemTime,
}

impl OrderFactory {
    /// The length of a key without padding.
    pub const KEY_BYTES: usize = DIGITS.end;
    /// The length of the standard payload.
    pub const PAYLOAD_BYTES: usize = 64;

    /// Leaks the padding and the payload, which is random so that no store can compress it.
    pub fn new(key_bytes: usize, payload_bytes: usize) -> Self {
        let mut payload = vec![0; payload_bytes];
        fastrand::Rng::with_seed(1).fill(&mut payload);
        let padding = "-".repeat(key_bytes.saturating_sub(Self::KEY_BYTES)).leak();
        Self { padding, payload: payload.leak(), created: compute_deadline(Duration::ZERO) }
    }

    /// Consecutive indexes give keys that are not adjacent in sort order.
    #[inline]
    pub fn key(&self, index: u64) -> CompactString {
        let mut text = [0; DIGITS.end];
        text[..PREFIX.len()].copy_from_slice(PREFIX);
        let mut number = multiply_modulo(index, SCRAMBLE);
        for digit in text[DIGITS].iter_mut().rev() {
            *digit = b'0' + (number % 10) as u8;
            number /= 10;
        }
        let mut key = CompactString::from_utf8(text).expect("the key is ASCII");
        key.push_str(self.padding);
        key
    }

    /// The inverse of [`key`](Self::key).
    #[inline]
    pub fn parse_index(key: &str) -> u64 {
        let number = key.as_bytes()[DIGITS].iter().fold(0, |number, digit| number * 10 + u64::from(digit - b'0'));
        multiply_modulo(number, UNSCRAMBLE)
    }

    /// An order that is due at `deadline`.
    #[inline]
    pub fn build_due_at(&self, index: u64, deadline: SystemTime) -> Order {
        Order { key: self.key(index), deadline, payload: Bytes::from_static(self.payload) }
    }

    /// An order that is due in 30 to 60 minutes.
    #[inline]
    pub fn build_far_ahead(&self, index: u64) -> Order {
        self.build_due_at(index, self.created + pick_seeded_duration(index, HALF_HOUR_MS..2 * HALF_HOUR_MS))
    }
}

/// The first whole millisecond that is more than `delay` away.
pub fn compute_deadline(delay: Duration) -> SystemTime {
    let since_epoch = (SystemTime::now() + delay).duration_since(UNIX_EPOCH).expect("the clock is past 1970");
    UNIX_EPOCH + Duration::from_millis(since_epoch.as_millis() as u64 + 1)
}

/// A pseudo-random duration in `range`, always the same for one `seed`.
#[inline]
pub fn pick_seeded_duration(seed: u64, range: Range<u64>) -> Duration {
    Duration::from_millis(fastrand::Rng::with_seed(seed).u64(range))
}

/// `a * b % MODULUS` for factors below the modulus, without a slow 128-bit division.
#[inline]
fn multiply_modulo(a: u64, b: u64) -> u64 {
    const ROOT: u64 = MODULUS.isqrt();
    (a / ROOT * b % MODULUS * ROOT + a % ROOT * b) % MODULUS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_index_inverts_scrambled_key() {
        assert_eq!(OrderFactory::new(18, 0).key(1_000), "order:654435761000");
        let padded = OrderFactory::new(200, 0);
        for index in [0, 1, 999_999, 1_000_000, MODULUS - 1] {
            let key = padded.key(index);
            assert_eq!((key.len(), OrderFactory::parse_index(&key)), (200, index));
        }
    }
}
