//! Checkpoints: a flush, and then settling the pages that it frees. They run for a Flush command, when
//! the replay buffer or the table of pages fills, and shortly after any write.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use forebay_block::IoError;
use forebay_reactor::Op;

use super::lane::Lane;
use super::page::Page;
use super::table::{Claim, MAX_PAGES};
use crate::join;

// limit: clean.clean-after
const CLEAN_AFTER: Duration = Duration::from_secs(1);
/// How many pages a checkpoint has in flight.
const DEPTH: usize = 64;

impl Lane {
    /// Other pages are left for later: they may well be written to again.
    pub async fn flush(self: &Rc<Self>) -> Result<(), IoError> {
        self.checkpoint(Page::holds_up_flush).await
    }

    pub async fn checkpoint(self: &Rc<Self>, wanted: fn(&Page) -> bool) -> Result<(), IoError> {
        let volume = &*self.volume;
        self.make_durable(volume.barrier.next()).await?;
        let mut numbers = self.page_list.take();
        volume.table.list(wanted, &mut numbers);
        let settle = async |number| {
            volume.running()?;
            let claim = Claim::take(volume, number, 0).await;
            claim.with(|page| page.settle(volume.barrier.durable()));
            claim.store(&*self.disk).await
        };
        // One page that cannot be written must not keep the others in the table for good.
        let outcome = Cell::new(Ok(()));
        let carry_on = async |number| match settle(number).await {
            Err(error @ (IoError::Unreachable | IoError::Fenced)) => Err(error),
            result => {
                outcome.set(outcome.get().and(result));
                Ok(())
            }
        };
        let result = join::all::<DEPTH>(numbers.iter().map(|number| Op::new(carry_on(*number)))).await;
        self.page_list.set(numbers);
        volume.note_flush(result.and(outcome.get()))
    }

    /// How full the fuller of the replay buffer and the table is, in halves.
    fn pressure(&self) -> usize {
        let volume = &*self.volume;
        (2 * volume.barrier.held_bytes() / volume.replay_bytes).max(2 * volume.table.len() / MAX_PAGES)
    }

    /// Comes before every write and trim. It cleans in the background from half full, and waits at full.
    pub async fn admit_change(self: &Rc<Self>) -> Result<(), IoError> {
        self.confirm_tenure().await?;
        self.arm_cleaner();
        match self.pressure() {
            0 => {}
            1 if self.cleaning_early.replace(true) => {}
            1 => {
                let lane = self.clone();
                self.reactor.spawn(async move {
                    // The next write to find the volume full, or the next Flush, reports a failure.
                    let _ = lane.clean(|| lane.pressure() >= 1).await;
                    lane.cleaning_early.set(false);
                });
            }
            _ => {
                let is_full = || self.pressure() >= 2;
                let cleaned = Op::new(self.clean(is_full)).await;
                return if is_full() { cleaned } else { Ok(()) };
            }
        }
        Ok(())
    }

    async fn clean(self: &Rc<Self>, still_needed: impl Fn() -> bool) -> Result<(), IoError> {
        let wanted = self.volume.barrier.next();
        let mut cleaned = self.volume.cleaning.lock().await;
        self.volume.running()?;
        // Reads in flight can keep the table full, and then all who wait must share one checkpoint.
        if *cleaned < wanted && still_needed() {
            let epoch = self.volume.barrier.next();
            self.checkpoint(|_| true).await?;
            *cleaned = epoch;
        }
        Ok(())
    }

    /// Sees to it that an idle volume ends up flushed and settled, and holds no buffers.
    pub fn arm_cleaner(self: &Rc<Self>) {
        if self.cleaner_armed.replace(true) {
            return;
        }
        let (lane, pause) = (Rc::downgrade(self), self.reactor.sleep(CLEAN_AFTER));
        self.reactor.spawn(async move {
            pause.await;
            let Some(lane) = lane.upgrade() else { return };
            let volume = &*lane.volume;
            let is_dirty = || volume.table.len() > 0 || volume.barrier.held_bytes() > 0;
            // A failure shows in the volume's health.
            let _ = lane.clean(is_dirty).await;
            lane.cleaner_armed.set(false);
            if is_dirty() && volume.running().is_ok() {
                lane.arm_cleaner();
            }
        });
    }
}
