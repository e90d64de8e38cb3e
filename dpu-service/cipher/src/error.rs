//! Why a volume cannot be formatted, opened or changed. The caller adds the volume's name.

use forebay_block::IoError;

use crate::gcm::{MAX_RETIRED_KEYS, MAX_VOLUME_BYTES, Writer};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CipherError {
    #[error("the back end has no GCM header; `forebay format` writes one")]
    NotFormatted,
    #[error("the volume has been erased; `forebay format` makes a new one in its place")]
    Erased,
    #[error(
        "both copies of the GCM header are damaged; restore the back end's first 2 MiB from a backup that was made since its last rotation"
    )]
    DamagedHeader,
    #[error("the volume has format version {0}, which this release of Forebay cannot read")]
    UnknownVersion(u32),
    #[error("the key is wrong: it does not open this volume")]
    WrongKey,
    #[error(
        "the volume is held for writing by {:?}; open it read-only or, if that service is gone for good, \
         run `forebay takeover`",
        .0.name
    )]
    HeldBy(Writer),
    #[error("{:?} has written the volume since this service did; to take it back, run `forebay takeover`", .0.name)]
    Replaced(Writer),
    #[error("another service has opened the volume for writing at the same moment")]
    Contended,
    #[error(
        "another running service with this one's ID writes the volume; a state folder must not be copied, so \
         start this one with an empty folder"
    )]
    LiveClone,
    #[error(
        "{MAX_RETIRED_KEYS} rotations have started since a re-encryption last finished; wait until `forebay status` shows none"
    )]
    TooManyRotations,
    #[error("a writer's name must have 1 to {} bytes", Writer::MAX_NAME_BYTES)]
    BadWriterName,
    #[error("a size of {0} bytes is not a multiple of 4 KiB from 4 KiB to {max} TiB", max = MAX_VOLUME_BYTES >> 40)]
    BadSize(u64),
    #[error("the back end has {available} bytes, but the volume needs {needed} with its header and tags")]
    TooSmall { needed: u64, available: u64 },
    #[error("the volume has {actual} bytes and cannot shrink to {wanted}")]
    Shrink { actual: u64, wanted: u64 },
    #[error("the volume has {actual} bytes, and only its writer can grow it to {wanted}")]
    CannotGrow { actual: u64, wanted: u64 },
    #[error("a metadata cache of {0} bytes is not between 4 KiB and 64 GiB")]
    BadCacheSize(u64),
    #[error("cannot map {0} bytes for the metadata cache")]
    NoMemory(u64),
    #[error("the volume or its back end is read-only")]
    ReadOnly,
    #[error("a sector size of {0} bytes is neither 512 nor 4096")]
    BadSectorSize(u32),
    #[error("the two halves of the key are equal, which XTS forbids; make one with `forebay key new`")]
    WeakKey,
    #[error("I/O to the back end failed: {0}")]
    Io(IoError),
}

impl From<IoError> for CipherError {
    fn from(error: IoError) -> Self {
        Self::Io(error)
    }
}
