//! The commands of a history, and what each may return.

use std::ops::Range;
use std::time::Duration;

use forebay_block::{Channel, IoBuf, IoError};
use forebay_cipher::Gcm;
use forebay_reactor::Reactor;

use super::schedule::{LATENCY, World};
use crate::decryptor::data_offset;
use crate::rig::{blocks, versions};

/// Commands start just after these blocks, so that they collide, and straddle pages and regions.
pub const HOT_SPOTS: [u64; 4] = [0, 60, 2044, 4200];
/// This block is only ever written in parts, so it must always read.
pub const PATCHED: u64 = 20;
/// What stands for its sectors in the model.
pub const SECTORS: Range<u64> = 1 << 20..(1 << 20) + 8;

fn sector(version: u32) -> Vec<u8> {
    version.to_le_bytes().repeat(128)
}

fn sector_versions(block: &[u8]) -> Option<Vec<u32>> {
    let version = |bytes: &[u8]| {
        Some(u32::from_le_bytes(bytes.as_chunks().0[0])).filter(|version| bytes == sector(*version))
    };
    block.chunks(512).map(version).collect()
}

impl World {
    fn pick_hot_blocks(&self) -> (u64, usize) {
        (self.pick(&HOT_SPOTS) + self.below(6), self.pick(&[1, 1, 1, 2, 3, 5]))
    }

    pub fn pick_blocks(&self) -> (u64, usize) {
        if self.below(6) == 0 { (PATCHED, 1) } else { self.pick_hot_blocks() }
    }

    fn next_version(&self) -> u32 {
        self.last_version.update(|version| version + 1);
        self.last_version.get()
    }

    /// Only a user's own write of a whole block may cost that block.
    pub fn may_be_unreadable(&self, block: u64, start: u64, by_the_writer: bool) -> bool {
        self.disk.has_torn(data_offset(block))
            && self.model.borrow().may_be_torn(block..block + 1, start, by_the_writer)
    }

    /// Through the writer, unless there is a `follower`.
    pub async fn read(&self, channel: &dyn Channel, (first, count): (u64, usize), follower: Option<&Gcm>) {
        let by_the_writer = follower.is_none();
        let start = self.model.borrow_mut().tick();
        let mut buf = IoBuf::new(count * 4096);
        let result = channel.read(first * 4096, &mut buf).await;
        let is_excused = match result {
            Err(IoError::Corrupt) => {
                (first..).take(count).any(|block| self.may_be_unreadable(block, start, by_the_writer))
            }
            Err(IoError::Unreachable) => follower.is_some_and(Gcm::must_reopen) && self.key_byte.get() > 1,
            _ => false,
        };
        if is_excused || !self.succeeded(&format!("a read at block {first}"), result) {
            return;
        }
        let (versions, first) = match first {
            PATCHED => (sector_versions(&buf), SECTORS.start),
            _ => (versions(first, &buf), first),
        };
        let Some(versions) = versions else { return self.violate(format!("garbage at {first}")) };
        for (version, block) in versions.into_iter().zip(first..) {
            if !self.model.borrow().permits(block, version, start, by_the_writer) {
                self.violate(format!("block {block} read as version {version} (writer: {by_the_writer})"));
            }
        }
    }

    /// Writes some sectors of a block, as the volume layer does.
    async fn patch(&self, channel: &dyn Channel) {
        let _turn = self.patching.lock().await;
        let first = self.below(8);
        let end = (first + self.pick(&[1, 2, 5])).min(8);
        let version = self.next_version();
        let fua = self.below(5) == 0;
        let id = self.model.borrow_mut().start_write(SECTORS.start + first..SECTORS.start + end, version);
        let patching = async {
            let mut old = IoBuf::new(4096);
            channel.read(PATCHED * 4096, &mut old).await?;
            let mut new = IoBuf::copy_of(&old);
            new[first as usize * 512..end as usize * 512]
                .copy_from_slice(&sector(version).repeat((end - first) as usize));
            channel.prepare_partial_write(PATCHED * 4096, &old, &new).await?;
            channel.write(PATCHED * 4096, &mut new, fua).await
        };
        let succeeded = self.succeeded("a write to part of a block", patching.await);
        self.model.borrow_mut().end_write(id, succeeded, fua);
    }

    async fn change(&self, channel: &dyn Channel, trim: bool) {
        let (first, count) = self.pick_hot_blocks();
        let fua = !trim && self.below(5) == 0;
        let version = if trim { 0 } else { self.next_version() };
        let id = self.model.borrow_mut().start_write(first..first + count as u64, version);
        let result = match trim {
            true => channel.discard(first * 4096, count as u64 * 4096).await,
            false => channel.write(first * 4096, &mut blocks(first, count, version), fua).await,
        };
        self.model.borrow_mut().end_write(id, self.succeeded("a write", result), fua);
    }

    pub async fn work(&self, reactor: &Reactor, channel: &dyn Channel, flush_weight: u64) {
        for _ in 0..self.below(14) {
            match self.below(20 + flush_weight) {
                0..8 => self.change(channel, false).await,
                8..10 => self.change(channel, true).await,
                10..13 => self.patch(channel).await,
                13..18 => self.read(channel, self.pick_blocks(), None).await,
                // A reader that gives up.
                18 => drop(reactor.timeout(LATENCY, self.read(channel, self.pick_blocks(), None)).await),
                19 => reactor.sleep(self.pick(&[LATENCY, LATENCY, Duration::from_millis(1100)])).await,
                _ => {
                    let start = self.model.borrow_mut().tick();
                    if self.succeeded("a flush", channel.flush().await) {
                        self.model.borrow_mut().flushed(start);
                    }
                }
            }
        }
    }
}
