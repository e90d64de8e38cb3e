//! One io_uring per reactor, which all files share. It uses nothing newer than Linux 5.6.
//!
//! Operations only queue their entries. A task submits them once a turn, and collects completions.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Waker};
use std::{io, mem};

use forebay_block::{InFlight, IoBuf};
use forebay_reactor::{PerReactor, Reactor, Readiness};
use io_uring::{IoUring, opcode, squeue, types};

use super::descriptor::{Descriptor, Direction, Transfer};

/// The most operations in flight on one reactor. The submission queue holds them all.
// limit: uring.depth
const DEPTH: u32 = 1024;

static RINGS: LazyLock<PerReactor<Ring>> = LazyLock::new(PerReactor::default);

fn entry(descriptor: &Descriptor, transfer: Transfer, buf: &mut IoBuf) -> squeue::Entry {
    let fd = types::Fd(descriptor.file.as_raw_fd());
    let bytes = &mut buf[transfer.skip..];
    let start = bytes.as_mut_ptr();
    let len = bytes.len() as u32;
    match transfer.direction {
        Direction::Read => opcode::Read::new(fd, start, len).offset(transfer.offset).build(),
        Direction::Write => opcode::Write::new(fd, start, len).offset(transfer.offset).build(),
    }
}

fn outcome(result: i32) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))
}

fn wait_for_one(uring: &IoUring) -> io::Result<usize> {
    loop {
        match uring.submit_and_wait(1) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

/// Reads the file's first block through a ring of its own.
pub(super) fn trial(descriptor: &Descriptor, block_size: u32) -> io::Result<()> {
    let mut uring = IoUring::new(1)?;
    // Leaked on the paths where the kernel may still have it.
    let mut block = mem::ManuallyDrop::new(IoBuf::new(block_size as usize));
    let read = entry(descriptor, Transfer { direction: Direction::Read, offset: 0, skip: 0 }, &mut block);
    // SAFETY: the block is freed only once the read has completed.
    unsafe { uring.submission().push(&read) }.map_err(io::Error::other)?;
    loop {
        wait_for_one(&uring)?;
        if let Some(completion) = uring.completion().next() {
            drop(mem::ManuallyDrop::into_inner(block));
            return outcome(completion.result()).map(drop);
        }
    }
}

/// What the kernel may be using, kept until it has completed even if its caller has gone.
struct Operation {
    buf: IoBuf,
    _descriptor: Arc<Descriptor>,
    result: i32,
}

pub(super) struct Ring {
    uring: RefCell<IoUring>,
    in_flight: InFlight<Operation>,
    driver: Cell<Option<Waker>>,
}

impl Ring {
    pub fn of(reactor: &Reactor) -> io::Result<Rc<Self>> {
        if let Some(ring) = RINGS.get(reactor) {
            return Ok(ring);
        }
        let uring = IoUring::new(DEPTH)?;
        // SAFETY: `uring` keeps the descriptor open.
        let fd = unsafe { BorrowedFd::borrow_raw(uring.as_raw_fd()) }.try_clone_to_owned()?;
        let readiness = Readiness::new(reactor, fd)?;
        let ring = Rc::new(Self {
            uring: uring.into(),
            in_flight: InFlight::with_depth(DEPTH as usize),
            driver: Cell::new(None),
        });
        let driven = ring.clone();
        reactor.spawn(poll_fn(move |cx| driven.drive(cx, &readiness)));
        Ok(RINGS.get_or_init(reactor, || ring))
    }

    pub async fn transfer(
        &self,
        descriptor: &Arc<Descriptor>,
        transfer: Transfer,
        buf: &mut IoBuf,
    ) -> io::Result<usize> {
        self.in_flight.acquire(1).await.expect("never closed");
        let entry = entry(descriptor, transfer, buf);
        let operation = Operation { buf: mem::take(buf), _descriptor: descriptor.clone(), result: 0 };
        let pending = self.in_flight.start(|_| operation);
        // SAFETY: the table holds the buffer and the file until the completion arrives, and dropping
        // the ring waits for that.
        unsafe { self.uring.borrow_mut().submission().push(&entry.user_data(pending.slot() as u64)) }
            .expect("the queue has room for every operation");
        self.driver.take().into_iter().for_each(Waker::wake);

        let mut operation = pending.finished().await;
        *buf = mem::take(&mut operation.buf);
        outcome(operation.result)
    }

    fn drive(&self, cx: &mut Context<'_>, readiness: &Readiness<OwnedFd>) -> Poll<()> {
        self.driver.set(Some(cx.waker().clone()));
        let mut uring = self.uring.borrow_mut();
        if !uring.submission().is_empty() {
            // Short of memory, the kernel leaves entries queued. The next turn offers them again.
            let _ = uring.submit();
            if !uring.submission().is_empty() {
                cx.waker().wake_by_ref();
            }
        }
        drop(uring);
        // Arms the wake-up first, so that a completion that arrives after `collect` is not missed.
        let _ = readiness.poll_read(cx, |_| io::Result::<()>::Err(io::ErrorKind::WouldBlock.into()));
        self.collect();
        Poll::Pending
    }

    fn collect(&self) {
        for completion in self.uring.borrow_mut().completion() {
            self.in_flight.finish(completion.user_data() as usize, |it| it.result = completion.result());
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        while !self.in_flight.is_idle() {
            if wait_for_one(self.uring.get_mut()).is_err() {
                return mem::forget(mem::take(&mut self.in_flight));
            }
            self.collect();
        }
    }
}
