//! Keeping other services' writes away while a block is read, changed in part and written back.

use std::sync::Arc;

/// What a device that others may write counts its exclusions with.
pub trait WriterLock: Send + Sync {
    fn release(&self, token: u64);
}

/// While it lives, no other service writes the volume. The default is for a device that has one writer.
#[derive(Default)]
#[must_use = "dropping it lets other writers in"]
pub struct Exclusion(Option<(Arc<dyn WriterLock>, u64)>);

impl Exclusion {
    pub fn new(lock: Arc<dyn WriterLock>, token: u64) -> Self {
        Self(Some((lock, token)))
    }
}

impl Drop for Exclusion {
    fn drop(&mut self) {
        if let Some((lock, token)) = &self.0 {
            lock.release(*token);
        }
    }
}
