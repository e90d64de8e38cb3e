//! Locks that are named by a string, and last only while somebody holds or awaits them. For Tokio's tasks.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

pub(crate) type Lock = OwnedMutexGuard<()>;
pub(crate) type HeldLocks = HashMap<String, Lock>;

#[derive(Default)]
pub(crate) struct Locks(Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>);

impl Locks {
    /// Those who wait get it in order.
    pub async fn lock(&self, name: &str) -> Lock {
        let mutex = {
            let mut table = self.0.lock();
            // Unused names go before the table would grow, so that it stays near the most that were in use.
            if table.len() == table.capacity() {
                table.retain(|_, mutex| mutex.strong_count() > 0);
            }
            let entry = table.entry(name.into()).or_default();
            let mutex = entry.upgrade().unwrap_or_default();
            *entry = Arc::downgrade(&mutex);
            mutex
        };
        mutex.lock_owned().await
    }

    /// Takes them in the order of their names, so that two callers cannot wait for each other.
    pub async fn lock_all(&self, names: &BTreeSet<String>) -> HeldLocks {
        let mut held = HashMap::new();
        for name in names {
            held.insert(name.clone(), self.lock(name).await);
        }
        held
    }

    /// How many hold or await the lock.
    pub fn users(&self, name: &str) -> usize {
        self.0.lock().get(name).map_or(0, Weak::strong_count)
    }

    /// All that are in use, and perhaps some that were.
    pub fn names(&self) -> BTreeSet<String> {
        self.0.lock().keys().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn unused_names_are_forgotten_and_held_ones_are_not() {
        let locks = Locks::default();
        let _held = locks.lock("held").await;
        for number in 0..1000 {
            drop(locks.lock(&number.to_string()).await);
        }
        assert!(locks.names().len() < 100);
        assert_eq!((locks.users("held"), locks.users("999")), (1, 0));
    }
}
