//! Raw bytes of a volume, at any offset. The path `-` stands for standard input or output.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use forebay_catalogue::Disk;

use crate::destination::write_file;
use crate::error::{Error, Result, unwritable};
use crate::holes::write_to_volume;

const CHUNK_BYTES: u64 = 16 << 20;

/// A file or a stream that is to be stored.
pub struct Source {
    path: PathBuf,
    file: File,
    /// What is left to read, unless it is a stream.
    pub len_bytes: Option<u64>,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        let unreadable = |cause| Error::Read(path.into(), cause);
        let standard_input = || io::stdin().as_fd().try_clone_to_owned().map(File::from);
        let mut file = if path == "-" { standard_input() } else { File::open(path) }.map_err(unreadable)?;
        let metadata = file.metadata().map_err(unreadable)?;
        if metadata.is_dir() {
            return Err(Error::FolderAsBytes(path.into()));
        }
        let len_bytes =
            metadata.is_file().then(|| metadata.len().saturating_sub(file.stream_position().unwrap_or(0)));
        Ok(Self { path: path.into(), file, len_bytes })
    }
}

/// Stores `source` at `offset`, and gives its length. What was stored is flushed even if the rest fails.
pub fn put(
    disk: &dyn Disk,
    offset: u64,
    source: Source,
    erase_volume: bool,
    on_copied: impl Fn(u64),
) -> Result<u64> {
    check_fit(disk, offset, source.len_bytes.unwrap_or(0))?;
    match (erase_volume, source.len_bytes) {
        (true, Some(0)) => forebay_catalogue::erase(disk)?,
        (true, _) => forebay_catalogue::erase_for_blocks(disk)?,
        (false, _) => {}
    }
    let mut chunk = Vec::with_capacity(CHUNK_BYTES as usize);
    let mut stored = 0;
    let mut copy = || loop {
        chunk.clear();
        let read = (&source.file).take(CHUNK_BYTES - (offset + stored) % CHUNK_BYTES).read_to_end(&mut chunk);
        let len = read.map_err(|cause| Error::Read(source.path.clone(), cause))? as u64;
        if len == 0 {
            return Ok(());
        }
        check_fit(disk, offset, stored + len)?;
        write_to_volume(disk, offset + stored, &chunk).map_err(Error::Volume)?;
        stored += len;
        on_copied(len);
    };
    let copied = copy();
    let flushed = disk.flush().map_err(Error::Volume);
    copied.map_err(|cause| Error::Stopped(stored, Box::new(cause)))?;
    flushed.map(|()| stored)
}

/// The volume that bytes are fetched from, and who is told of each chunk.
pub struct Fetch<'a> {
    pub disk: &'a dyn Disk,
    pub on_copied: &'a dyn Fn(u64),
}

impl Fetch<'_> {
    /// Writes `len` bytes from `offset` to `path`.
    pub fn bytes(&self, offset: u64, len: u64, path: &Path) -> Result<()> {
        check_fit(self.disk, offset, len)?;
        write_file(path, |sink| {
            self.copy(len, |start, chunk| self.disk.read(offset + start, chunk), sink, path)
        })
    }

    /// An error calls the sink `name`.
    pub(crate) fn copy(
        &self,
        len: u64,
        read: impl Fn(u64, &mut [u8]) -> io::Result<()>,
        sink: &mut dyn Write,
        name: &Path,
    ) -> Result<()> {
        let mut chunk = vec![0; len.min(CHUNK_BYTES) as usize];
        for start in (0..len).step_by(CHUNK_BYTES as usize) {
            chunk.truncate((len - start) as usize);
            read(start, &mut chunk).map_err(Error::Volume)?;
            sink.write_all(&chunk).map_err(unwritable(name))?;
            (self.on_copied)(chunk.len() as u64);
        }
        Ok(())
    }
}

fn check_fit(disk: &dyn Disk, offset: u64, len: u64) -> Result<()> {
    match offset.checked_add(len) {
        Some(end) if end <= disk.size_bytes() => Ok(()),
        _ => Err(Error::OutOfRange { volume: disk.name().into(), size: disk.size_bytes(), offset, len }),
    }
}
