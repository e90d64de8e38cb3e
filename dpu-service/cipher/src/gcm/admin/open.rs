//! Opening a volume: choosing its header, becoming its one writer, and growing it. Any reactor may run this.

use std::sync::Arc;

use forebay_block::{Channel, Device, IoError, Pacer};
use forebay_reactor::Reactor;

use super::watch::watch_header;
use crate::gcm::crypto::SharedKeyring;
use crate::gcm::header::{Challenge, GcmInfo, Header, OpenAs, UnlockedHeader, Writer, WriterEpoch};
use crate::gcm::health::Faults;
use crate::gcm::io::paced;
use crate::gcm::layout::{BLOCK, BLOCK_BYTES, PAGE_BLOCKS};
use crate::gcm::metadata::{ATTEMPTS, CacheMemory, RegionMap, SlotCache, map_pages};
use crate::gcm::retry::retry;
use crate::gcm::volume::Gcm;
use crate::{CipherError, Key, aws_lc};

#[derive(Clone, Debug)]
pub struct GcmOptions {
    pub mode: OpenAs,
    /// A writer grows a smaller volume to this size. Without it, the volume keeps the size it has.
    pub size_bytes: Option<u64>,
    /// The most memory for cached slots. Each MiB covers 126 MiB of the volume.
    pub cache_bytes: u64,
    /// Where they are kept, beside those of other volumes. Without it, the volume maps memory of its own.
    pub cache_memory: Option<Arc<CacheMemory>>,
    /// How much unflushed data is kept for replay before writes wait for a flush.
    pub replay_bytes: usize,
    /// Whether no lock or reservation keeps other writers off the back end. Then a writer makes sure
    /// that it is the only one, which takes 0.2 s, or 1.5 s after a crash, and answers others who do.
    pub is_shared_storage: bool,
    /// It never holds up the headers or the challenge, by which other services judge whether this one is alive.
    pub pacer: Option<Arc<dyn Pacer>>,
}

impl GcmOptions {
    pub fn new(mode: OpenAs) -> Self {
        Self {
            mode,
            size_bytes: None,
            cache_bytes: 256 << 20,
            cache_memory: None,
            // limit: gcm.replay-bytes
            replay_bytes: 32 << 20,
            is_shared_storage: false,
            pacer: None,
        }
    }
}

impl Gcm {
    /// Opens the volume without a scan, however it was left. Closing it closes `device`; a refusal
    /// leaves `device` open.
    pub async fn open(
        reactor: &Reactor,
        device: Arc<dyn Device>,
        key: &Key,
        options: &GcmOptions,
    ) -> Result<Arc<Self>, CipherError> {
        let disk = paced(options.pacer.as_ref(), device.clone().channel(reactor), reactor);
        let opening = Opening { reactor, device: &*device, disk: &*disk, key, options };
        let mut unlocked = opening.read_header().await?;
        let pages = opening.wanted_bytes(&unlocked).div_ceil(PAGE_BLOCKS as u64 * BLOCK);
        let cache = SlotCache::new(options.cache_memory.as_ref(), options.cache_bytes, pages)?;
        let writer = options.mode.writer();
        if let Some(writer) = writer {
            unlocked = opening.take_header(writer).await?;
        }

        let actual = unlocked.header.size_bytes.get();
        let wanted = opening.wanted_bytes(&unlocked);
        let keys = SharedKeyring::new(unlocked.keys.clone());
        let regions = RegionMap::new(keys.clone(), wanted);
        let unsound = regions.load(&*disk, 0..map_pages(actual)).await?;
        if writer.is_some() {
            for index in unsound.into_iter().chain(map_pages(actual)..map_pages(wanted)) {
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
            header_copy: Box::new(unlocked.header.clone().into()),
            cache,
            faults: Faults::new(unlocked.header.info().uuid),
            regions: regions.into(),
            table: Default::default(),
            replay: Default::default(),
            epoch: WriterEpoch::new(unlocked.header.epoch).into(),
            header: Box::new(unlocked.into()),
            is_shared_storage: options.is_shared_storage,
            pacer: options.pacer.clone(),
            counters: Default::default(),
            backlog: Default::default(),
            detached_ops: 0.into(),
        });
        if volume.read_only || options.is_shared_storage {
            watch_header(&volume, reactor);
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
    fn wanted_bytes(&self, unlocked: &UnlockedHeader) -> u64 {
        self.options.size_bytes.unwrap_or(unlocked.header.size_bytes.get())
    }

    /// Reads the header, and checks that the volume can be opened as we were asked to.
    async fn read_header(&self) -> Result<UnlockedHeader, CipherError> {
        let geometry = self.device.geometry();
        let unlocked = UnlockedHeader::new(Header::load(self.disk, geometry.size_bytes).await?, self.key)?;
        let is_writer = self.options.mode.writer().is_some();
        if is_writer && geometry.read_only {
            return Err(CipherError::ReadOnly);
        }
        let found = unlocked.header.info();
        check_mode(&self.options.mode, &found)?;
        let actual = found.size_bytes;
        let wanted = self.wanted_bytes(&unlocked);
        if wanted < actual {
            return Err(CipherError::Shrink { actual, wanted });
        } else if wanted > actual && !is_writer {
            return Err(CipherError::CannotGrow { actual, wanted });
        }
        Gcm::check_fit(self.device, wanted)?;
        Ok(unlocked)
    }

    /// Makes us the volume's one writer.
    async fn take_header(&self, writer: &Writer) -> Result<UnlockedHeader, CipherError> {
        // What a crashed service left in the back end's cache must hold still before we judge it.
        flush_despite_losses(self.disk).await?;
        let mut unlocked = self.read_header().await?;
        let challenge = Challenge { disk: self.disk, epoch: aws_lc::random() };
        let is_takeover = matches!(self.options.mode, OpenAs::Takeover(_));
        if self.options.is_shared_storage && !is_takeover {
            challenge.contend(self.reactor, unlocked.header.info().writer.is_some()).await?;
            let epoch_before = unlocked.header.epoch;
            unlocked = self.read_header().await?;
            if unlocked.header.epoch != epoch_before {
                return Err(CipherError::Contended);
            }
        }
        unlocked.keep_only(self.key);
        unlocked.header.hold(writer, challenge.epoch);
        unlocked.store(self.disk).await?;
        if self.options.is_shared_storage {
            if is_takeover || !challenge.is_marked().await? {
                challenge.await_handover(self.reactor).await?;
            }
            // The last writer may have gone on while we waited.
            flush_despite_losses(self.disk).await?;
        }
        Ok(unlocked)
    }
}

/// None of the writes that may have been lost is ours, so all that counts is that one flush gets through.
async fn flush_despite_losses(disk: &dyn Channel) -> Result<(), IoError> {
    retry(IoError::LostWrites, ATTEMPTS, async || disk.flush().await).await
}

/// Refuses a writer where another holds the volume, or has had it since.
fn check_mode(mode: &OpenAs, found: &GcmInfo) -> Result<(), CipherError> {
    let Some(ours) = mode.writer() else { return Ok(()) };
    if !(1..=Writer::MAX_NAME_BYTES).contains(&ours.name.len()) {
        return Err(CipherError::BadWriterName);
    }
    let other = found.last_writer.clone().filter(|last| last.service_id != ours.service_id);
    match (mode, other) {
        (OpenAs::Takeover(_), _) | (_, None) => Ok(()),
        (_, Some(other)) if found.writer.is_some() => Err(CipherError::HeldBy(other)),
        (OpenAs::Returning(_), Some(other)) => Err(CipherError::Replaced(other)),
        (_, Some(_)) => Ok(()),
    }
}
