//! Receives and maps the memory of a shared-memory link.

use std::io::{self, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use forebay_queue::Layout;
use rustix::mm::{MapFlags, ProtFlags};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};

use crate::{Error, PATIENCE};

/// The rings, and after them the staging memory.
pub struct Rings {
    memory: NonNull<[u8]>,
    layout: Layout,
}

// SAFETY: the mapping is shared memory, which this type itself touches only through atomics.
unsafe impl Send for Rings {}
// SAFETY: as above.
unsafe impl Sync for Rings {}

impl Rings {
    fn map(fd: &OwnedFd, layout: Layout) -> io::Result<Self> {
        let len = layout.ring_bytes() + layout.staging_bytes();
        if rustix::fs::fstat(fd)?.st_size as u64 != len {
            return Err(io::Error::other("the memory is not of the agreed size"));
        }
        let (protection, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::POPULATE);
        // SAFETY: a new mapping at an address that the kernel picks.
        let start =
            unsafe { rustix::mm::mmap(std::ptr::null_mut(), len as usize, protection, flags, fd, 0)? };
        let start = NonNull::new(start.cast()).expect("mmap gives no null address");
        Ok(Self { memory: NonNull::slice_from_raw_parts(start, len as usize), layout })
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// All of the mapping, which lives as long as `self`.
    pub fn memory(&self) -> NonNull<[u8]> {
        self.memory
    }

    /// Makes every call of every kernel fail, now and later.
    pub fn abort(&self) {
        // Relaxed, like the load below: these words announce no other memory.
        self.word(Layout::ABORT).store(1, Ordering::Relaxed);
    }

    /// The status with which a kernel has poisoned the attachment, if one has.
    pub fn poison(&self) -> Option<u16> {
        Some(self.word(Layout::POISON).load(Ordering::Relaxed) as u16).filter(|status| *status != 0)
    }

    fn word(&self, offset: u64) -> &AtomicU64 {
        // SAFETY: both words are aligned and lie in the first page.
        unsafe { AtomicU64::from_ptr(self.memory.cast::<u8>().add(offset as usize).cast().as_ptr()) }
    }
}

impl Drop for Rings {
    fn drop(&mut self) {
        // SAFETY: `memory` promised the mapping only until now.
        let _ = unsafe { rustix::mm::munmap(self.memory.as_ptr().cast(), self.memory.len()) };
    }
}

/// Trades `token` for the rings. The attachment lasts while the stream is open.
pub(crate) fn receive(path: &Path, token: &[u8], layout: Layout) -> Result<(UnixStream, Rings), Error> {
    let exchange = || {
        let mut stream = UnixStream::connect(path)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(token)?;
        let mut text = [0; 512];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let receive = || {
            rustix::net::recvmsg(
                &stream,
                &mut [IoSliceMut::new(&mut text)],
                &mut ancillary,
                RecvFlags::CMSG_CLOEXEC,
            )
        };
        let len = rustix::io::retry_on_intr(receive)?.bytes;
        let fd = ancillary.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
            _ => None,
        });
        match fd {
            Some(fd) => Ok(Ok((stream, Rings::map(&fd, layout)?))),
            None if len > 1 => Ok(Err(Error::Refused(String::from_utf8_lossy(&text[..len]).into()))),
            None => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    };
    exchange().map_err(|error| Error::Link(path.into(), error))?
}
