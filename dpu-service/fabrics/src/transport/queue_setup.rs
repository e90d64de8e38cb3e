//! What the initiator asks of a transport for one queue. Plain data.

use std::net::SocketAddr;
use std::time::Duration;

use forebay_net::Route;
use forebay_net::address::Transport;
use forebay_nvme::tcp::Digests;

/// What a transport needs to know of a queue.
#[derive(Clone, Copy)]
pub(crate) struct QueueSetup {
    pub transport: Transport,
    pub address: SocketAddr,
    pub route: Route,
    /// Zero for an admin queue, as is `cntlid`.
    pub qid: u16,
    pub cntlid: u16,
    /// The commands that may be in flight; more wait their turn.
    pub depth: u8,
    pub in_capsule_bytes: usize,
    pub digests: DigestRequest,
    /// A command that takes longer closes the queue.
    pub timeout: Duration,
}

/// The digests that a connection asks for, and those of them that it cannot do without.
#[derive(Clone, Copy)]
pub(crate) struct DigestRequest {
    pub wanted: Digests,
    pub required: Digests,
}

impl DigestRequest {
    pub fn exactly(digests: Digests) -> Self {
        Self { wanted: digests, required: digests }
    }

    /// Whether a target may answer with these bits.
    pub fn accepts(self, granted: u8) -> bool {
        granted & !self.wanted.into_bits() == 0 && self.required.into_bits() & !granted == 0
    }
}
