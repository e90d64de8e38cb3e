//! Whether an attachment is over, as its kernels see it. The shim's thread asks too.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use forebay_host_shim::Owner;
use forebay_kernels::state;
use forebay_nvme::Status;
use zerocopy::IntoBytes;

use crate::Error;
use crate::engine::Allocation;

/// Where the rings start, with the word that the service sets when it ends the attachment.
#[derive(Clone)]
pub(crate) enum AbortWord {
    Host(u64),
    Gpu(Arc<Allocation>),
}

#[derive(Clone)]
pub(crate) struct Poison {
    state: Arc<Allocation>,
    abort_word: AbortWord,
    refusal: Arc<OnceLock<String>>,
}

impl Poison {
    /// # Safety
    /// Host rings must stay mapped for as long as this is an [`Owner`].
    pub unsafe fn new(state: Arc<Allocation>, abort_word: AbortWord) -> Self {
        Self { state, abort_word, refusal: Arc::default() }
    }

    pub fn set(&self) {
        // It fails only once the GPU's context is lost, and then no kernel runs.
        let _ =
            self.state.upload(state::POISON, u64::from(Status::ABORTED_BY_HOST.do_not_retry().0).as_bytes());
    }

    pub fn check(&self) -> Result<(), Error> {
        let mut poison = 0u64;
        self.state.download(state::POISON, poison.as_mut_bytes())?;
        match Status(poison as u16).kind() {
            Status::SUCCESS => Ok(()),
            Status::HOST_PATH_ERROR => Err(Error::TimedOut),
            _ => Err(self.refusal.get().cloned().map_or(Error::Aborted, Error::NotResumed)),
        }
    }
}

impl Owner for Poison {
    fn is_over(&self) -> bool {
        let mut word = 0u64;
        match &self.abort_word {
            AbortWord::Host(address) => {
                let shared = std::ptr::with_exposed_provenance_mut(*address as usize);
                // SAFETY: the promise of `new`. Relaxed: the word announces no other memory.
                word = unsafe { AtomicU64::from_ptr(shared) }.load(Ordering::Relaxed);
            }
            // If this fails, so does the check below.
            AbortWord::Gpu(rings) => drop(rings.download(0, word.as_mut_bytes())),
        }
        word != 0 || self.check().is_err()
    }

    fn give_up(&self, reason: &forebay_host_shim::Error) {
        let _ = self.refusal.set(reason.to_string());
        self.set();
    }
}
