//! How far a queue's host has got with DH-HMAC-CHAP. Until it is through, the queue takes no other command.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use forebay_reactor::Instant;
use tokio::sync::Mutex;

use crate::security::ChapSecret;
use crate::security::chap::controller::Verifier;

/// How long a host has for a transaction, and for its first one from Connect.
// limit: authentication.transaction-timeout
pub(crate) const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(crate) struct AuthState {
    pub is_pending: Cell<bool>,
    pub verifier: Mutex<Verifier>,
    /// The secret that the host last proved.
    pub proved: RefCell<Option<Arc<ChapSecret>>>,
    pub transaction_ends: Cell<Option<Instant>>,
    pub grace_ends: Cell<Option<Instant>>,
}

impl AuthState {
    /// Whether the host has proved itself, or never had to.
    pub fn is_done(&self) -> bool {
        !self.is_pending.get()
    }

    pub fn require(&self, now: Instant) {
        self.is_pending.set(true);
        self.transaction_ends.set(Some(now + TRANSACTION_TIMEOUT));
    }

    /// When the connection ends, unless its host authenticates first.
    pub fn deadline(&self) -> Instant {
        let deadlines = [self.transaction_ends.get(), self.grace_ends.get()];
        deadlines.into_iter().flatten().min().unwrap_or(Instant::NEVER)
    }
}
