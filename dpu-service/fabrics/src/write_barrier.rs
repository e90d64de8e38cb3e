//! Keeps new writes back while earlier ones might still land on top of them. Shared by all reactors.
//!
//! The barrier is up for as long as any guard lives. The target has one for each host, and the initiator one
//! for each device.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::Notify;

#[derive(Default)]
pub(crate) struct WriteBarrier {
    count: AtomicUsize,
    released: Notify,
}

#[must_use = "dropping the last guard lets writes go on"]
pub(crate) struct BarrierGuard(Arc<WriteBarrier>);

impl WriteBarrier {
    pub fn raise(self: &Arc<Self>) -> BarrierGuard {
        self.count.fetch_add(1, Ordering::AcqRel);
        BarrierGuard(self.clone())
    }

    pub fn is_clear(&self) -> bool {
        // Pairs with the updates in `raise` and `BarrierGuard::drop`.
        self.count.load(Ordering::Acquire) == 0
    }

    pub async fn cleared(&self) {
        loop {
            let released = self.released.notified();
            if self.is_clear() {
                return;
            }
            released.await;
        }
    }
}

impl Drop for BarrierGuard {
    fn drop(&mut self) {
        if self.0.count.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.0.released.notify_waiters();
        }
    }
}
