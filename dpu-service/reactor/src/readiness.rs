//! Waiting for a file descriptor. Runs on the reactor's thread.

use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::task::{Context, Poll};

use crate::epoll::Source;
use crate::reactor::Reactor;

/// A non-blocking descriptor that a reactor watches. One task may wait in each direction.
pub struct Readiness<T: AsFd> {
    io: T,
    reactor: Reactor,
    token: usize,
    source: Rc<Source>,
}

impl<T: AsFd> Readiness<T> {
    pub fn new(reactor: &Reactor, io: T) -> io::Result<Self> {
        let source = Rc::new(Source::default());
        let token = reactor.sources().add(io.as_fd(), source.clone())?;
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
        self.reactor.sources().remove(self.io.as_fd(), self.token);
    }
}
