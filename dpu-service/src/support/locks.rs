//! Locks that are named by a string, and exist only while somebody holds or awaits them. For Tokio's tasks.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

type Table = HashMap<String, Weak<tokio::sync::Mutex<()>>>;
pub(crate) type HeldLocks = HashMap<String, Lock>;

#[derive(Clone, Default)]
pub(crate) struct Locks(Arc<Mutex<Table>>);

pub(crate) struct Lock {
    locks: Locks,
    name: String,
    guard: OwnedMutexGuard<()>,
}

impl Locks {
    /// Those who wait get it in order.
    pub async fn lock(&self, name: &str) -> Lock {
        let mutex = {
            let mut table = self.0.lock();
            let entry = table.entry(name.into()).or_default();
            let mutex = entry.upgrade().unwrap_or_default();
            *entry = Arc::downgrade(&mutex);
            mutex
        };
        Lock { locks: self.clone(), name: name.into(), guard: mutex.lock_owned().await }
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

    pub fn names(&self) -> BTreeSet<String> {
        self.0.lock().keys().cloned().collect()
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let mut table = self.locks.0.lock();
        if Arc::strong_count(OwnedMutexGuard::mutex(&self.guard)) == 1 {
            table.remove(&self.name);
        }
    }
}
