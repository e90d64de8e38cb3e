//! Waiting for file descriptors. Runs on the reactor's thread.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::{Instant, Reactor};

/// How long tasks that wake each other may go on before descriptors are looked at again. A command passes
/// through several between two sockets, and should not pay for a system call at each.
const RECHECK: Duration = Duration::from_micros(5);

#[derive(Default)]
struct Direction {
    blocked: Cell<bool>,
    waker: Cell<Option<Waker>>,
}

impl Direction {
    fn unblock(&self) {
        self.blocked.set(false);
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    fn poll(&self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.blocked.get() {
            return Poll::Ready(());
        }
        self.waker.set(Some(cx.waker().clone()));
        Poll::Pending
    }

    fn poll_io<T>(&self, cx: &mut Context<'_>, mut io: impl FnMut() -> io::Result<T>) -> Poll<io::Result<T>> {
        loop {
            ready!(self.poll(cx));
            match io() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.blocked.set(true),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return Poll::Ready(result),
            }
        }
    }
}

#[derive(Default)]
struct Source {
    read: Direction,
    write: Direction,
    hung_up: Cell<bool>,
}

pub(crate) struct Sources {
    epoll: OwnedFd,
    by_token: RefCell<HashMap<u64, Rc<Source>>>,
    last_token: Cell<u64>,
    checked_at: Cell<Instant>,
}

impl Sources {
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self {
            epoll,
            by_token: RefCell::default(),
            last_token: Cell::new(0),
            checked_at: Cell::default(),
        })
    }

    /// Wakes the tasks whose descriptors have become ready. Makes no system call if there are none.
    pub fn dispatch(&self, now: Instant, has_other_work: bool) {
        let sources = self.by_token.borrow();
        if sources.is_empty() || (has_other_work && now - self.checked_at.get() < RECHECK) {
            return;
        }
        self.checked_at.set(now);
        let mut space = [MaybeUninit::uninit(); 64];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default())) else {
            return;
        };
        for &mut epoll::Event { flags, data, .. } in events {
            let Some(source) = sources.get(&data.u64()) else { continue };
            let hung_up = flags.intersects(EventFlags::ERR | EventFlags::HUP | EventFlags::RDHUP);
            source.hung_up.set(source.hung_up.get() || hung_up);
            if hung_up || flags.contains(EventFlags::IN) {
                source.read.unblock();
            }
            if hung_up || flags.contains(EventFlags::OUT) {
                source.write.unblock();
            }
        }
    }

    /// Sleeps until a source is ready, `bell` rings or `timeout` passes.
    pub fn sleep(&self, bell: BorrowedFd<'_>, timeout: Option<Duration>) {
        // ppoll, because epoll_wait counts in milliseconds.
        let mut fds = [PollFd::new(&self.epoll, PollFlags::IN), PollFd::new(&bell, PollFlags::IN)];
        let timeout = timeout.and_then(|span| Timespec::try_from(span).ok());
        if rustix::event::poll(&mut fds, timeout.as_ref()).is_ok() && !fds[1].revents().is_empty() {
            let _ = rustix::io::read(bell, &mut [0; 8]);
        }
    }
}

/// A non-blocking descriptor that a reactor watches. One task may wait in each direction.
pub struct Readiness<T: AsFd> {
    io: T,
    reactor: Reactor,
    token: u64,
    source: Rc<Source>,
}

impl<T: AsFd> Readiness<T> {
    pub fn new(reactor: &Reactor, io: T) -> io::Result<Self> {
        let sources = reactor.sources();
        let token = sources.last_token.get() + 1;
        sources.last_token.set(token);
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        epoll::add(&sources.epoll, &io, EventData::new_u64(token), flags)?;
        let source = Rc::new(Source::default());
        sources.by_token.borrow_mut().insert(token, source.clone());
        Ok(Self { io, reactor: reactor.clone(), token, source })
    }

    pub fn get_ref(&self) -> &T {
        &self.io
    }

    /// Calls `read` unless the descriptor is known to be empty; `WouldBlock` becomes `Pending`.
    pub fn poll_read<R>(
        &self,
        cx: &mut Context<'_>,
        mut read: impl FnMut(&T) -> io::Result<R>,
    ) -> Poll<io::Result<R>> {
        self.source.read.poll_io(cx, || read(&self.io))
    }

    /// Calls `write` unless the descriptor is known to be full; `WouldBlock` becomes `Pending`.
    pub fn poll_write<R>(
        &self,
        cx: &mut Context<'_>,
        mut write: impl FnMut(&T) -> io::Result<R>,
    ) -> Poll<io::Result<R>> {
        self.source.write.poll_io(cx, || write(&self.io))
    }

    /// Records that a short read emptied the descriptor, which saves the call that would fail.
    pub fn drained(&self) {
        // After a hang-up no further event comes, and the next read reports it.
        self.source.read.blocked.set(!self.source.hung_up.get());
    }
}

impl<T: AsFd> Drop for Readiness<T> {
    fn drop(&mut self) {
        let sources = self.reactor.sources();
        let _ = epoll::delete(&sources.epoll, &self.io);
        sources.by_token.borrow_mut().remove(&self.token);
    }
}
