//! Named files in a volume, published atomically. docs/formats.md has the stored format.
//!
//! A [`Catalogue`] is what a volume held at one moment. A [`Change`] writes only to space that no published
//! file has, and then publishes all of itself with one write.

mod change;
mod format;
mod import;
mod lease;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

pub use change::Change;
pub use import::Import;

/// A volume. Offsets and lengths need not be aligned, and a write is durable after a later flush.
pub trait Disk: Send + Sync {
    fn name(&self) -> &str;
    fn size_bytes(&self) -> u64;
    fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    fn flush(&self) -> io::Result<()>;
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Disk(#[from] io::Error),
    #[error("cannot read {0:?}: {1}")]
    Source(PathBuf, io::Error),
    #[error("volume {0:?} holds other data than a catalogue of files")]
    Foreign(String),
    #[error("the catalogue of volume {0:?} has version {1}, which is newer than this program")]
    Newer(String, u32),
    #[error("the catalogue of volume {0:?} is damaged")]
    Damaged(String),
    #[error("volume {0:?} has no file or folder {1:?}")]
    NotFound(String, String),
    #[error("{0:?} cannot be a name: {1}")]
    BadName(String, &'static str),
    #[error("volume {0:?} has no room for {1}")]
    Full(String, String),
    #[error("{1:?} in volume {0:?} was replaced or removed while it was in use")]
    Replaced(String, String),
    #[error("another writer has taken volume {0:?} over, since this one had stalled; nothing was published")]
    LostLease(String),
    #[error("gave up waiting for another writer of volume {0:?}")]
    GaveUp(String),
}

/// A file's bytes follow each other in the volume.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct File {
    pub name: String,
    pub offset: u64,
    pub size_bytes: u64,
    /// Tells it from an earlier or later file of the same name and place.
    pub id: u64,
}

#[derive(Clone, Debug)]
pub struct Catalogue {
    volume: String,
    files: BTreeMap<String, File>,
}

impl Catalogue {
    /// A blank volume has an empty one.
    pub fn read(disk: &dyn Disk) -> Result<Self, Error> {
        Ok(Self::of(disk, format::load(disk)?.map(|(_, files)| files).unwrap_or_default()))
    }

    fn of(disk: &dyn Disk, files: Vec<File>) -> Self {
        Self {
            volume: disk.name().into(),
            files: files.into_iter().map(|file| (file.name.clone(), file)).collect(),
        }
    }

    /// In the order of their names.
    pub fn files(&self) -> impl Iterator<Item = &File> {
        self.files.values()
    }

    /// The file of this name, or all that lie in the folder of this name.
    pub fn find(&self, name: &str) -> Result<Vec<&File>, Error> {
        let name = name.trim_end_matches('/');
        let found: Vec<_> = self.files.get(name).into_iter().chain(self.within(name)).collect();
        if found.is_empty() { Err(Error::NotFound(self.volume.clone(), name.into())) } else { Ok(found) }
    }

    /// Fails unless these files are still there. What was read from them before this catalogue is then theirs.
    pub fn confirm<'a>(&self, files: impl IntoIterator<Item = &'a File>) -> Result<(), Error> {
        match files.into_iter().find(|file| self.files.get(&file.name) != Some(file)) {
            Some(file) => Err(Error::Replaced(self.volume.clone(), file.name.clone())),
            None => Ok(()),
        }
    }

    fn within(&self, folder: &str) -> impl Iterator<Item = &File> + use<'_> {
        // '0' is the character after '/'.
        self.files.range(format!("{folder}/")..format!("{folder}0")).map(|(_, file)| file)
    }
}

/// The operating system supplies it, so forked processes draw different ones.
fn random() -> u64 {
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    high ^ low
}
