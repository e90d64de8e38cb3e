//! The lock around a store's state, which all reactors share.

use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam::utils::CachePadded;
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::state::State;

/// How often a reactor tries for the lock before it sleeps, which is for some tens of microseconds. Most holders are
/// done in one, while a sleeper is woken only after fifty, and others then queue behind it.
const TRIES: usize = 1000;

pub(super) struct StateLock {
    state: RwLock<State>,
    changes: Box<CachePadded<AtomicU64>>,
}

fn spin<Guard>(try_lock: impl Fn() -> Option<Guard>) -> Option<Guard> {
    (0..TRIES).find_map(|_| {
        try_lock().or_else(|| {
            std::hint::spin_loop();
            None
        })
    })
}

impl StateLock {
    pub fn new(state: State) -> Self {
        Self { state: state.into(), changes: Box::default() }
    }

    pub fn read(&self) -> RwLockReadGuard<'_, State> {
        spin(|| self.state.try_read()).unwrap_or_else(|| self.state.read())
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, State> {
        let if_free = || (!self.state.is_locked()).then(|| self.state.try_write()).flatten();
        let guard = spin(if_free).unwrap_or_else(|| self.state.write());
        self.changes.store(self.changes() + 1, Ordering::Relaxed);
        guard
    }

    /// How often it has been taken for writing. Relaxed: whoever has heard of a change in any way sees its count.
    pub fn changes(&self) -> u64 {
        self.changes.load(Ordering::Relaxed)
    }
}
