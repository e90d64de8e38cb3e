//! Being the volume's one writer: noticing a takeover, changing the header, and stepping down.
//!
//! The checks here are a second line of defence. They cannot stop a write that is already on its way,
//! which is why a takeover needs the old writer fenced by a reservation, or powered off.

use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use forebay_block::IoError;
use forebay_reactor::Op;
use tokio::sync::Mutex;

use super::header::{Found, Header};
use super::health::Halt;
use super::lane::Lane;

/// A writer reads the header again when it last did so this long ago, or the back end has reconnected.
const TRUSTED_FOR: Duration = Duration::from_secs(1);

/// The atomics only spare a read of the header, so their accesses are relaxed.
pub struct Tenure {
    pub header: Mutex<Header>,
    trusted_until_nanos: AtomicU64,
    losses: AtomicU64,
}

impl Tenure {
    pub fn new(header: Header) -> Self {
        Self { header: Mutex::new(header), trusted_until_nanos: 0.into(), losses: 0.into() }
    }
}

impl Lane {
    /// Fails if another service has taken the volume over.
    pub async fn confirm_tenure(&self) -> Result<(), IoError> {
        let tenure = &self.volume.tenure;
        let trusted = || {
            self.reactor.now().as_nanos() < tenure.trusted_until_nanos.load(Ordering::Relaxed)
                && self.volume.device.loss_count() == tenure.losses.load(Ordering::Relaxed)
        };
        if !trusted() {
            Op::new(async {
                let header = tenure.header.lock().await;
                if trusted() { Ok(()) } else { self.check_header(&header).await.map(drop) }
            })
            .await?;
        }
        self.volume.running()
    }

    /// Compares the stored copies with ours, and returns how many are damaged.
    async fn check_header(&self, ours: &Header) -> Result<u64, IoError> {
        let volume = &*self.volume;
        volume.running()?;
        let (until, losses) = (self.reactor.now() + TRUSTED_FOR, volume.device.loss_count());
        let mut damaged = 0;
        for copy in Header::read_copies(&*self.disk).await? {
            match copy {
                Found::Header(found) if found.tenure != ours.tenure => {
                    volume.halt(Halt::Replaced(found.info().writer))
                }
                Found::Header(_) => {}
                Found::Damaged | Found::Nothing => damaged += 1,
            }
        }
        volume.running()?;
        volume.tenure.trusted_until_nanos.store(until.as_nanos(), Ordering::Relaxed);
        volume.tenure.losses.store(losses, Ordering::Relaxed);
        Ok(damaged)
    }

    /// Changes the header, if it is still ours. Returns how many of its copies were damaged.
    pub async fn update_header(&self, change: impl FnOnce(&mut Header)) -> Result<u64, IoError> {
        let mut header = self.volume.tenure.header.lock().await;
        let damaged = self.check_header(&header).await?;
        change(&mut header);
        header.store(&*self.disk, &self.volume.keys).await?;
        Ok(damaged)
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
        let step_down = |header: &mut Header| {
            header.set_writer("");
            self.volume.halt(Halt::Closed);
        };
        self.update_header(step_down).await.map(drop)
    }
}
