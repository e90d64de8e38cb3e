//! Opening a store, making one, and ending one.

use forebay_block::IoBuf;
use forebay_calls::{Error, Kind};

use super::{StateLock, Store, StoreOptions};
use crate::disk::{BLOCK, Disk};
use crate::format::chunk::{self, Pointer};
use crate::format::root::{Contents, Head, ROOT_BLOCKS, Root};
use crate::index::Index;
use crate::index::values::{MAX_VALUES, Values};
use crate::memory::Charge;
use crate::released;
use crate::state::log::{Log, Purpose};
use crate::state::space::Space;
use crate::state::{Mode, State};

// limit: store.least-bytes
const MIN_BYTES: u64 = 64 << 10;
/// A cache whose index is smaller than this saves its order of use when it closes.
const SAVED_ORDER_BYTES: u64 = 16 << 20;
/// How often a follower starts again because the writer has overtaken it.
const ATTEMPTS: u32 = 64;

/// Reads the index, and no object. There is none if the volume holds something else.
async fn load_once(disk: &dyn Disk, head: &Head, options: &StoreOptions) -> Result<Option<State>, Error> {
    let mut charge = Charge::new(options.memory.clone());
    let (root, released, mut index, metadata) = match head.contents()? {
        Contents::Other => return Ok(None),
        Contents::Released(kind) => {
            let loaded = released::load(disk, head, kind).await?;
            loaded.index.check_limits()?;
            loaded.index.admit(&mut charge)?;
            (Root::new(kind, options.seed), Some(head.clone()), loaded.index, loaded.metadata)
        }
        Contents::Store(root) => {
            let count = root.end_chunk.get() - root.first_chunk.get();
            let (chunks, _) = chunk::trace(disk, root.last, count).await?;
            // A value's record takes more than 16 bytes.
            let values = root.values.get().min(MAX_VALUES).min(count * chunk::MAX_CHUNK_BLOCKS * BLOCK / 16);
            let mut index = Index { values: Values::with_capacity(values as usize), ..Index::default() };
            chunk::replay(disk, &chunks, |records| {
                index.replay(records).and_then(|()| index.admit(&mut charge))
            })
            .await?;
            (root, None, index, chunks.iter().map(Pointer::blocks).collect())
        }
    };
    index.values.sort_by_use();
    disk.yield_now().await;
    let space = Space::new(
        index.ranges(),
        metadata.iter().cloned(),
        root.spare(),
        disk.size_bytes(),
        root.trimmed_blocks.get(),
    )?;
    let mode = if options.read_only { Mode::Following } else { Mode::Unwritten };
    let is_image = released.is_none() && root.volume != options.volume;
    Ok(Some(State::new(
        mode,
        released,
        is_image,
        (index, charge),
        space,
        Log::new(root, metadata),
        options.seed,
    )))
}

pub(super) async fn load(disk: &dyn Disk, options: &StoreOptions) -> Result<Option<State>, Error> {
    let mut head = Head::read(disk).await?;
    let mut fault = Error::Damaged;
    for _ in 0..ATTEMPTS {
        match load_once(disk, &head, options).await {
            Err(error @ (Error::Damaged | Error::Outgrown)) if options.read_only => fault = error,
            result => return result,
        }
        let before = std::mem::replace(&mut head, Head::read(disk).await?);
        if before == head {
            break;
        }
    }
    Err(fault)
}

impl Store {
    fn new(state: State, options: StoreOptions) -> Self {
        Self {
            options,
            kind: state.kind(),
            state: StateLock::new(state),
            is_retired: false.into(),
            turn: Default::default(),
            naming: Default::default(),
            readings: 0.into(),
            last_reading: 0.into(),
        }
    }

    /// It writes nothing. There is no store if the volume holds something else, or nothing.
    pub async fn open(disk: &dyn Disk, options: StoreOptions) -> Result<Option<Self>, Error> {
        Ok(load(disk, &options).await?.map(|state| Self::new(state, options)))
    }

    /// Whether a store fits the volume.
    pub fn check_size(size_bytes: u64) -> Result<(), Error> {
        if size_bytes < MIN_BYTES {
            Err(Error::Full { wanted_bytes: MIN_BYTES, free_bytes: size_bytes })
        } else {
            Ok(())
        }
    }

    /// Makes an empty store, whatever the volume holds. Unless that `is_blank`, it is trimmed before it is used.
    pub async fn format(
        disk: &dyn Disk,
        kind: Kind,
        is_blank: bool,
        options: StoreOptions,
    ) -> Result<Self, Error> {
        let store = Self::write_empty(disk, kind, is_blank, options).await?;
        store.provide_spare(disk, &store.turn.lock().await).await;
        Ok(store)
    }

    async fn write_empty(
        disk: &dyn Disk,
        kind: Kind,
        is_blank: bool,
        options: StoreOptions,
    ) -> Result<Self, Error> {
        let size_bytes = disk.size_bytes();
        Self::check_size(size_bytes)?;
        let mut root = Root::new(kind, options.seed);
        root.volume = options.volume;
        root.write_afresh(disk).await?;
        let space =
            Space::new(Vec::new(), [].into_iter(), 0..0, size_bytes, if is_blank { u64::MAX } else { 0 })?;
        let state = State::new(
            Mode::Writing,
            None,
            false,
            (Index::default(), Charge::new(options.memory.clone())),
            space,
            Log::new(root, Vec::new()),
            options.seed,
        );
        Ok(Self::new(state, options))
    }

    /// Makes the volume blank. A crash leaves what was there, an empty store, or the blank volume.
    pub async fn erase(disk: &dyn Disk, options: StoreOptions) -> Result<(), Error> {
        if Self::check_size(disk.size_bytes()).is_err() {
            disk.trim(0, disk.size_bytes()).await?;
            return Ok(disk.flush().await?);
        }
        let store = Self::write_empty(disk, Kind::Objects, false, options).await?;
        while store.trim_some(disk).await? {}
        let whole_bytes = disk.size_bytes() / BLOCK * BLOCK;
        if whole_bytes < disk.size_bytes() {
            disk.trim(whole_bytes, disk.size_bytes() - whole_bytes).await?;
        }
        Ok(disk.write(0, &mut IoBuf::zeroed((ROOT_BLOCKS * BLOCK) as usize)).await?)
    }

    /// Fails all later commands, and waits for those at the device. It saves nothing.
    pub async fn retire(&self, disk: &dyn Disk) {
        let _turn = self.turn.lock().await;
        self.mark_retired(&mut self.state.write());
        while !self.state.write().space.is_quiet() {
            disk.nap().await;
        }
    }

    /// Saves all that it can, and fails all later commands.
    pub async fn close(&self, disk: &dyn Disk) -> Result<(), Error> {
        let saved = self.save(disk).await;
        self.mark_retired(&mut self.state.write());
        saved
    }

    async fn save(&self, disk: &dyn Disk) -> Result<(), Error> {
        self.flush(disk).await?;
        let turn = self.turn.lock().await;
        let saves_order = {
            let state = self.state.write();
            if state.mode != Mode::Writing {
                return Ok(());
            }
            self.kind == Kind::Cache && state.index.log_bytes() < SAVED_ORDER_BYTES
        };
        self.write_batch(disk, &turn, if saves_order { Purpose::Rewrite } else { Purpose::Append }).await?;
        // Only a little is left, unless much has just been removed.
        self.trim(disk, &turn).await?;
        let root = {
            let mut state = self.state.write();
            self.mark_retired(&mut state);
            let has_unlogged_data = state.index.drafts.iter().any(|(_, draft)| !draft.is_logged)
                || state.cache.unconfirmed_end().is_some()
                || !state.log.pending.is_empty();
            if has_unlogged_data
                || state.space.has_released()
                || state.space.collect()
                || state.space.dirty.blocks() > 0
            {
                return Ok(());
            }
            let mut root = state.next_root();
            root.trimmed_blocks.set(state.space.end());
            root
        };
        root.write(disk, None).await
    }
}
