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

use forebay_block::IoBuf;
use forebay_reactor::{PerReactor, Reactor, Readiness};
use io_uring::{IoUring, opcode, squeue, types};
use tokio::sync::Semaphore;

use super::descriptor::{Descriptor, Direction, Transfer};

/// The most operations in flight on one reactor. The submission queue holds them all.
// limit: uring.depth
const DEPTH: u32 = 1024;

static RINGS: LazyLock<PerReactor<Ring>> = LazyLock::new(PerReactor::default);

fn entry(descriptor: &Descriptor, transfer: Transfer, buf: &mut IoBuf) -> squeue::Entry {
    let fd = types::Fd(descriptor.file.as_raw_fd());
    let bytes = &mut buf[transfer.skip..];
    let (start, len) = (bytes.as_mut_ptr(), bytes.len() as u32);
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
struct Flight {
    buf: IoBuf,
    _descriptor: Arc<Descriptor>,
    state: State,
}

enum State {
    Awaited(Option<Waker>),
    Abandoned,
    Done(i32),
}

pub(super) struct Ring {
    uring: RefCell<IoUring>,
    flights: RefCell<Vec<Option<Flight>>>,
    vacant: RefCell<Vec<usize>>,
    room: Semaphore,
    with_kernel: Cell<u32>,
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
            flights: RefCell::new((0..DEPTH).map(|_| None).collect()),
            vacant: RefCell::new((0..DEPTH as usize).collect()),
            room: Semaphore::new(DEPTH as usize),
            with_kernel: Cell::new(0),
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
        self.room.acquire().await.expect("never closed").forget();
        let index = self.vacant.borrow_mut().pop().expect("a permit stands for a vacancy");
        let entry = entry(descriptor, transfer, buf).user_data(index as u64);
        let flight =
            Flight { buf: mem::take(buf), _descriptor: descriptor.clone(), state: State::Awaited(None) };
        self.flights.borrow_mut()[index] = Some(flight);
        // SAFETY: the flight holds the buffer and the file until the completion arrives, and dropping
        // the ring waits for that.
        unsafe { self.uring.borrow_mut().submission().push(&entry) }
            .expect("the queue has room for every flight");
        self.with_kernel.set(self.with_kernel.get() + 1);
        self.driver.take().into_iter().for_each(Waker::wake);

        let _claim = Claim { ring: self, index };
        poll_fn(|cx| {
            let mut flights = self.flights.borrow_mut();
            let flight = flights[index].as_mut().expect("claimed");
            let State::Done(result) = flight.state else {
                flight.state = State::Awaited(Some(cx.waker().clone()));
                return Poll::Pending;
            };
            *buf = mem::take(&mut flight.buf);
            Poll::Ready(outcome(result))
        })
        .await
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
            let index = completion.user_data() as usize;
            self.with_kernel.set(self.with_kernel.get() - 1);
            match self.set_state(index, State::Done(completion.result())) {
                State::Awaited(waker) => waker.into_iter().for_each(Waker::wake),
                _ => self.vacate(index),
            }
        }
    }

    fn set_state(&self, index: usize, state: State) -> State {
        mem::replace(&mut self.flights.borrow_mut()[index].as_mut().expect("in flight").state, state)
    }

    fn vacate(&self, index: usize) {
        self.flights.borrow_mut()[index] = None;
        self.vacant.borrow_mut().push(index);
        self.room.add_permits(1);
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        while self.with_kernel.get() > 0 {
            if wait_for_one(self.uring.get_mut()).is_err() {
                return mem::forget(self.flights.take());
            }
            self.collect();
        }
    }
}

/// A caller's interest in a flight. Whichever of it and the completion comes last frees the flight.
struct Claim<'a> {
    ring: &'a Ring,
    index: usize,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if let State::Done(_) = self.ring.set_state(self.index, State::Abandoned) {
            self.ring.vacate(self.index);
        }
    }
}
