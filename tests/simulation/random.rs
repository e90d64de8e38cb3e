//! A history's random choices.

use std::cell::RefCell;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

pub struct Random(RefCell<SmallRng>);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(SmallRng::seed_from_u64(seed).into())
    }

    pub fn below(&self, limit: u64) -> u64 {
        self.0.borrow_mut().random_range(0..limit)
    }

    pub fn index(&self, len: usize) -> usize {
        self.below(len as u64) as usize
    }

    pub fn one_in(&self, count: u64) -> bool {
        self.below(count) == 0
    }

    pub fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.index(choices.len())]
    }

    pub fn up_to(&self, span: Duration) -> Duration {
        Duration::from_nanos(self.below(span.as_nanos() as u64))
    }

    pub fn seed(&self) -> u64 {
        self.below(u64::MAX)
    }
}
