//! A volume as `forebay-catalogue` wants it, for files and for the cache: blocking I/O on the host's memory.

use std::io;
use std::sync::Arc;

use crate::{Direction, Error, Extent, Launcher, Object, Status, Stream, Volume, Work};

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
    /// The direction must be allowed on the work's memory until this returns.
    unsafe fn transfer(&self, direction: Direction, work: Work) -> io::Result<()> {
        // SAFETY: the caller's promise; CPU lanes have finished when the launch returns.
        let job = unsafe { self.launcher.launch(Stream::default(), &self.volume, direction, work, &[], ()) };
        job.and_then(|job| job.result()).and_then(|_| self.launcher.check()).map_err(|error| match error {
            Error::Io { status, .. } if status.kind() == Status::KEY_DOES_NOT_EXIST => {
                io::Error::new(io::ErrorKind::NotFound, error)
            }
            _ => io::Error::other(error),
        })
    }
}

fn extent(offset: u64, bytes: *const [u8]) -> Extent {
    Extent { offset, address: bytes.expose_provenance() as u64, len_bytes: bytes.len() as u64 }
}

impl forebay_catalogue::Disk for HostVolume {
    fn name(&self) -> &str {
        self.volume.name()
    }

    fn size_bytes(&self) -> u64 {
        self.volume.size_bytes()
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let extents = &[extent(offset, std::ptr::from_mut(bytes))];
        // SAFETY: borrowed for writing.
        unsafe { self.transfer(Direction::Read, Work::List { extents, summed: false }) }
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        // SAFETY: borrowed for reading.
        unsafe {
            self.transfer(Direction::Write, Work::List { extents: &[extent(offset, bytes)], summed: false })
        }
    }

    fn write_zeroes(&self, offset: u64, len_bytes: u64) -> io::Result<()> {
        self.launcher.client().write_zeroes(&self.volume, offset, len_bytes).map_err(io::Error::other)
    }

    fn flush(&self) -> io::Result<()> {
        self.launcher.client().flush(&self.volume).map_err(io::Error::other)
    }

    fn read_object(&self, object: Object, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let extents = &[(object, extent(offset, std::ptr::from_mut(bytes)))];
        // SAFETY: borrowed for writing.
        unsafe { self.transfer(Direction::Read, Work::Objects { extents }) }
    }

    fn write_objects(&self, parts: &[(Object, u64, &[u8])]) -> io::Result<()> {
        let extents: Vec<_> =
            parts.iter().map(|&(object, offset, bytes)| (object, extent(offset, bytes))).collect();
        // SAFETY: borrowed for reading.
        unsafe { self.transfer(Direction::Write, Work::Objects { extents: &extents }) }
    }

    fn max_call_bytes(&self) -> usize {
        self.launcher.max_call_bytes()
    }

    fn call(&self, payload: &mut [u8], call_bytes: usize) -> io::Result<()> {
        self.launcher.call(&self.volume, payload, call_bytes).map_err(io::Error::other)
    }
}
