//! Generates random operations whose results do not depend on the machine's speed: every generated time has either
//! passed by the next step or is at least an hour in the future.

use expiry_core::backend::transition::Op;
use expiry_core::backend::{Millis, Write};
use fastrand::Rng;

use crate::cases::prelude::*;

pub struct OperationGenerator {
    pub random: Rng,
    key_count: usize,
    start: Millis,
    /// The most recent claims, including those whose tokens are stale.
    claims: Vec<(Key, Token)>,
}

impl OperationGenerator {
    pub fn new(seed: u64, key_count: usize) -> Self {
        Self { random: Rng::with_seed(seed), key_count, start: Millis::floor(now()), claims: Vec::new() }
    }

    pub fn generate_key(&mut self) -> Key {
        format_key(self.random.usize(..self.key_count)).into()
    }

    pub fn record_claims(&mut self, claims: &[Claim]) {
        let mut claims: Vec<_> = claims.iter().map(|claim| (claim.key.clone(), claim.token)).collect();
        // Sort, so that the backend's claim order does not affect the operations that a seed generates.
        claims.sort_by(|a, b| a.0.cmp(&b.0));
        self.claims.extend(claims);
        self.claims.drain(..self.claims.len().saturating_sub(self.key_count));
    }

    pub fn generate_operation(&mut self) -> (Key, Op) {
        if self.random.u8(..5) < 2 { self.generate_settle() } else { self.generate_client_write() }
    }

    pub fn generate_client_write(&mut self) -> (Key, Op) {
        match self.random.u8(..10) {
            0..5 => self.generate_schedule(),
            5..7 => self.generate_cancel(),
            7..9 => (self.generate_key(), Op::Reschedule(self.generate_deadline())),
            _ => (self.generate_key(), Op::Retry),
        }
    }

    pub fn generate_cancel(&mut self) -> (Key, Op) {
        (self.generate_key(), Op::Cancel)
    }

    pub fn generate_schedule(&mut self) -> (Key, Op) {
        let payload: Vec<_> = (0..self.random.usize(..4)).map(|_| self.random.u8(..)).collect();
        let timer = Timer::new(self.generate_key(), self.generate_deadline()).payload(payload);
        let timer = if self.random.u8(..5) == 0 { timer.keep_existing() } else { timer };
        let timer = if self.random.u8(..8) == 0 { timer.history(self.generate_history()) } else { timer };
        let Write { key, op } = timer.into();
        (key, op)
    }

    pub fn generate_settle(&mut self) -> (Key, Op) {
        let known_claim = self.random.choice(&self.claims).cloned();
        let (key, token) = known_claim.unwrap_or_else(|| (self.generate_key(), Token(self.random.u64(..))));
        let key = if self.random.u8(..20) == 0 { self.generate_key() } else { key };
        (key, Op::Settle(token, self.generate_outcome()))
    }

    pub fn generate_outcome(&mut self) -> Outcome {
        match self.random.u8(..10) {
            0 | 1 => Outcome::Done,
            2 => Outcome::Retry { after: self.generate_delay(), error: self.generate_error() },
            3 => Outcome::Snooze(self.generate_deadline()),
            4 => Outcome::Again(self.generate_deadline()),
            5 => Outcome::Dead { error: self.generate_error() },
            6 => Outcome::Release { after: self.generate_delay() },
            7 => Outcome::Extend(self.generate_long_delay()),
            // A 1 ms lease expires before the next step.
            _ => Outcome::Extend(ms(1)),
        }
    }

    pub fn generate_long_delay(&mut self) -> Duration {
        HOUR * self.random.u32(1..20)
    }

    fn generate_delay(&mut self) -> Duration {
        if self.random.u8(..3) == 0 { self.generate_long_delay() } else { ms(self.random.u64(..2)) }
    }

    fn generate_deadline(&mut self) -> Deadline {
        match self.random.u8(..6) {
            0..3 => Deadline::At(Millis(self.start.0 - self.random.u64(..100_000))),
            3 => Deadline::At(self.start + self.generate_long_delay()),
            _ => Deadline::After(self.generate_delay()),
        }
    }

    fn generate_error(&mut self) -> String {
        format!("error {}", self.random.u8(..))
    }

    fn generate_history(&mut self) -> History {
        let last_error = self.random.bool().then(|| self.generate_error());
        History { attempts: self.random.u32(..3), claimed: self.random.bool(), dead: self.random.bool(), last_error }
    }
}
