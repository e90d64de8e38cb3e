//! Being the volume's one writer: noticing a takeover, changing the header, and stepping down.
//!
//! The checks here are a second line of defence. They cannot stop a write that is already on its way,
//! which is why a takeover needs the old writer fenced by a reservation, or powered off.

use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use forebay_block::{Channel, IoBuf, IoError, IoOp, Lead};
use forebay_reactor::{Op, Reactor};
use tokio::sync::Mutex;

use super::Gcm;
use super::challenge::Challenge;
use super::header::{Found, Header};
use super::health::Halt;
use super::lane::Lane;
use super::mirror::Mirror;
use super::unlocked::Unlocked;

/// A writer reads the header again when it last did so this long ago, or the back end has reconnected.
pub const TRUSTED_FOR: Duration = Duration::from_secs(1);
/// How often a write is issued again that the back end has handed back.
const REISSUES: usize = 16;

/// The atomics only spare a read of the header, so their accesses are relaxed.
pub struct Tenure {
    pub unlocked: Mutex<Unlocked>,
    is_shared_storage: bool,
    /// The header's mark of this writer's time, for checks that run while it is locked.
    ours: [u8; 8],
    /// The mark that our erasure gives it.
    pub erased: OnceLock<[u8; 8]>,
    /// Those who wait share one check.
    checking: Mutex<()>,
    trusted_until_nanos: AtomicU64,
    losses: AtomicU64,
}

impl Tenure {
    pub fn new(unlocked: Unlocked, is_shared_storage: bool) -> Self {
        Self {
            ours: unlocked.header.tenure,
            unlocked: Mutex::new(unlocked),
            is_shared_storage,
            erased: OnceLock::new(),
            checking: Mutex::new(()),
            trusted_until_nanos: AtomicU64::new(0),
            losses: AtomicU64::new(0),
        }
    }

    fn is_ours(&self, mark: [u8; 8]) -> bool {
        mark == self.ours || self.erased.get() == Some(&mark)
    }
}

impl Gcm {
    /// Fails if another service has taken the volume over.
    async fn confirm_tenure(&self, disk: &dyn Channel, reactor: &Reactor) -> Result<(), IoError> {
        let tenure = &self.tenure;
        let trusted = || {
            reactor.now().as_nanos() < tenure.trusted_until_nanos.load(Ordering::Relaxed)
                && self.device.loss_count() == tenure.losses.load(Ordering::Relaxed)
        };
        if !trusted() {
            Op::new(async {
                let _turn = tenure.checking.lock().await;
                if trusted() { Ok(()) } else { self.check_header(disk, reactor).await.map(drop) }
            })
            .await?;
        }
        self.not_replaced()
    }

    /// Renews the trust in our tenure, and answers any challenge to it. Says which copies are intact.
    pub(super) async fn check_header(
        &self,
        disk: &dyn Channel,
        reactor: &Reactor,
    ) -> Result<[bool; 2], IoError> {
        self.not_replaced()?;
        let until = reactor.now() + TRUSTED_FOR;
        let losses = self.device.loss_count();
        let challenge = Challenge { disk, tenure: self.tenure.ours };
        if self.tenure.is_shared_storage && !challenge.is_marked().await? {
            self.compare_header(disk).await?;
            challenge.mark().await?;
        }
        // Last, since an answer may have come too late.
        let intact = self.compare_header(disk).await?;
        self.tenure.trusted_until_nanos.store(until.as_nanos(), Ordering::Relaxed);
        self.tenure.losses.store(losses, Ordering::Relaxed);
        Ok(intact)
    }

    async fn compare_header(&self, disk: &dyn Channel) -> Result<[bool; 2], IoError> {
        let mut intact = [false; 2];
        for (copy, intact) in Header::read_copies(disk).await?.into_iter().zip(&mut intact) {
            let Found::Header(found) = copy else { continue };
            if !self.tenure.is_ours(found.tenure) {
                self.halt(Halt::Replaced(found.info().last_writer.map(|writer| writer.name)));
                return Err(IoError::Fenced);
            }
            *intact = true;
        }
        Ok(intact)
    }

    /// A volume that is being closed or erased has its header still to write.
    fn not_replaced(&self) -> Result<(), IoError> {
        self.running().or_else(|error| if error == IoError::Fenced { Err(error) } else { Ok(()) })
    }
}

/// The back end as a writer uses it. Every change is checked just before it is issued, however long it
/// has waited, and again if the back end hands it back, as a remote one does whose registration lapsed.
pub struct Guarded {
    pub volume: Arc<Gcm>,
    pub disk: Rc<dyn Channel>,
    pub reactor: Reactor,
}

impl Guarded {
    async fn change(&self, mut issue: impl AsyncFnMut() -> Result<(), IoError>) -> Result<(), IoError> {
        for _ in 0..=REISSUES {
            self.volume.confirm_tenure(&*self.disk, &self.reactor).await?;
            match issue().await {
                Err(IoError::LostWrites) => {}
                result => return result,
            }
        }
        Err(IoError::LostWrites)
    }
}

impl Channel for Guarded {
    fn read<'a>(&'a self, offset: u64, buf: &'a mut IoBuf) -> IoOp<'a> {
        self.disk.read(offset, buf)
    }

    fn write<'a>(&'a self, offset: u64, buf: &'a mut IoBuf, fua: bool) -> IoOp<'a> {
        Op::new(self.change(async move || self.disk.write(offset, buf, fua).await))
    }

    fn flush(&self) -> IoOp<'_> {
        self.disk.flush()
    }

    fn write_zeroes(&self, offset: u64, len_bytes: u64, deallocate: bool) -> IoOp<'_> {
        Op::new(self.change(async move || self.disk.write_zeroes(offset, len_bytes, deallocate).await))
    }

    fn discard(&self, offset: u64, len_bytes: u64) -> IoOp<'_> {
        Op::new(self.change(async move || self.disk.discard(offset, len_bytes).await))
    }

    fn prefetch(&self, offset: u64, lead: Lead) {
        self.disk.prefetch(offset, lead);
    }
}

impl Lane {
    /// Fails if another service has taken the volume over.
    pub async fn confirm_tenure(&self) -> Result<(), IoError> {
        self.volume.running()?;
        self.volume.confirm_tenure(&*self.unguarded, &self.reactor).await?;
        self.volume.running()
    }

    /// Changes the header, if it is still ours. Returns how many of its copies were damaged.
    pub async fn update_header(&self, change: impl FnOnce(&mut Unlocked)) -> Result<u64, IoError> {
        let volume = &*self.volume;
        let mut unlocked = volume.tenure.unlocked.lock().await;
        volume.running()?;
        let intact = volume.check_header(&*self.unguarded, &self.reactor).await?;
        volume.running()?;
        if intact[0] != intact[1] {
            unlocked.mirror = Mirror::relying_on(usize::from(intact[1]));
        }
        change(&mut unlocked);
        unlocked.store(&*self.disk).await?;
        volume.keys.set(&unlocked.keys);
        volume.summarize(&unlocked.header);
        Ok(intact.into_iter().filter(|intact| !intact).count() as u64)
    }

    /// Settles everything and frees the volume for another writer. After a failure it stays ours.
    pub async fn close(self: &Rc<Self>) -> Result<(), IoError> {
        // Pairs with the decrement in `Unstoppable`.
        while self.volume.orphans.load(Ordering::Acquire) > 0 {
            self.reactor.sleep(Duration::from_millis(1)).await;
        }
        let _no_cleaner = self.volume.cleaning.lock().await;
        if self.volume.read_only || self.volume.is_erased() {
            return Ok(());
        }
        self.checkpoint(|_| true).await?;
        let step_down = |unlocked: &mut Unlocked| {
            unlocked.header.release();
            self.volume.halt(Halt::Closed);
        };
        self.update_header(step_down).await.map(drop)
    }
}
