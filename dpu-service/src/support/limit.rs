//! Limits on what each caller holds at a time, so that none can take all descriptors or memory.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::Mutex;

/// One unit of a limit, which is free again once the permit is dropped.
pub(crate) type Permit = Arc<()>;

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the limit of {max_each} {what} is reached")]
pub(crate) struct LimitReached {
    max_each: usize,
    what: &'static str,
}

pub(crate) struct PerCallerLimit<K> {
    limit: LimitReached,
    /// Each permit is a clone of its caller's `Arc`, so the reference count is the number held.
    taken: Mutex<HashMap<K, Permit>>,
}

impl<K: Eq + Hash> PerCallerLimit<K> {
    /// `what` words the refusal, as in "calls for each party".
    pub fn new(max_each: usize, what: &'static str) -> Self {
        Self { limit: LimitReached { max_each, what }, taken: Mutex::default() }
    }

    pub fn take(&self, caller: K) -> Result<Permit, LimitReached> {
        let mut taken = self.taken.lock();
        taken.retain(|_, permits| Arc::strong_count(permits) > 1);
        let permits = taken.entry(caller).or_default();
        (Arc::strong_count(permits) <= self.limit.max_each).then(|| permits.clone()).ok_or(self.limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caller_at_the_limit_keeps_out_nobody_else() {
        let limit = PerCallerLimit::new(5, "permits");
        let mut taken: Vec<_> = std::iter::from_fn(|| limit.take(1000).ok()).collect();
        assert_eq!(taken.len(), 5);
        assert!(limit.take(0).is_ok());
        taken.pop();
        assert!(limit.take(1000).is_ok());
    }
}
