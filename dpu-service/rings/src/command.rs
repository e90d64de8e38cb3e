//! Runs one command from a ring. Each is a task on its queue's reactor.

use std::rc::Rc;

use forebay_block::{IoBuf, Lead};
use forebay_nvme::Status;
use forebay_queue::{Command, DataPointer, Request, Transfer};
use forebay_reactor::Op;
use forebay_volume::{Clearing, Direction, Grant, Namespace};

use crate::bindings::Bound;
use crate::completions::{self, Completion};
use crate::queues::{BUDGET, Queues};
use crate::{LinkDown, Place, flush, parking};

const ABORTED: Status = Status::ABORTED_BY_HOST.do_not_retry();

/// What a command that succeeded has moved.
#[derive(Default)]
struct Moved {
    bytes: usize,
    /// Where a read's payload went.
    delivered: Option<DataPointer>,
}

type Checked = Result<(Request, Bound), Status>;

fn announce(queues: &Queues, checked: &Checked, lead: Lead) {
    if let Ok((Request::Read(transfer), namespace)) = checked {
        namespace.prefetch(transfer.lba, lead);
        if let Lead::Next = lead {
            queues.link.prefetch(transfer.data);
        }
    }
}

/// A command that has been decoded, and has yet to start.
pub(crate) struct Fetched {
    queue: usize,
    slot: u16,
    sequence: u64,
    region: u32,
    checked: Checked,
}

impl Fetched {
    /// `None` if the command has been put aside until its volume is online.
    pub fn new(queues: &Rc<Queues>, queue: usize, command: &Command) -> Option<Self> {
        let check =
            || command.request().and_then(|request| Ok((request, queues.namespace(command.nsid.get())?)));
        let mut checked = check();
        if matches!(checked, Err(Status::NAMESPACE_NOT_READY)) {
            if parking::park(queues, queue, command) {
                return None;
            }
            checked = check();
        }
        let (slot, sequence, region) = (command.slot.get(), command.sequence.get(), command.region.get());
        announce(queues, &checked, Lead::Later);
        Some(Self { queue, slot, sequence, region, checked })
    }

    /// About how many bytes it will move.
    pub fn estimate(&self) -> u64 {
        match &self.checked {
            Ok((Request::Read(transfer) | Request::Write { transfer, .. }, namespace)) => {
                u64::from(transfer.blocks) * u64::from(namespace.geometry().block_size)
            }
            _ => 0,
        }
    }

    /// Most reads from memory need no task. Says whether this was one.
    fn run_now(&self, queues: &Rc<Queues>) -> bool {
        let Ok((Request::Read(transfer), namespace)) = &self.checked else { return false };
        let block_size = namespace.geometry().block_size;
        let Ok((0, len_bytes)) = transfer.bytes(block_size) else { return false };
        let (offset, bytes) = (transfer.lba.saturating_mul(block_size.into()), len_bytes as usize);
        let done = !queues.has_ended()
            && namespace.check_reservation(None, Direction::Read).is_ok()
            && queues.link.fill(transfer.data, bytes, &mut |buf| namespace.read_now(offset, buf));
        if done {
            self.finish(queues, Ok(Moved { bytes, delivered: Some(transfer.data) }));
        }
        done
    }

    async fn run(self, queues: Rc<Queues>) {
        let queue = self.queue;
        let result = match &self.checked {
            Ok((Request::Read(transfer), namespace)) => read(&queues, queue, namespace, transfer).await,
            // Out of line, which keeps the task of a read small.
            Ok((Request::Flush, namespace)) => return Op::new(self.flush(&queues, namespace)).await,
            Ok((request, namespace)) => Op::new(modify(&queues, queue, namespace, request)).await,
            Err(status) => Err(*status),
        };
        self.finish_unless_resumed(&queues, result);
    }

    async fn flush(&self, queues: &Rc<Queues>, namespace: &Bound) {
        let Some(grant) = queues.unless_ended(self.queue, namespace.admit_metadata()).await else {
            return self.finish_unless_resumed(queues, Err(ABORTED));
        };
        match flush::flush(queues, namespace, grant).await {
            Ok(()) => self.finish(queues, Ok(Moved::default())),
            Err(_) if queues.is_left_to_resume() => {}
            Err(failure) => {
                failure.report(queues, namespace, |status| self.finish(queues, Err(status))).await
            }
        }
    }

    /// A command that has failed is left to the next attachment, if there is to be one.
    fn finish_unless_resumed(&self, queues: &Rc<Queues>, result: Result<Moved, Status>) {
        if result.is_ok() || !queues.is_left_to_resume() {
            self.finish(queues, result);
        }
    }

    fn finish(&self, queues: &Rc<Queues>, result: Result<Moved, Status>) {
        let Self { queue, slot, sequence, region, .. } = *self;
        let status = result.as_ref().err().copied().unwrap_or(Status::SUCCESS);
        let Moved { bytes, delivered } = result.unwrap_or_default();
        queues.counters.count(region, bytes as u64);
        completions::complete(queues, Completion { queue, slot, sequence, status }, delivered);
    }
}

/// Starts commands in order. Memory fetches each one's data while the one before it runs.
pub(crate) fn start_all(queues: &Rc<Queues>, commands: impl Iterator<Item = Fetched>) {
    let mut commands = commands.inspect(|command| announce(queues, &command.checked, Lead::Next)).peekable();
    while let Some(command) = commands.next() {
        commands.peek();
        if !command.run_now(queues) {
            queues.reactor.run_now(command.run(queues.clone()));
        }
    }
}

/// Starts commands that were rung earlier, each with the index of its queue.
pub(crate) async fn start_in_turns(queues: &Rc<Queues>, commands: Vec<(usize, Command)>) {
    for turn in commands.chunks(BUDGET as usize).take_while(|_| !queues.has_ended()) {
        start_all(queues, turn.iter().filter_map(|(queue, command)| Fetched::new(queues, *queue, command)));
        queues.reactor.yield_now().await;
    }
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
    namespace.check_reservation(None, Direction::Read)?;
    let mut buf = queues.link.window(transfer.data, bytes).unwrap_or_else(|| IoBuf::new(bytes));
    let in_place = buf.is_shared();
    grant.read(&mut buf).await?;
    if !in_place {
        let send = async |at, step: &mut IoBuf| queues.link.write(after(transfer.data, at), step).await;
        grant.copy(&mut buf, send).await.map_err(|down| lose_link(queues, down))?;
    }
    Ok(Moved { bytes, delivered: Some(transfer.data) })
}

/// Runs a command that changes data, unless a host's reservation forbids it.
async fn modify(
    queues: &Queues,
    queue: usize,
    namespace: &Bound,
    request: &Request,
) -> Result<Moved, Status> {
    let check_reservation = || namespace.check_reservation(None, Direction::Write);
    check_reservation()?;
    let losses = namespace.volume().losses();
    let moved = store(queues, queue, namespace, request, &|| check_reservation().is_ok()).await;
    let moved = moved.map_err(|status| check_reservation().err().unwrap_or(status))?;
    if !matches!(request, Request::Write { fua: true, .. } | Request::WriteZeroes { fua: true, .. }) {
        flush::note_write(queues, namespace, losses).await?;
    }
    Ok(moved)
}

/// Nothing more reaches the device once `is_allowed` says no.
async fn store(
    queues: &Queues,
    queue: usize,
    namespace: &Namespace,
    request: &Request,
    is_allowed: &dyn Fn() -> bool,
) -> Result<Moved, Status> {
    let admit_clearing = async |kind, len_bytes| {
        let grant = queues.unless_ended(queue, namespace.admit_clearing(kind, len_bytes)).await;
        grant.map(|grant| grant.only_while(is_allowed)).ok_or(ABORTED)
    };
    match *request {
        Request::Read(_) | Request::Flush => unreachable!("they store nothing"),
        Request::Write { ref transfer, fua } => {
            let (grant, bytes) = admit(queues, queue, namespace, Direction::Write, transfer).await?;
            let window = grant.is_unpaced().then(|| queues.link.window(transfer.data, bytes)).flatten();
            let mut buf = window.unwrap_or_else(|| IoBuf::new(bytes));
            if !buf.is_shared() {
                let fetch = async |at, step: &mut IoBuf| {
                    queues.link.read(Place::Data(after(transfer.data, at)), step).await
                };
                grant.copy(&mut buf, fetch).await.map_err(|down| lose_link(queues, down))?;
            }
            grant.only_while(is_allowed).write(&mut buf, fua).await?;
            return Ok(Moved { bytes, delivered: None });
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
