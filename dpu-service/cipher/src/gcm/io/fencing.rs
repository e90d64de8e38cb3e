//! Fencing: a writer checks that the header still has its epoch before it changes anything.
//!
//! These checks are a second line of defence. They cannot stop a write that is already on its way, which is why a
//! takeover needs the old writer fenced by a reservation, or powered off.

use std::rc::Rc;
use std::sync::Arc;

use forebay_block::{Channel, IoBuf, IoError, IoOp, Lead};
use forebay_reactor::{Op, Reactor};

use crate::gcm::header::{Challenge, Header};
use crate::gcm::health::Halt;
use crate::gcm::volume::Gcm;

/// How often a write is issued again that the back end has handed back.
const REISSUES: usize = 16;

/// The back end as a writer uses it. Every change is checked just before it is issued, however long it
/// has waited, and again if the back end hands it back, as a remote one does whose registration lapsed.
pub struct FencedChannel {
    pub volume: Arc<Gcm>,
    pub disk: Rc<dyn Channel>,
    pub reactor: Reactor,
}

impl FencedChannel {
    /// Fails if another service has taken the volume over.
    pub async fn confirm_epoch(&self) -> Result<(), IoError> {
        let Gcm { epoch, device, .. } = &*self.volume;
        let is_trusted = || epoch.is_trusted(self.reactor.now(), device.loss_count());
        if !is_trusted() {
            Op::new(async {
                let _checking = epoch.checking.lock().await;
                if is_trusted() { Ok(()) } else { self.check_header().await.map(drop) }
            })
            .await?;
        }
        self.volume.faults.check_not_replaced()
    }

    /// Renews the trust in our epoch, and answers any challenge to it. Says which copies are intact.
    pub async fn check_header(&self) -> Result<[bool; 2], IoError> {
        let volume = &*self.volume;
        volume.faults.check_not_replaced()?;
        let started = self.reactor.now();
        let losses = volume.device.loss_count();
        let challenge = Challenge { disk: &*self.disk, epoch: volume.epoch.ours };
        if volume.is_shared_storage && !challenge.is_marked().await? {
            self.compare_header().await?;
            challenge.mark().await?;
        }
        // Last, since an answer may have come too late.
        let intact = self.compare_header().await?;
        volume.epoch.renew(started, losses);
        Ok(intact)
    }

    async fn compare_header(&self) -> Result<[bool; 2], IoError> {
        let mut intact = [false; 2];
        for (copy, intact) in Header::read_copies(&*self.disk).await?.into_iter().zip(&mut intact) {
            let Ok(found) = copy else { continue };
            if !self.volume.epoch.is_ours(found.epoch) {
                self.volume.faults.halt(Halt::Replaced(found.info().last_writer.map(|writer| writer.name)));
                return Err(IoError::Fenced);
            }
            *intact = true;
        }
        Ok(intact)
    }

    async fn change(&self, mut issue: impl AsyncFnMut() -> Result<(), IoError>) -> Result<(), IoError> {
        for _ in 0..=REISSUES {
            self.confirm_epoch().await?;
            match issue().await {
                Err(IoError::LostWrites) => {}
                result => return result,
            }
        }
        Err(IoError::LostWrites)
    }
}

impl Channel for FencedChannel {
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
