//! The storage node, as the initiator reaches it.

use forebay_block::{Device, IoBuf};
use forebay_nvme::{Command, Status};
use forebay_reactor::{Op, Reactor};
use forebay_store::SessionId;

/// Neither method waits for a path that is down. Either may send its command more than once.
pub trait Node: Device {
    /// Runs a command on the node's namespace, and gives its result.
    fn submit<'a>(
        &'a self,
        reactor: &'a Reactor,
        command: Command,
        buf: &'a mut IoBuf,
    ) -> Op<'a, Result<u64, Status>>;

    /// Sends an encoded call, and gives the encoded reply. A reply that lists as much as fits takes `list_bytes`.
    fn call<'a>(
        &'a self,
        reactor: &'a Reactor,
        session: SessionId,
        call: &'a [u8],
        list_bytes: usize,
    ) -> Op<'a, Result<IoBuf, Status>>;
}
