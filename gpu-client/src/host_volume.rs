//! A volume as the catalogue of files wants it: blocking I/O on the host's memory.

use std::io;
use std::sync::Arc;

use crate::{Direction, Error, Extent, Launcher, Stream, Volume, Work};

pub struct HostVolume {
    launcher: Arc<Launcher>,
    volume: Volume,
}

impl HostVolume {
    /// The launcher's client must be on CPU lanes.
    pub fn new(launcher: Arc<Launcher>, volume: Volume) -> Result<Self, Error> {
        match launcher.client().gpu() {
            Some(_) => Err(Error::InvalidArgument("host memory needs a client on CPU lanes".into())),
            None => Ok(Self { launcher, volume }),
        }
    }

    /// # Safety
    /// The direction must be allowed on `bytes` until this returns.
    unsafe fn transfer(&self, direction: Direction, offset: u64, bytes: *const [u8]) -> io::Result<()> {
        let extents =
            &[Extent { offset, address: bytes.expose_provenance() as u64, len_bytes: bytes.len() as u64 }];
        let work = Work::List { extents, summed: false };
        // SAFETY: the caller's promise; CPU lanes have finished when the launch returns.
        let job = unsafe { self.launcher.launch(Stream::default(), &self.volume, direction, work, &[], ()) };
        job.and_then(|job| job.result()).and_then(|_| self.launcher.check()).map_err(io::Error::other)
    }
}

impl forebay_catalogue::Disk for HostVolume {
    fn name(&self) -> &str {
        self.volume.name()
    }

    fn size_bytes(&self) -> u64 {
        self.volume.size_bytes()
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        // SAFETY: borrowed for writing.
        unsafe { self.transfer(Direction::Read, offset, std::ptr::from_mut(bytes)) }
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        // SAFETY: borrowed for reading.
        unsafe { self.transfer(Direction::Write, offset, bytes) }
    }

    fn flush(&self) -> io::Result<()> {
        self.launcher.client().flush(&self.volume).map_err(io::Error::other)
    }
}
