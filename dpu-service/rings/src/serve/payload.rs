//! Moves a command's payload between the client's memory and the service's. Runs on the command's reactor.

use forebay_block::IoBuf;
use forebay_nvme::Status;
use forebay_queue::DataPointer;
use forebay_volume::Grant;

use crate::link::interface::{LinkDown, Place};
use crate::state::group::{ABORTED, QueueGroup};

/// Comes before the command is charged.
#[inline]
pub(super) fn check(group: &QueueGroup, data: DataPointer, len_bytes: usize) -> Result<(), Status> {
    if !group.link.contains(data, len_bytes) {
        return Err(Status::SGL_OFFSET_INVALID.do_not_retry());
    }
    if group.has_ended() { Err(ABORTED) } else { Ok(()) }
}

/// The payload of a write: in place, if the device may have it so.
pub(super) async fn fetch(
    group: &QueueGroup,
    grant: &Grant<'_>,
    data: DataPointer,
    len_bytes: usize,
) -> Result<IoBuf, Status> {
    if let Some(staging) = group.mapped.as_ref().filter(|_| grant.is_unpaced()) {
        return Ok(staging.buffer(data, len_bytes));
    }
    let mut buf = IoBuf::new(len_bytes);
    let fetch = async |at, step: &mut IoBuf| group.link.read(Place::Data(after(data, at)), step).await;
    grant.copy(&mut buf, fetch).await.map_err(|down| lose_link(group, down))?;
    Ok(buf)
}

pub(super) async fn send(
    group: &QueueGroup,
    grant: &Grant<'_>,
    data: DataPointer,
    mut buf: IoBuf,
) -> Result<(), Status> {
    let send = async |at, step: &mut IoBuf| group.link.write(after(data, at), step).await;
    grant.copy(&mut buf, send).await.map_err(|down| lose_link(group, down))
}

pub(super) fn after(data: DataPointer, len_bytes: usize) -> DataPointer {
    DataPointer { offset: data.offset + len_bytes as u64, ..data }
}

pub(super) fn lose_link(group: &QueueGroup, down: LinkDown) -> Status {
    group.end(down.into());
    Status::DATA_TRANSFER_ERROR
}
