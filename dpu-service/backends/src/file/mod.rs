//! A regular file or a block device. This is the part that all reactors share.

mod bus_error;
mod channel;
mod descriptor;
mod identity;
mod locks;
mod open;
mod owners;
mod pool;
mod resident;
mod uring;

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use forebay_block::{Channel, Device, FailureStreak, Geometry, Health, IoOp, Report};
use forebay_reactor::{Op, Reactor};

use self::descriptor::{Damage, Descriptor};
pub use self::identity::FileIdentity;
use self::locks::SharedSlices;
pub use self::locks::SliceError;
pub use self::owners::OwnedSlice;
use self::pool::Pool;
use self::resident::Resident;
use crate::health::health_of;
use crate::{BackendError, check_size};

/// Who else may write to the file. Readers are never kept out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OpenMode {
    ReadOnly,
    /// Read-only, and read from memory once it has been loaded and locked there.
    Resident,
    /// No other service may write, and a block device may not be mounted.
    #[default]
    SoleWriter,
    /// Other services may write if they ask for this too: for two paths to one headerless volume.
    SharedWriter,
}

impl OpenMode {
    pub fn is_read_only(self) -> bool {
        matches!(self, Self::ReadOnly | Self::Resident)
    }
}

#[derive(Clone, Debug, Default)]
pub struct FileOptions {
    pub mode: OpenMode,
    /// The size to create the file with, sparse, if it does not exist and is opened for writing.
    pub create_bytes: Option<u64>,
    /// Goes through the page cache even where O_DIRECT works.
    pub page_cache: bool,
    /// Uses the thread pool even where io_uring works.
    pub thread_pool: bool,
}

pub struct File {
    path: PathBuf,
    descriptor: Arc<Descriptor>,
    /// Set if other services may write the file too.
    shared_slices: Option<Arc<SharedSlices>>,
    pool: Pool,
    resident: Option<Arc<Resident>>,
    block_size: u32,
    read_only: bool,
    created: bool,
    /// Why the thread pool does the reads and writes, if it does.
    no_uring: OnceLock<String>,
    /// Lets one flush at a time into the pool, where the others would only hold threads.
    flush_turn: tokio::sync::Mutex<()>,
    failures: FailureStreak,
    retries: AtomicU64,
}

impl File {
    /// Opens, locks and probes the file. This blocks, for up to a second if the lock is taken: call it
    /// off the reactors.
    pub fn open(path: &Path, options: &FileOptions) -> Result<Arc<Self>, BackendError> {
        open::open(path, options).map(Arc::new)
    }

    /// Whether [`Self::open`] created the file, so that it is known to hold nothing.
    pub fn created(&self) -> bool {
        self.created
    }

    /// Makes a regular file at least this large, or takes note that a block device has grown to it.
    /// It is safe under I/O, and blocks.
    pub fn grow(&self, size_bytes: u64) -> Result<(), BackendError> {
        check_size(size_bytes, self.block_size)?;
        let failed = |cause| BackendError::Os { action: "grow", path: self.path.clone(), cause };
        // Zeros must not take the place of what was cut off.
        if self.descriptor.examine().map_err(failed)? == Some(Damage::CutShort) {
            return Err(BackendError::CutShort(self.path.clone()));
        }
        let mut len = self.descriptor.len().map_err(failed)?;
        if len < size_bytes {
            if self.read_only || self.descriptor.is_block_device {
                return Err(BackendError::BeyondEnd { end: size_bytes.into(), size_bytes: len });
            }
            self.descriptor.file.set_len(size_bytes).and_then(|()| self.descriptor.sync()).map_err(failed)?;
            len = size_bytes;
        }
        // Relaxed, as are the counters: they guard no memory.
        self.descriptor.len_bytes.fetch_max(len, Ordering::Relaxed);
        Ok(())
    }

    /// This blocks.
    pub fn identity(&self) -> Result<FileIdentity, BackendError> {
        let found = match self.descriptor.is_block_device {
            true => identity::of_block_device(&self.descriptor.file),
            false => identity::of_regular(&self.descriptor.file),
        };
        found.map_err(|cause| BackendError::Os { action: "identify", path: self.path.clone(), cause })
    }

    /// Gives a regular file that is open for writing a mark for [`Self::identity`], unless it has one. This blocks.
    pub fn mark(&self) -> Result<(), BackendError> {
        if self.read_only || self.descriptor.is_block_device {
            return Ok(());
        }
        identity::mark(&self.descriptor.file).map_err(|cause| BackendError::Os {
            action: "mark",
            path: self.path.clone(),
            cause,
        })
    }

    /// Notices a file that has been deleted, replaced or cut short, as each flush does too. This blocks.
    pub fn examine(&self) {
        // A file that cannot be examined fails its I/O too.
        let _ = self.descriptor.examine();
    }

    fn len_bytes(&self) -> u64 {
        self.descriptor.len_bytes.load(Ordering::Relaxed)
    }

    /// Refuses a slice that overlaps another service's, unless they start at one byte. With `is_forced`, only
    /// a service that is running counts. It blocks.
    pub fn check_slice(&self, slice: &OwnedSlice, is_forced: bool) -> Result<(), SliceError> {
        let recorded = slice.overlapping(&self.descriptor.file);
        if let Some(other) = recorded.into_iter().find(|other| !is_forced && slice.conflicts_with(other)) {
            return Err(SliceError::Overlap(other.extent));
        }
        self.shared_slices.as_ref().map_or(Ok(()), |slices| slices.check(&slice.extent))
    }

    /// Tells other services that we write this slice. Call it before the first write, and again to grow.
    /// It blocks.
    pub fn claim_slice(&self, slice: &OwnedSlice, is_forced: bool) -> Result<(), SliceError> {
        self.check_slice(slice, is_forced)?;
        if let Some(slices) = &self.shared_slices {
            slices.claim(&slice.extent)?;
        }
        let file = &self.descriptor.file;
        let recorded = slice.overlapping(file);
        // A path that shares the volume keeps its record. A sole writer replaces whoever had it.
        let is_shared = self.shared_slices.is_some();
        let stays =
            |other: &&OwnedSlice| *other == slice || (is_shared && other.extent.start == slice.extent.start);
        recorded.iter().filter(|other| !stays(other)).for_each(|other| other.erase(file));
        if !recorded.contains(slice) {
            slice.record(file);
        }
        Ok(())
    }

    /// Gives the slice up, for any service to use. It blocks.
    pub fn release_slice(&self, slice: &OwnedSlice) {
        slice.erase(&self.descriptor.file);
        if let Some(slices) = &self.shared_slices {
            slices.give_up(slice.extent.start);
        }
    }

    fn health(&self) -> Health {
        let path = &self.path;
        match self.descriptor.damage() {
            Some(Damage::CutShort) => {
                return Health::Failed(BackendError::CutShort(path.clone()).to_string());
            }
            Some(Damage::Deleted) => {
                return Health::Failed(format!(
                    "{path:?} has been deleted or replaced, so writes fail; copy the data out before the volume \
                     is closed"
                ));
            }
            None => {}
        }
        if let Some(cause) = self.descriptor.sync_failure() {
            return Health::Failed(format!(
                "a sync of {path:?} failed ({cause}), so unflushed writes may be lost and every flush \
                 fails; mend the disk and restart the service"
            ));
        }
        match (
            health_of(format_args!("{path:?}"), &self.failures),
            self.resident.as_ref().and_then(|it| it.problem()),
        ) {
            (Health::Healthy, Some(problem)) => {
                Health::Degraded(format!("{path:?} is not resident: {problem}"))
            }
            (health, _) => health,
        }
    }
}

impl Device for File {
    fn geometry(&self) -> Geometry {
        Geometry {
            size_bytes: self.len_bytes().next_multiple_of(self.block_size.into()),
            block_size: self.block_size,
            read_only: self.read_only,
            discard_zeroes: !self.descriptor.is_block_device,
            // A file system promises no more than the disk under it does.
            atomic_4k: self.descriptor.is_block_device && self.block_size == 4096,
        }
    }

    fn channel(self: Arc<Self>, reactor: &Reactor) -> Rc<dyn Channel> {
        Rc::new(channel::FileChannel::new(self, reactor))
    }

    fn report(&self) -> Report {
        let engine = self.no_uring.get().map_or("io_uring".into(), |why| format!("thread pool ({why})"));
        let cache =
            self.descriptor.no_direct().map_or("O_DIRECT".into(), |why| format!("page cache ({why})"));
        let mut counters = vec![
            ("backend_errors", self.failures.total()),
            ("backend_retries", self.retries.load(Ordering::Relaxed)),
        ];
        counters.extend(self.resident.as_ref().map(|it| ("resident_bytes", it.locked_bytes() as u64)));
        Report { engine: format!("{engine}, {cache}"), health: self.health(), paths: Vec::new(), counters }
    }

    fn loss_count(&self) -> u64 {
        u64::from(self.descriptor.sync_failure().is_some() || self.descriptor.damage().is_some())
    }

    fn close(self: Arc<Self>, reactor: &Reactor) -> IoOp<'static> {
        let channel = self.clone().channel(reactor);
        Op::new(async move {
            let flushed = channel.flush().await;
            self.descriptor.unlock();
            flushed
        })
    }
}
