//! Registered memory, and windows on it.

use std::cell::Cell;
use std::io;
use std::ops::BitOr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use crate::bindings::*;
use crate::census::Kind;
use crate::error::created;
use crate::{Error, ProtectionDomain, library};

/// Our end of a transfer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Local {
    pub address: u64,
    pub len_bytes: u32,
    pub lkey: u32,
}

impl Local {
    /// Bytes for an inline request, which needs no key.
    #[inline]
    pub fn unregistered(bytes: &[u8]) -> Self {
        let len_bytes = bytes.len().try_into().expect("inline data is short");
        Self { address: bytes.as_ptr().expose_provenance() as u64, len_bytes, lkey: 0 }
    }

    pub(crate) fn entry(self) -> ibv_sge {
        ibv_sge { addr: self.address, length: self.len_bytes, lkey: self.lkey }
    }
}

/// What a device may do with memory. It may always read it for our own work requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AccessFlags(pub(crate) u32);

impl AccessFlags {
    pub const LOCAL_WRITE: Self = Self(IBV_ACCESS_LOCAL_WRITE);
    pub const REMOTE_READ: Self = Self(IBV_ACCESS_REMOTE_READ);
    /// Includes `LOCAL_WRITE`, as verbs require.
    pub const REMOTE_WRITE: Self = Self(IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_LOCAL_WRITE);
    /// Windows may be bound to the region. By itself this gives a peer nothing.
    pub const BIND_WINDOWS: Self = Self(IBV_ACCESS_MW_BIND);
    /// Writes to the region may become visible in any order. A device that cannot relax them ignores it.
    pub const RELAXED_ORDERING: Self = Self(IBV_ACCESS_RELAXED_ORDERING);

    pub(crate) fn remote(self) -> u32 {
        self.0 & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)
    }
}

impl BitOr for AccessFlags {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Once it is dropped, the device no longer touches the memory.
pub struct MemoryRegion {
    pub(crate) raw: NonNull<ibv_mr>,
    address: u64,
    len_bytes: usize,
    lkey: u32,
    rkey: u32,
    _domain: Arc<ProtectionDomain>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for MemoryRegion {}
// SAFETY: as above.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// Pins and registers host memory, or GPU memory where nvidia-peermem is loaded.
    ///
    /// # Safety
    /// With remote access, peers read or write the range at any time until the region is dropped: it must
    /// stay allocated, and no Rust reference may assume otherwise.
    pub unsafe fn register(
        domain: &Arc<ProtectionDomain>,
        address: u64,
        len_bytes: usize,
        access: AccessFlags,
    ) -> Result<Self, Error> {
        let start = ptr::with_exposed_provenance_mut(address as usize);
        // SAFETY: the domain is alive, the kernel checks the range, and the caller vouches for its use.
        Self::new(domain, address, len_bytes, access, || unsafe {
            library::loaded().ibv_reg_mr_iova2(domain.raw.as_ptr(), start, len_bytes, address, access.0)
        })
    }

    /// Registers `len_bytes` of a dma-buf from `offset`. Work requests know the first byte as `address`,
    /// which must lie as far into its page as `offset` does. The descriptor may be closed afterwards.
    ///
    /// # Safety
    /// As for [`Self::register`].
    pub unsafe fn register_dmabuf(
        domain: &Arc<ProtectionDomain>,
        dmabuf: BorrowedFd<'_>,
        offset: u64,
        address: u64,
        len_bytes: usize,
        access: AccessFlags,
    ) -> Result<Self, Error> {
        if !library::supports_dmabuf() {
            return Err(Error::OldLibrary { function: "ibv_reg_dmabuf_mr", version: 34 });
        }
        let raw = domain.raw.as_ptr();
        let fd = dmabuf.as_raw_fd();
        // SAFETY: as in `register`.
        Self::new(domain, address, len_bytes, access, || unsafe {
            library::loaded().ibv_reg_dmabuf_mr(raw, offset, len_bytes, address, fd, access.0 as i32)
        })
    }

    fn new(
        domain: &Arc<ProtectionDomain>,
        address: u64,
        len_bytes: usize,
        access: AccessFlags,
        register: impl FnOnce() -> *mut ibv_mr,
    ) -> Result<Self, Error> {
        assert!(!domain.shared || access.remote() == 0, "remote access in the domain that all peers share");
        let raw = NonNull::new(register());
        let raw = raw.ok_or_else(|| Error::Register { len_bytes, cause: io::Error::last_os_error() })?;
        Kind::Region.created();
        // SAFETY: it was just made.
        let ibv_mr { lkey, rkey, .. } = unsafe { raw.read() };
        Ok(Self { raw, address, len_bytes, lkey, rkey, _domain: domain.clone() })
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn len_bytes(&self) -> usize {
        self.len_bytes
    }

    pub fn lkey(&self) -> u32 {
        self.lkey
    }

    pub fn rkey(&self) -> u32 {
        self.rkey
    }

    /// A part of the region, for a work request.
    #[inline]
    pub fn part(&self, offset: usize, len_bytes: u32) -> Local {
        assert!(
            offset.saturating_add(len_bytes as usize) <= self.len_bytes,
            "a part beyond the region's end"
        );
        Local { address: self.address + offset as u64, len_bytes, lkey: self.lkey }
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: we own it. Work that still names its key fails.
        Kind::Region.destroyed(unsafe { library::loaded().ibv_dereg_mr(self.raw.as_ptr()) });
    }
}

/// Gives the peer of one queue pair access to a part of a region, from [`crate::Action::Bind`] until the key
/// is invalidated or the window dropped. Needs [`crate::DeviceLimits::windows`].
///
/// Drop a window that may be open before its queue pair and its region, which a device will not destroy
/// while it is.
pub struct MemoryWindow {
    pub(crate) raw: NonNull<ibv_mw>,
    rkey: Cell<u32>,
    _domain: Arc<ProtectionDomain>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for MemoryWindow {}

impl MemoryWindow {
    pub fn new(domain: &Arc<ProtectionDomain>) -> Result<Self, Error> {
        let action = "make a memory window";
        // SAFETY: the domain keeps the context open.
        let allocate = unsafe { (*domain.device().context.as_ptr()).ops.alloc_mw };
        let allocate = allocate.ok_or(Error::Call { action, cause: io::ErrorKind::Unsupported.into() })?;
        // SAFETY: the domain is alive.
        let raw = created(action, unsafe { allocate(domain.raw.as_ptr(), IBV_MW_TYPE_2) })?;
        Kind::Window.created();
        // SAFETY: it was just made.
        Ok(Self { raw, rkey: unsafe { raw.read() }.rkey.into(), _domain: domain.clone() })
    }

    /// The key of the latest or the coming bind.
    pub fn rkey(&self) -> u32 {
        self.rkey.get()
    }

    /// Changes the key, so that a late use of the last one fails. Call it once before each bind.
    pub fn advance_key(&self) {
        let current = self.rkey.get();
        // SAFETY: we own the window, and it is not `Sync`. A bind names it by the key in this field, which
        // the library leaves to us to keep up to date.
        unsafe { (*self.raw.as_ptr()).rkey = current };
        // Only the low byte is ours to choose.
        self.rkey.set(current & !0xff | current.wrapping_add(1) & 0xff);
    }
}

impl Drop for MemoryWindow {
    fn drop(&mut self) {
        // SAFETY: we own the window, and its domain keeps the context open.
        let code = unsafe { (*self.raw.read().context).ops.dealloc_mw.map(|free| free(self.raw.as_ptr())) };
        Kind::Window.destroyed(code.unwrap_or(libc::ENOTSUP));
    }
}
