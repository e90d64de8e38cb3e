//! A listener as controllers and the discovery log see it: NVMe's port. Shared by all reactors.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use forebay_net::address::Endpoint;
use forebay_nvme::log::AnaState;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::target::config::ListenerReport;

pub(crate) struct Port {
    pub id: u16,
    pub endpoint: Endpoint,
    ana_state: AtomicU8,
    pub bound: Mutex<Result<Vec<SocketAddr>, Arc<io::Error>>>,
    /// The listener's task holds the only receiver.
    pub closed: watch::Sender<bool>,
}

impl Port {
    pub fn new(id: u16, endpoint: Endpoint) -> Self {
        let bound = Mutex::new(Err(io::Error::other("starting").into()));
        Self { id, endpoint, ana_state: AtomicU8::new(0), bound, closed: watch::Sender::new(false) }
    }

    pub fn ana_state(&self) -> AnaState {
        // Relaxed: a command that races with a change may see either state.
        AnaState(self.ana_state.load(Ordering::Relaxed))
    }

    /// Says whether that is a change.
    pub fn set_ana_state(&self, state: AnaState) -> bool {
        self.ana_state.swap(state.0, Ordering::Relaxed) != state.0
    }

    pub fn report(&self) -> ListenerReport {
        ListenerReport { endpoint: self.endpoint.clone(), bound: self.bound.lock().clone() }
    }
}
