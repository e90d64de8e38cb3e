//! Becoming the one writer on storage that keeps nobody out. Any reactor may run this.
//!
//! An opener writes its epoch to the challenge block, waits, and takes the header only if its mark is still
//! there. So of several at once the last one wins, as in Lamport's fast mutual exclusion. A live writer
//! keeps putting its own mark back, which tells a clone from a service that has crashed.

use std::time::Duration;

use forebay_block::{Channel, IoBuf, IoError};
use forebay_reactor::Reactor;

use super::epoch::TRUSTED_FOR;
use super::stored::Header;
use crate::CipherError;
use crate::gcm::layout::{BLOCK_BYTES, CHALLENGE};

/// How often a writer looks for a challenge.
pub const ANSWER_EVERY: Duration = Duration::from_millis(400);
/// For others that have found the volume free to make their marks.
const CONTENDERS_WAIT: Duration = Duration::from_millis(200);
/// A writer that has not answered by then has stopped trusting its epoch, so it reads the header next.
const ANSWER_WAIT: Duration = TRUSTED_FOR.saturating_add(Duration::from_millis(500));
/// The same, for one whose header has been replaced.
const HANDOVER_WAIT: Duration = TRUSTED_FOR.saturating_add(Duration::from_millis(100));

/// The challenge block, as the holder of one epoch uses it.
pub struct Challenge<'a> {
    pub disk: &'a dyn Channel,
    pub epoch: [u8; 8],
}

impl Challenge<'_> {
    pub async fn mark(&self) -> Result<(), IoError> {
        let mut block = IoBuf::zeroed(BLOCK_BYTES);
        block[..8].copy_from_slice(&self.epoch);
        self.disk.write(CHALLENGE, &mut block, true).await
    }

    pub async fn is_marked(&self) -> Result<bool, IoError> {
        let mut block = IoBuf::new(BLOCK_BYTES);
        match self.disk.read(CHALLENGE, &mut block).await {
            // The next mark heals it.
            Err(IoError::Corrupt) => Ok(false),
            result => result.map(|()| block[..8] == self.epoch),
        }
    }

    /// Comes before the header is taken. `is_held` says that it names our own service.
    pub async fn contend(&self, reactor: &Reactor, is_held: bool) -> Result<(), CipherError> {
        self.mark().await?;
        reactor.sleep(if is_held { ANSWER_WAIT } else { CONTENDERS_WAIT }).await;
        match self.is_marked().await? {
            true => Ok(()),
            false if is_held => Err(CipherError::LiveClone),
            false => Err(CipherError::Contended),
        }
    }

    /// Comes after the header is taken, if somebody else may have taken it too, or may not know yet.
    pub async fn await_handover(&self, reactor: &Reactor) -> Result<(), CipherError> {
        reactor.sleep(HANDOVER_WAIT).await;
        if Header::read_copies(self.disk).await?.iter().flatten().any(|header| header.epoch != self.epoch) {
            return Err(CipherError::Contended);
        }
        Ok(self.mark().await?)
    }
}
