//! The initiator's interface to a transport: what it asks for, and the queue pair that it gets.

use std::sync::Arc;
use std::time::Duration;

use forebay_block::IoBuf;
use forebay_net::Route;
use forebay_net::address::Transport;
use forebay_nvme::tcp::Digests;
use forebay_nvme::{Command, Completion};
use forebay_reactor::Op;

use super::error::Error;

/// What a transport needs to know of a queue.
#[derive(Clone, Copy)]
pub(crate) struct QueueSetup {
    pub transport: Transport,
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

/// The queue closed before the command completed.
pub(crate) struct Lost {
    /// Whether the controller may have the command, and may yet carry it out.
    pub was_sent: bool,
}

/// A transport's connection to a controller, on one reactor. Dropping it closes it.
pub(crate) trait QueuePair {
    /// Runs a command, for which the transport fills in the ID and the data pointer. `buf` is lent as to
    /// a [`forebay_block::Channel`]. A success means that all of it was moved intact.
    fn submit<'a>(&'a self, command: Command, buf: &'a mut IoBuf) -> Op<'a, Result<Completion, Lost>>;

    /// Closes the queue and sends nothing more.
    fn close(&self);

    /// Waits until the queue has closed, and says why it did.
    fn closed(&self) -> Op<'_, Arc<Error>>;
}

/// A transport's new connection.
pub(crate) struct Opened {
    pub queue: Box<dyn QueuePair>,
    /// Empty without TLS.
    pub cipher_suite: String,
    /// Those that the target agreed to.
    pub digests: Digests,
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
