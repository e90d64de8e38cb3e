//! The store as its volume uses it. Each method takes the calling reactor's [`Disk`].
//!
//! A future that changes the store must run to its end.

mod calls;
mod change;
mod follow;
mod lock;
mod open;
mod recent;
mod resumed;
mod sync;
mod transfer;
mod upkeep;
mod values;

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use forebay_calls::{Error, Kind, Usage};
use forebay_nvme::Status;
use lock::StateLock;
use parking_lot::{RwLockReadGuard, RwLockWriteGuard};
pub use recent::Recent;
pub use transfer::Destination;

use crate::memory::{Charge, IndexMemory};
pub use crate::state::{Caller, Condition};
use crate::state::{Mode, State};

#[derive(Clone)]
pub struct StoreOptions {
    /// The volume's UUID.
    pub volume: [u8; 16],
    /// Then it follows whoever writes the volume.
    pub read_only: bool,
    /// It must differ from one opening to the next.
    pub seed: u64,
    /// That of the volume's owner.
    pub memory: Arc<IndexMemory>,
}

pub struct Store {
    options: StoreOptions,
    kind: Kind,
    state: StateLock,
    /// Says what the state's mode does, for those who need nothing else of it. Relaxed: the lock decides.
    is_retired: AtomicBool,
    /// Whoever writes the log or trims has it. On a follower, whoever reads the log.
    turn: tokio::sync::Mutex<()>,
    /// Whoever changes names has it. It comes before the turn.
    naming: tokio::sync::Mutex<()>,
    /// How often a follower has begun to read the root. Sequentially consistent: a reading serves each caller that saw
    /// a lower number.
    readings: AtomicU64,
    /// The number of the last one that has succeeded.
    last_reading: AtomicU64,
}

impl Store {
    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn is_follower(&self) -> bool {
        self.options.read_only
    }

    /// Whether it has been closed, or a follower has found something else in its place.
    pub fn is_retired(&self) -> bool {
        self.is_retired.load(Ordering::Relaxed)
    }

    pub fn usage(&self) -> Usage {
        self.state.read().usage()
    }

    /// For when its volume has another owner.
    pub fn charge_to(&self, memory: Arc<IndexMemory>) {
        let mut state = self.state.write();
        state.charge = Charge::new(memory);
        state.update_charge();
    }

    fn mark_retired(&self, state: &mut State) {
        state.mode = Mode::Retired;
        self.is_retired.store(true, Ordering::Relaxed);
    }

    fn live(&self) -> Result<RwLockWriteGuard<'_, State>, Error> {
        unless_retired(self.state.write())
    }

    fn view(&self) -> Result<RwLockReadGuard<'_, State>, Error> {
        unless_retired(self.state.read())
    }
}

fn unless_retired<Guard: Deref<Target = State>>(state: Guard) -> Result<Guard, Error> {
    if state.mode == Mode::Retired { Err(Status::NAMESPACE_NOT_READY.into()) } else { Ok(state) }
}
