//! Inspecting, formatting and opening a back end. Any reactor may run these.

use std::sync::Arc;

use forebay_block::{Channel, Device, IoBuf, IoError};
use forebay_reactor::Reactor;
use uuid::Uuid;

use super::barrier::ATTEMPTS;
use super::cache::Cache;
use super::challenge::Challenge;
use super::header::Header;
use super::keyring::SharedKeyring;
use super::layout::{self, BLOCK, BLOCK_BYTES, COPIES, PAGE_BLOCKS};
use super::regions::{Regions, pages_for};
use super::tenure::Tenure;
use super::unlocked::Unlocked;
use super::{Gcm, GcmInfo, GcmOptions, Role, Summary, Writer, erase, watch};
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
        check_fit(&**device, size_bytes)?;
        if device.geometry().read_only {
            return Err(CipherError::ReadOnly);
        }
        // Afterwards nothing would say which regions it has left.
        erase::finish(reactor, device, |_| true).await?;
        let disk = device.clone().channel(reactor);
        // Or a crash could leave an older volume's header over the new one's map.
        for offset in COPIES {
            disk.write(offset, &mut IoBuf::zeroed(BLOCK_BYTES), true).await?;
        }
        let mut unlocked = Unlocked::create(uuid, size_bytes, key);
        Regions::new(SharedKeyring::new(unlocked.keys.clone()), size_bytes).store_all(&*disk).await?;
        unlocked.store(&*disk).await?;
        Ok(unlocked.header.info())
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
        let opening = Opening { reactor, device: &*device, disk: &*disk, key, options };
        let mut unlocked = opening.look().await?;
        let pages = opening.wanted_bytes(&unlocked).div_ceil(PAGE_BLOCKS as u64 * BLOCK);
        let cache = Cache::new(options.cache_bytes, pages)?;
        let writer = options.role.writer();
        if let Some(writer) = writer {
            unlocked = opening.take_header(writer).await?;
        }

        let actual = unlocked.header.size_bytes.get();
        let wanted = opening.wanted_bytes(&unlocked);
        let keys = SharedKeyring::new(unlocked.keys.clone());
        let regions = Regions::new(keys.clone(), wanted);
        let unsound = regions.load(&*disk, 0..pages_for(actual)).await?;
        if writer.is_some() {
            for index in unsound.into_iter().chain(pages_for(actual)..pages_for(wanted)) {
                regions.store(&*disk, index).await?;
            }
        }
        if wanted > actual {
            unlocked.header.size_bytes.set(wanted);
            unlocked.store(&*disk).await?;
        }
        let volume = Arc::new(Self {
            info: unlocked.header.info(),
            device,
            read_only: writer.is_none(),
            replay_bytes: options.replay_bytes.max(BLOCK_BYTES),
            keys,
            summary: parking_lot::Mutex::new(Summary::of(&unlocked.header)).into(),
            cache,
            faults: Default::default(),
            regions: regions.into(),
            table: Default::default(),
            barrier: Default::default(),
            tenure: Box::new(Tenure::new(unlocked, options.is_shared_storage)),
            counters: Default::default(),
            cleaning: Default::default(),
            flush_failure: Default::default(),
            orphans: 0.into(),
        });
        if volume.read_only || options.is_shared_storage {
            watch::start(&volume, reactor, volume.halting());
        }
        Ok(volume)
    }
}

struct Opening<'a> {
    reactor: &'a Reactor,
    device: &'a dyn Device,
    disk: &'a dyn Channel,
    key: &'a Key,
    options: &'a GcmOptions,
}

impl Opening<'_> {
    fn wanted_bytes(&self, unlocked: &Unlocked) -> u64 {
        self.options.size_bytes.unwrap_or(unlocked.header.size_bytes.get())
    }

    /// Reads the header, and checks that the volume can be opened as we were asked to.
    async fn look(&self) -> Result<Unlocked, CipherError> {
        let geometry = self.device.geometry();
        let unlocked = Unlocked::new(Header::load(self.disk, geometry.size_bytes).await?, self.key)?;
        let is_writer = self.options.role.writer().is_some();
        if is_writer && geometry.read_only {
            return Err(CipherError::ReadOnly);
        }
        let found = unlocked.header.info();
        self.options.role.check(&found)?;
        let actual = found.size_bytes;
        let wanted = self.wanted_bytes(&unlocked);
        if wanted < actual {
            return Err(CipherError::Shrink { actual, wanted });
        } else if wanted > actual && !is_writer {
            return Err(CipherError::CannotGrow { actual, wanted });
        }
        check_fit(self.device, wanted)?;
        Ok(unlocked)
    }

    /// Makes us the volume's one writer.
    async fn take_header(&self, writer: &Writer) -> Result<Unlocked, CipherError> {
        // What a crashed service left in the back end's cache must hold still before we judge it.
        flush_despite_losses(self.disk).await?;
        let mut unlocked = self.look().await?;
        let challenge = Challenge { disk: self.disk, tenure: aws_lc::random() };
        let is_takeover = matches!(self.options.role, Role::Takeover(_));
        if self.options.is_shared_storage && !is_takeover {
            challenge.make(self.reactor, unlocked.header.info().writer.is_some()).await?;
            let tenure_before = unlocked.header.tenure;
            unlocked = self.look().await?;
            if unlocked.header.tenure != tenure_before {
                return Err(CipherError::Contended);
            }
        }
        unlocked.keep_only(self.key);
        unlocked.header.hold(writer, challenge.tenure);
        unlocked.store(self.disk).await?;
        if self.options.is_shared_storage {
            if is_takeover || !challenge.is_marked().await? {
                challenge.outlast(self.reactor).await?;
            }
            // The last writer may have gone on while we waited.
            flush_despite_losses(self.disk).await?;
        }
        Ok(unlocked)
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

fn check_fit(device: &dyn Device, size_bytes: u64) -> Result<(), CipherError> {
    let (needed, available) = (Gcm::backend_bytes(size_bytes)?, device.geometry().size_bytes);
    if needed <= available { Ok(()) } else { Err(CipherError::TooSmall { needed, available }) }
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
