//! Sizing, inspecting and formatting a back end. Any reactor may run these.

use std::sync::Arc;

use forebay_block::{Channel, Device, IoBuf, IoError};
use forebay_reactor::Reactor;
use uuid::Uuid;

use crate::gcm::crypto::SharedKeyring;
use crate::gcm::header::{GcmInfo, Header, UnlockedHeader};
use crate::gcm::layout::{BLOCK, BLOCK_BYTES, COPIES, MAX_VOLUME_BYTES, blocks_within, data_offset};
use crate::gcm::metadata::RegionMap;
use crate::gcm::volume::Gcm;
use crate::{CipherError, Key, aws_lc};

/// How many places between its ends are sampled to judge whether a back end is blank.
const SAMPLES: u64 = 128;

/// What a back end holds, as far as can be told without a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Contents {
    /// Nothing here has been authenticated.
    Gcm(GcmInfo),
    Erased,
    /// Something else, or a GCM volume whose header this release cannot read.
    Data,
    /// Zeros in its first and last 2 MiB, and at 128 places in between.
    Blank,
}

impl Gcm {
    /// The size of back end that a volume of `size_bytes` needs: 2 MiB and 1.6 % more.
    pub fn backend_bytes(size_bytes: u64) -> Result<u64, CipherError> {
        if !(1..=MAX_VOLUME_BYTES).contains(&size_bytes) || !size_bytes.is_multiple_of(BLOCK) {
            return Err(CipherError::BadSize(size_bytes));
        }
        Ok(data_offset(size_bytes / BLOCK - 1) + BLOCK)
    }

    /// The size of the largest volume that fits a back end of `backend_bytes`.
    pub fn volume_bytes(backend_bytes: u64) -> Result<u64, CipherError> {
        match blocks_within(backend_bytes) {
            0 => Err(CipherError::TooSmall { needed: Self::backend_bytes(BLOCK)?, available: backend_bytes }),
            blocks => Ok((blocks * BLOCK).min(MAX_VOLUME_BYTES)),
        }
    }

    pub(super) fn check_fit(device: &dyn Device, size_bytes: u64) -> Result<(), CipherError> {
        let needed = Self::backend_bytes(size_bytes)?;
        let available = device.geometry().size_bytes;
        if needed <= available { Ok(()) } else { Err(CipherError::TooSmall { needed, available }) }
    }

    pub async fn inspect(reactor: &Reactor, device: &Arc<dyn Device>) -> Result<Contents, CipherError> {
        let disk = device.clone().channel(reactor);
        let size_bytes = device.geometry().size_bytes;
        match Header::load(&*disk, size_bytes).await {
            Ok(copies) if copies[0].header.is_erased() => Ok(Contents::Erased),
            Ok(copies) => Ok(Contents::Gcm(copies[0].header.info())),
            Err(CipherError::NotFormatted) if is_blank(&*disk, size_bytes).await? => Ok(Contents::Blank),
            Err(error @ CipherError::Io(_)) => Err(error),
            Err(_) => Ok(Contents::Data),
        }
    }

    /// Makes a new, empty volume, and loses whatever the back end held: [`Self::inspect`] it first.
    /// With no size, the volume is as large as fits.
    pub async fn format(
        reactor: &Reactor,
        device: &Arc<dyn Device>,
        key: &Key,
        uuid: Uuid,
        size_bytes: Option<u64>,
    ) -> Result<GcmInfo, CipherError> {
        let size_bytes = size_bytes.map_or_else(|| Self::volume_bytes(device.geometry().size_bytes), Ok)?;
        Self::check_fit(&**device, size_bytes)?;
        if device.geometry().read_only {
            return Err(CipherError::ReadOnly);
        }
        // Afterwards nothing would say which regions it has left.
        Self::finish_erasing(reactor, device, None).await?;
        let disk = device.clone().channel(reactor);
        // Or a crash could leave an older volume's header over the new one's map.
        for offset in COPIES {
            disk.write(offset, &mut IoBuf::zeroed(BLOCK_BYTES), true).await?;
        }
        let mut unlocked = UnlockedHeader::create(uuid, size_bytes, key);
        RegionMap::new(SharedKeyring::new(unlocked.keys.clone()), size_bytes).store_all(&*disk).await?;
        unlocked.store(&*disk).await?;
        Ok(unlocked.header.info())
    }
}

/// File systems, partition tables and RAID all sign a device near one of its ends.
async fn is_blank(disk: &dyn Channel, size_bytes: u64) -> Result<bool, IoError> {
    const MIB: u64 = 1 << 20;
    let ends =
        [0, MIB, size_bytes.saturating_sub(2 * MIB), size_bytes.saturating_sub(MIB)].map(|at| (at, MIB));
    let between = (0..SAMPLES).map(|sample| (size_bytes / BLOCK * sample / SAMPLES * BLOCK, BLOCK));
    for (offset, len) in ends.into_iter().chain(between).filter(|(offset, _)| *offset < size_bytes) {
        let mut bytes = IoBuf::new(len.min(size_bytes - offset) as usize);
        disk.read(offset, &mut bytes).await?;
        if !aws_lc::Source::from(&bytes[..]).is_zero() {
            return Ok(false);
        }
    }
    Ok(true)
}
