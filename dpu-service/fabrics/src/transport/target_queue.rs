//! What a transport needs of the target: a queue that takes its commands. Runs on the connection's reactor.

use std::fmt::Display;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use forebay_block::IoBuf;
use forebay_nvme::{Command, Completion, Status};
use forebay_reactor::Reactor;

use crate::security::psk::Psk;

// limit: target.queue-entries
pub(crate) const MAX_QUEUE_ENTRIES: u32 = 256;
/// How long a connection that is ending may take over its last responses.
pub(super) const LINGER: Duration = Duration::from_secs(2);
/// A host is dropped after one to two of these.
// limit: target.stall
const STALL: Duration = Duration::from_secs(30);

/// The target's side of one connection. A transport submits commands until [`Self::supervise`] returns or the
/// connection fails, and then calls [`Self::stop`].
pub(crate) trait TargetQueue: 'static {
    /// Starts a command, unless the host has overrun the queue.
    #[must_use]
    fn submit(self: &Rc<Self>, command: Command, exchange: impl Exchange) -> bool;

    /// A hint that the host is about to submit `command`, which is unchecked.
    fn prefetch(&self, command: &Command);

    /// Returns when the target wants the connection closed.
    async fn supervise(&self);

    /// Drops the commands that have not reached a device, and lets no other reach one.
    fn stop(self: &Rc<Self>);

    /// Waits until the stopped queue has no command left.
    async fn idle(&self);

    /// The data that an I/O command may carry in its capsule, if this is an I/O queue.
    fn io_in_capsule_bytes(&self) -> Option<usize>;

    /// Whether the queue belongs to a controller of a subsystem, and so to a listed host.
    fn is_trusted(&self) -> bool;

    /// The TLS PSKs that have this identity.
    fn find_psks(&self, identity: &str) -> Vec<Psk>;

    /// Records that the connection runs under TLS, before its first command.
    fn secured_by(&self, psk: Psk, cipher_suite: String);

    /// Logs what a host has done wrong, within a rate limit.
    fn log_fault(&self, cause: &dyn Display);
}

/// A transport's side of one command.
pub(crate) trait Exchange: 'static {
    /// The length that the command's data pointer describes, if the transport accepts that pointer.
    fn data_len(&self) -> Result<usize, Status>;

    /// Fetches a part of the host's data, which is not empty. Parts come in order, and have at most 1 MiB.
    async fn receive(&mut self, part: Range<usize>) -> Result<IoBuf, Status>;

    /// Sends the next part of the data, which is not the last. It waits while too much is unsent.
    async fn send(&mut self, data: IoBuf);

    /// Sends `data`, which is empty or all that the data pointer has left, and then the completion. It
    /// waits while too much is unsent, and calls `completion` only when that is next to go out.
    async fn respond(&mut self, data: IoBuf, completion: impl FnOnce() -> Completion);
}

/// Waits until one of the counts of `progress` stands still. A count is `None` while nothing is owed.
///
/// Such a host neither takes our output nor sends the data that we asked for. Its commands hold their
/// tenant's memory, and it may have turned keep-alive off.
pub(super) async fn stalled<const N: usize>(
    reactor: &Reactor,
    progress: impl Fn() -> [Option<u64>; N],
) -> io::Error {
    loop {
        let before = progress();
        reactor.sleep(STALL).await;
        if before.into_iter().zip(progress()).any(|(before, now)| now.is_some() && now == before) {
            return io::Error::other("the host has stopped moving its commands' data");
        }
    }
}
