//! Limits on what each party holds at a time, so that none can take all descriptors or memory.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};

/// Is free again when dropped.
pub(crate) type Seat = Arc<()>;

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the limit of {most_each} {what} is reached")]
pub(crate) struct Full {
    most_each: usize,
    what: &'static str,
}

pub(crate) struct Seats<K> {
    limit: Full,
    /// Each seat is a clone of its party's `Arc`.
    taken: Mutex<HashMap<K, Seat>>,
}

impl<K: Eq + Hash> Seats<K> {
    /// `what` words the refusal, as in "calls for each party".
    pub fn new(most_each: usize, what: &'static str) -> Self {
        Self { limit: Full { most_each, what }, taken: Mutex::default() }
    }

    pub fn take(&self, party: K) -> Result<Seat, Full> {
        let mut taken = self.taken.lock().expect("nothing panics here");
        taken.retain(|_, seats| Arc::strong_count(seats) > 1);
        let seats = taken.entry(party).or_default();
        (Arc::strong_count(seats) <= self.limit.most_each).then(|| seats.clone()).ok_or(self.limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_party_at_the_limit_keeps_out_nobody_else() {
        let seats = Seats::new(5, "seats");
        let mut taken: Vec<_> = std::iter::from_fn(|| seats.take(1000).ok()).collect();
        assert_eq!(taken.len(), 5);
        assert!(seats.take(0).is_ok());
        taken.pop();
        assert!(seats.take(1000).is_ok());
    }
}
