//! Runs one command from a ring. Each is a task on its queue's reactor.

use std::rc::Rc;

use forebay_block::IoBuf;
use forebay_nvme::Status;
use forebay_queue::{Command, DataPointer, Request, Transfer};
use forebay_reactor::Op;
use forebay_volume::{Clearing, Direction, Grant, Namespace};

use crate::completions::{self, Completion};
use crate::queues::Queues;
use crate::{LinkDown, Place};

const ABORTED: Status = Status::ABORTED_BY_HOST.do_not_retry();

/// What a command that succeeded has moved.
#[derive(Default)]
struct Moved {
    bytes: usize,
    /// Where a read's payload went.
    delivered: Option<DataPointer>,
}

/// Says about how many bytes the command will move.
pub(crate) fn start(queues: &Rc<Queues>, queue: usize, command: Command) -> u64 {
    let checked = command.request().and_then(|request| Ok((request, queues.namespace(command.nsid.get())?)));
    if matches!(checked, Err(Status::NAMESPACE_NOT_READY))
        && queues.absentees.park(queue, command, queues.reactor.now())
    {
        return 0;
    }
    if let Ok((Request::Read(transfer), namespace)) = &checked {
        // The whole batch is fetched before any of it runs, which gives memory the time to answer.
        namespace.prefetch(transfer.lba.saturating_mul(namespace.geometry().block_size.into()));
    }
    let estimate = match &checked {
        Ok((Request::Read(transfer) | Request::Write { transfer, .. }, namespace)) => {
            u64::from(transfer.blocks) * u64::from(namespace.geometry().block_size)
        }
        _ => 0,
    };
    let region = command.region.get();
    let (ours, slot, sequence) = (queues.clone(), command.slot.get(), command.sequence.get());
    queues.reactor.spawn_next(async move {
        let result = match &checked {
            Ok((Request::Read(transfer), namespace)) => read(&ours, queue, namespace, transfer).await,
            // Out of line, which keeps the task of a read small.
            Ok((request, namespace)) => Op::new(modify(&ours, queue, namespace, request)).await,
            Err(status) => Err(*status),
        };
        if result.is_err() && ours.is_left_to_resume() {
            return;
        }
        let status = result.as_ref().err().copied().unwrap_or(Status::SUCCESS);
        let Moved { bytes, delivered } = result.unwrap_or_default();
        ours.counters.count(region, bytes as u64);
        completions::complete(&ours, Completion { queue, slot, sequence, status }, delivered);
    });
    estimate
}

/// Checks a read or write, and waits for its turn. Gives its length too.
async fn admit<'a>(
    queues: &Queues,
    queue: usize,
    namespace: &'a Namespace,
    direction: Direction,
    transfer: &Transfer,
) -> Result<(Grant<'a>, usize), Status> {
    let (skip, len_bytes) = transfer.bytes(namespace.geometry().block_size)?;
    let (offset, _) = namespace.locate(transfer.lba, transfer.blocks.into())?;
    let len_bytes = len_bytes as usize;
    if !queues.link.contains(transfer.data, len_bytes) {
        return Err(Status::SGL_OFFSET_INVALID.do_not_retry());
    }
    let grant =
        queues.unless_ended(queue, namespace.admit(direction, offset + u64::from(skip), len_bytes)).await;
    Ok((grant.ok_or(ABORTED)??, len_bytes))
}

async fn read(
    queues: &Queues,
    queue: usize,
    namespace: &Namespace,
    transfer: &Transfer,
) -> Result<Moved, Status> {
    let (grant, bytes) = admit(queues, queue, namespace, Direction::Read, transfer).await?;
    let mut buf = queues.link.window(transfer.data, bytes).unwrap_or_else(|| IoBuf::new(bytes));
    let in_place = buf.is_shared();
    grant.read(&mut buf).await?;
    if !in_place {
        let send = async |at, step: &mut IoBuf| queues.link.write(after(transfer.data, at), step).await;
        grant.copy(&mut buf, send).await.map_err(|down| lose_link(queues, down))?;
    }
    Ok(Moved { bytes, delivered: Some(transfer.data) })
}

async fn modify(
    queues: &Queues,
    queue: usize,
    namespace: &Namespace,
    request: &Request,
) -> Result<Moved, Status> {
    let admit_clearing = async |kind, len_bytes| {
        queues.unless_ended(queue, namespace.admit_clearing(kind, len_bytes)).await.ok_or(ABORTED)
    };
    match *request {
        Request::Read(_) => unreachable!("reads do not modify"),
        Request::Write { ref transfer, fua } => {
            let (grant, bytes) = admit(queues, queue, namespace, Direction::Write, transfer).await?;
            // A private copy: the client may change its buffer, and a cipher must see one version.
            let mut buf = IoBuf::new(bytes);
            let fetch = async |at, step: &mut IoBuf| {
                queues.link.read(Place::Data(after(transfer.data, at)), step).await
            };
            grant.copy(&mut buf, fetch).await.map_err(|down| lose_link(queues, down))?;
            grant.write(&mut buf, fua).await?;
            return Ok(Moved { bytes, delivered: None });
        }
        Request::Flush => {
            queues.unless_ended(queue, namespace.admit_metadata()).await.ok_or(ABORTED)?.flush().await?
        }
        Request::WriteZeroes { lba, blocks, deallocate, fua } => {
            let (offset, len_bytes) = namespace.locate(lba, blocks.into())?;
            admit_clearing(Clearing::Zeroes, len_bytes)
                .await?
                .write_zeroes(offset, len_bytes, deallocate, fua)
                .await?;
        }
        Request::Trim { lba, blocks } => {
            let range = namespace.locate(lba, blocks.into())?;
            admit_clearing(Clearing::Trim, range.1).await?.discard(&[range]).await?;
        }
    }
    Ok(Moved::default())
}

fn after(data: DataPointer, len_bytes: usize) -> DataPointer {
    DataPointer { offset: data.offset + len_bytes as u64, ..data }
}

fn lose_link(queues: &Queues, down: LinkDown) -> Status {
    queues.end(down.into());
    Status::DATA_TRANSFER_ERROR
}
