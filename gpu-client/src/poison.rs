//! Whether an attachment is over, as its kernels see it. The shim's thread can end it too.

use std::sync::{Arc, OnceLock};

use forebay_kernels::state;
use forebay_nvme::Status;
use zerocopy::IntoBytes;

use crate::Error;
use crate::engine::Allocation;

#[derive(Clone)]
pub(crate) struct Poison {
    state: Arc<Allocation>,
    refusal: Arc<OnceLock<String>>,
}

impl Poison {
    pub fn new(state: Arc<Allocation>) -> Self {
        Self { state, refusal: Arc::default() }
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

    /// The service will not have the rings back. An earlier cause stands.
    pub fn give_up(&self, refusal: forebay_host_shim::Error) {
        if self.check().is_ok() {
            let _ = self.refusal.set(refusal.to_string());
            self.set();
        }
    }
}
