//! Inspecting, formatting and opening a back end. Any reactor may run these.

use std::sync::Arc;

use forebay_block::{Channel, Device, IoBuf, IoError};
use forebay_reactor::Reactor;
use uuid::Uuid;

use super::barrier::ATTEMPTS;
use super::cache::Cache;
use super::header::{Header, KeySlot};
use super::layout::{self, BLOCK, BLOCK_BYTES, COPIES, FIRST_REGION, PAGE_BLOCKS};
use super::regions::{Regions, pages_for};
use super::seal::VolumeKeys;
use super::tenure::Tenure;
use super::{Gcm, GcmInfo, GcmOptions, Role};
use crate::aws_lc::{self, Secret};
use crate::{CipherError, Key};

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
        if !(1..=Self::MAX_BYTES).contains(&size_bytes) || !size_bytes.is_multiple_of(BLOCK) {
            return Err(CipherError::BadSize(size_bytes));
        }
        Ok(layout::data_offset(size_bytes / BLOCK - 1) + BLOCK)
    }

    /// The size of the largest volume that fits a back end of `backend_bytes`.
    pub fn volume_bytes(backend_bytes: u64) -> Result<u64, CipherError> {
        match layout::blocks_within(backend_bytes) {
            0 => Err(CipherError::TooSmall { needed: Self::backend_bytes(BLOCK)?, available: backend_bytes }),
            blocks => Ok((blocks * BLOCK).min(Self::MAX_BYTES)),
        }
    }

    pub async fn inspect(reactor: &Reactor, device: &Arc<dyn Device>) -> Result<Contents, CipherError> {
        let (disk, size_bytes) = (device.clone().channel(reactor), device.geometry().size_bytes);
        match load_headers(&*disk, size_bytes).await {
            Ok(copies) => Ok(Contents::Gcm(copies[0].info())),
            Err(CipherError::Erased) => Ok(Contents::Erased),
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
        check_fit(&**device, size_bytes)?;
        if device.geometry().read_only {
            return Err(CipherError::ReadOnly);
        }
        let disk = device.clone().channel(reactor);
        // Or a crash could leave an older volume's header over the new one's map.
        for offset in COPIES {
            disk.write(offset, &mut IoBuf::zeroed(BLOCK_BYTES), true).await?;
        }
        let keys = VolumeKeys::new(Secret::new(aws_lc::random()), uuid);
        let regions = Regions::new(keys.clone(), size_bytes);
        for index in 0..pages_for(size_bytes) {
            regions.store(&*disk, index).await?;
        }
        let mut header = Header::new(uuid, size_bytes);
        header.key_slots[0] = KeySlot::wrap(key, uuid.as_bytes(), keys.volume_key());
        header.store(&*disk, &keys).await?;
        Ok(header.info())
    }

    /// Opens the volume without a scan, however it was left. Closing it closes `device`; a refusal
    /// leaves `device` open.
    pub async fn open(
        reactor: &Reactor,
        device: Arc<dyn Device>,
        key: &Key,
        options: &GcmOptions,
    ) -> Result<Arc<Self>, CipherError> {
        let disk = device.clone().channel(reactor);
        let (mut header, keys) =
            Header::unlock(load_headers(&*disk, device.geometry().size_bytes).await?, key)?;
        let found = header.info();
        let writer = check_role(&options.role, &found, &*device)?;
        let (actual, wanted) = (found.size_bytes, options.size_bytes.unwrap_or(found.size_bytes));
        if wanted < actual {
            return Err(CipherError::Shrink { actual, wanted });
        } else if wanted > actual && writer.is_none() {
            return Err(CipherError::CannotGrow { actual, wanted });
        }
        check_fit(&*device, wanted)?;
        let cache = Cache::new(options.cache_bytes, wanted.div_ceil(PAGE_BLOCKS as u64 * BLOCK))?;

        if let Some(name) = writer {
            // What a crashed service left in the back end's cache must hold still before we judge it.
            flush_despite_losses(&*disk).await?;
            header.set_writer(name);
            header.tenure = aws_lc::random();
            header.store(&*disk, &keys).await?;
        }
        let regions = Regions::new(keys.clone(), wanted);
        let unsound = regions.load(&*disk, 0..pages_for(actual)).await?;
        if writer.is_some() {
            for index in unsound.into_iter().chain(pages_for(actual)..pages_for(wanted)) {
                regions.store(&*disk, index).await?;
            }
        }
        if wanted > actual {
            header.size_bytes.set(wanted);
            header.store(&*disk, &keys).await?;
        }
        Ok(Arc::new(Self {
            info: header.info(),
            device,
            read_only: writer.is_none(),
            replay_bytes: options.replay_bytes.max(BLOCK_BYTES),
            keys,
            cache,
            faults: Default::default(),
            regions: regions.into(),
            table: Default::default(),
            barrier: Default::default(),
            tenure: Box::new(Tenure::new(header)),
            counters: Default::default(),
            cleaning: Default::default(),
            flush_failure: Default::default(),
            orphans: 0.into(),
        }))
    }
}

/// None of the writes that may have been lost is ours, so all that counts is that one flush gets through.
async fn flush_despite_losses(disk: &dyn Channel) -> Result<(), IoError> {
    for _ in 1..ATTEMPTS {
        match disk.flush().await {
            Err(IoError::LostWrites) => {}
            result => return result,
        }
    }
    disk.flush().await
}

/// Returns the name to record, unless the role is to read.
fn check_role<'a>(
    role: &'a Role,
    found: &GcmInfo,
    device: &dyn Device,
) -> Result<Option<&'a str>, CipherError> {
    let (Role::Writer(name) | Role::Takeover(name)) = role else { return Ok(None) };
    match (role, &found.writer) {
        _ if !(1..=GcmOptions::MAX_WRITER_BYTES).contains(&name.len()) => Err(CipherError::BadWriterName),
        _ if device.geometry().read_only => Err(CipherError::ReadOnly),
        (Role::Writer(_), Some(holder)) if holder != name => Err(CipherError::HeldBy(holder.clone())),
        _ => Ok(Some(name)),
    }
}

fn check_fit(device: &dyn Device, size_bytes: u64) -> Result<(), CipherError> {
    let (needed, available) = (Gcm::backend_bytes(size_bytes)?, device.geometry().size_bytes);
    if needed <= available { Ok(()) } else { Err(CipherError::TooSmall { needed, available }) }
}

async fn load_headers(disk: &dyn Channel, size_bytes: u64) -> Result<Vec<Header>, CipherError> {
    if size_bytes < FIRST_REGION { Err(CipherError::NotFormatted) } else { Header::load(disk).await }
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
