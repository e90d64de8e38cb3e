//! Becoming the one writer on storage that keeps nobody out. Any reactor may run this.
//!
//! An opener writes its tenure to the challenge block, waits, and takes the header only if its mark is still
//! there. So of several at once the last one wins, as in Lamport's fast mutual exclusion. A live writer
//! keeps putting its own mark back, which tells a clone from a service that has crashed.

use std::time::Duration;

use forebay_block::{Channel, IoBuf, IoError};
use forebay_reactor::Reactor;

use super::header::{Found, Header};
use super::layout::{BLOCK_BYTES, CHALLENGE};
use super::tenure::TRUSTED_FOR;
use crate::CipherError;

/// How often a writer looks for a challenge.
pub const ANSWER_EVERY: Duration = Duration::from_millis(400);
/// For others that have found the volume free to make their marks.
const RIVALS_WAIT: Duration = Duration::from_millis(200);
/// A writer that has not answered by then has stopped trusting its tenure, so it reads the header next.
const ANSWER_WAIT: Duration = TRUSTED_FOR.saturating_add(Duration::from_millis(500));
/// The same, for one whose header has been replaced.
const HANDOVER_WAIT: Duration = TRUSTED_FOR.saturating_add(Duration::from_millis(100));

/// The challenge block, as the holder of one tenure uses it.
pub struct Challenge<'a> {
    pub disk: &'a dyn Channel,
    pub tenure: [u8; 8],
}

impl Challenge<'_> {
    pub async fn mark(&self) -> Result<(), IoError> {
        let mut block = IoBuf::zeroed(BLOCK_BYTES);
        block[..8].copy_from_slice(&self.tenure);
        self.disk.write(CHALLENGE, &mut block, true).await
    }

    pub async fn is_marked(&self) -> Result<bool, IoError> {
        let mut block = IoBuf::new(BLOCK_BYTES);
        match self.disk.read(CHALLENGE, &mut block).await {
            // The next mark heals it.
            Err(IoError::Corrupt) => Ok(false),
            result => result.map(|()| block[..8] == self.tenure),
        }
    }

    /// Comes before the header is taken. `is_held` says that it names our own service.
    pub async fn make(&self, reactor: &Reactor, is_held: bool) -> Result<(), CipherError> {
        self.mark().await?;
        reactor.sleep(if is_held { ANSWER_WAIT } else { RIVALS_WAIT }).await;
        match self.is_marked().await? {
            true => Ok(()),
            false if is_held => Err(CipherError::LiveClone),
            false => Err(CipherError::Contended),
        }
    }

    /// Comes after the header is taken, if somebody else may have taken it too, or may not know yet.
    pub async fn outlast(&self, reactor: &Reactor) -> Result<(), CipherError> {
        reactor.sleep(HANDOVER_WAIT).await;
        let is_other = |copy: &Found| matches!(copy, Found::Header(header) if header.tenure != self.tenure);
        if Header::read_copies(self.disk).await?.iter().any(is_other) {
            return Err(CipherError::Contended);
        }
        Ok(self.mark().await?)
    }
}
