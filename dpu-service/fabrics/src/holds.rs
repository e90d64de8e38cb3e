//! Keeps new writes back while earlier ones might still land on top of them. Shared by all reactors.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::Notify;

#[derive(Default)]
pub(crate) struct Holds {
    count: AtomicUsize,
    released: Notify,
}

#[must_use = "dropping a hold releases it"]
pub(crate) struct Hold(Arc<Holds>);

impl Holds {
    pub fn hold(self: &Arc<Self>) -> Hold {
        self.count.fetch_add(1, Ordering::AcqRel);
        Hold(self.clone())
    }

    pub fn is_clear(&self) -> bool {
        // Pairs with the updates in `hold` and `Hold::drop`.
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

impl Drop for Hold {
    fn drop(&mut self) {
        if self.0.count.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.0.released.notify_waiters();
        }
    }
}
