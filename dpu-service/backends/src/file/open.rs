//! Opening a file: creation, the writer's lock, and the trials that choose an engine. It all blocks.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use forebay_block::IoBuf;

use super::descriptor::Descriptor;
use super::locks::{LOCK_ATTEMPTS, LOCK_PAUSE, OpenMode, SharedSlices};
use super::resident::Resident;
use super::{File, uring};
use crate::{BLOCK_BYTES, BackendError, check_size};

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

impl File {
    /// Opens, locks and probes the file. This blocks, for up to a second if the lock is taken: call it
    /// off the reactors.
    pub fn open(path: &Path, options: &FileOptions) -> Result<Arc<Self>, BackendError> {
        let read_only = options.mode.is_read_only();
        let (descriptor, created) = match (fs::metadata(path), options.create_bytes) {
            (Ok(found), _) if found.is_file() || found.file_type().is_block_device() => {
                (open_existing(path, !found.is_file(), options.mode)?, false)
            }
            (Ok(_), _) => return Err(BackendError::NotStorage(path.into())),
            (Err(error), _) if error.kind() != ErrorKind::NotFound => {
                return Err(BackendError::os("open", path)(error));
            }
            // A missing device node must not turn into a file in /dev, which is memory.
            (Err(_), Some(size_bytes)) if !read_only && !names_a_device(path) => {
                (create(path, size_bytes, options.mode)?, true)
            }
            (Err(error), Some(_)) if !read_only => return Err(BackendError::os("open", path)(error)),
            (Err(_), _) => return Err(BackendError::Missing(path.into())),
        };
        let len_bytes = descriptor.len().map_err(BackendError::os("find the size of", path))?;
        if len_bytes == 0 {
            return Err(BackendError::Empty(path.into()));
        }
        descriptor.len_bytes.store(len_bytes, Ordering::Relaxed);
        let block_size = match descriptor.is_block_device {
            true => rustix::fs::ioctl_blksszget(&descriptor.file)
                .map_err(io::Error::from)
                .map_err(BackendError::os("find the block size of", path))?,
            false => BLOCK_BYTES,
        };
        if !matches!(block_size, 512 | 4096) {
            return Err(BackendError::BadBlockSize { path: path.into(), block_size });
        }

        let resident =
            (options.mode == OpenMode::Resident).then(|| Resident::new(&descriptor.file, len_bytes));
        let resident = resident.transpose().map_err(BackendError::os("map", path))?;
        if resident.is_some() {
            descriptor.use_page_cache("resident".into());
        } else if options.page_cache {
            descriptor.use_page_cache("as configured".into());
        } else if let Err(error) = try_direct(&descriptor, block_size, options.mode) {
            descriptor.use_page_cache(format!("O_DIRECT failed a trial: {error}"));
        }
        let no_uring = OnceLock::new();
        if options.thread_pool {
            no_uring.get_or_init(|| "as configured".into());
        } else if let Err(error) = uring::trial(&descriptor, block_size) {
            no_uring.get_or_init(|| format!("io_uring failed a trial: {error}"));
        }
        let descriptor = Arc::new(descriptor);
        Ok(Arc::new(Self {
            shared_slices: (options.mode == OpenMode::SharedWriter)
                .then(|| SharedSlices::new(descriptor.clone())),
            path: path.into(),
            descriptor,
            pool: Default::default(),
            resident,
            block_size,
            read_only,
            created,
            no_uring,
            flush_turn: Default::default(),
            failures: Default::default(),
            retries: 0.into(),
        }))
    }
}

fn names_a_device(path: &Path) -> bool {
    path.starts_with("/dev") && !path.starts_with("/dev/shm")
}

fn open_existing(path: &Path, is_block_device: bool, mode: OpenMode) -> Result<Descriptor, BackendError> {
    // On a block device, O_EXCL is refused while it is mounted or claimed.
    let claim = if is_block_device && mode == OpenMode::SoleWriter { libc::O_EXCL } else { 0 };
    for _ in 0..LOCK_ATTEMPTS {
        let opened = OpenOptions::new().read(true).write(!mode.is_read_only()).custom_flags(claim).open(path);
        match opened.and_then(|file| Descriptor::new(file, is_block_device).lock(mode)) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::ResourceBusy) => {
                std::thread::sleep(LOCK_PAUSE);
            }
            result => return result.map_err(BackendError::os("open", path)),
        }
    }
    Err(BackendError::Locked(path.into()))
}

fn create(path: &Path, size_bytes: u64, mode: OpenMode) -> Result<Descriptor, BackendError> {
    check_size(size_bytes, BLOCK_BYTES)?;
    let file = OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(path);
    let file = file.map_err(BackendError::os("create", path))?;
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let finish = || {
        let descriptor = Descriptor::new(file, false).lock(mode)?;
        descriptor.file.set_len(size_bytes)?;
        descriptor.file.sync_all()?;
        fs::File::open(folder)?.sync_all()?;
        io::Result::Ok(descriptor)
    };
    finish().map_err(BackendError::os("create", path)).inspect_err(|_| drop(fs::remove_file(path)))
}

/// Some file systems accept the flag and then refuse the I/O, or only the writes.
fn try_direct(descriptor: &Descriptor, block_size: u32, mode: OpenMode) -> io::Result<()> {
    descriptor.use_direct()?;
    let mut block = IoBuf::new(block_size as usize);
    let whole = descriptor.file.read_at(&mut block, 0)? == block.len();
    // Writing the block back is harmless only if nobody can have changed it since. Our lock does not
    // reach other machines that share a block device.
    if whole && mode == OpenMode::SoleWriter && !descriptor.is_block_device {
        match descriptor.file.write_all_at(&block, 0) {
            Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {}
            result => result?,
        }
    }
    Ok(())
}
