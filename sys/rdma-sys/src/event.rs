//! The connection manager's identifiers, each with an event channel of its own.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};
use std::{io, slice};

use parking_lot::{Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::SocketAddrAny;

use crate::bindings::*;
use crate::census::Kind;
use crate::error::{check, created};
use crate::{Error, library};

/// Private data is what a peer sent along. InfiniBand and RoCE pad it with zeros.
#[derive(Debug)]
pub enum Event {
    /// The peer has a route, and the endpoint a device.
    Resolved,
    /// The active side gets what the passive side accepted with.
    Established(Vec<u8>),
    /// Only ever the answer to a connect. Without `by_peer`, nothing listens there or the connection manager
    /// refused.
    Rejected {
        by_peer: bool,
        private_data: Vec<u8>,
    },
    Disconnected,
    /// The endpoint is of no more use.
    Failed(Error),
}

/// An event as the library gave it, copied and acknowledged.
pub(crate) struct RawEvent {
    pub kind: rdma_cm_event_type,
    pub status: c_int,
    pub id: *mut rdma_cm_id,
    pub private_data: Vec<u8>,
}

struct Channel(NonNull<rdma_event_channel>);

impl Channel {
    fn new() -> Result<Self, Error> {
        let action = "open the RDMA connection manager";
        // SAFETY: the call has no preconditions.
        let channel = match created(action, unsafe { library::load()?.rdma_create_event_channel() }) {
            Err(Error::Call { cause, .. })
                if matches!(cause.raw_os_error(), Some(libc::ENODEV | libc::ENOENT)) =>
            {
                return Err(Error::NoDevice);
            }
            channel => Self(channel?),
        };
        rustix::io::ioctl_fionbio(&channel, true)
            .map_err(|cause| Error::Call { action, cause: cause.into() })?;
        Ok(channel)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel exists.
        unsafe { BorrowedFd::borrow_raw((*self.0.as_ptr()).fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its identifier is gone.
        unsafe { library::loaded().rdma_destroy_event_channel(self.0.as_ptr()) };
    }
}

pub(crate) struct Id {
    /// Taking an event changes the identifier and its queue pair, so all use is under the lock.
    raw: Mutex<*mut rdma_cm_id>,
    channel: Channel,
    /// We have accepted, or have been told that the peer has.
    pub is_accepted: AtomicBool,
}

// SAFETY: the identifier has no tie to a thread, and is locked.
unsafe impl Send for Id {}
// SAFETY: as above.
unsafe impl Sync for Id {}

impl Id {
    pub fn new() -> Result<Self, Error> {
        let channel = Channel::new()?;
        let mut raw = ptr::null_mut();
        // SAFETY: the channel outlives the identifier.
        check("make an RDMA endpoint", unsafe {
            library::loaded().rdma_create_id(channel.0.as_ptr(), &mut raw, ptr::null_mut(), RDMA_PS_TCP)
        })?;
        Kind::Endpoint.created();
        Ok(Self { raw: Mutex::new(raw), channel, is_accepted: false.into() })
    }

    /// Takes over the identifier of a connection request, and moves it off its listener's channel.
    ///
    /// # Safety
    /// Nothing else may own `raw`, and its listener must be alive and locked.
    pub unsafe fn adopt(raw: *mut rdma_cm_id) -> Result<Self, Error> {
        let library = library::loaded();
        let moved = Channel::new().and_then(|channel| {
            // SAFETY: the caller's promise. The identifier has had no event of its own to wait for.
            check("take an RDMA connection", unsafe { library.rdma_migrate_id(raw, channel.0.as_ptr()) })?;
            Kind::Endpoint.created();
            Ok(Self { raw: Mutex::new(raw), channel, is_accepted: false.into() })
        });
        if moved.is_err() {
            // SAFETY: the caller's promise.
            unsafe { library.rdma_destroy_id(raw) };
        }
        moved
    }

    pub fn lock(&self) -> MutexGuard<'_, *mut rdma_cm_id> {
        self.raw.lock()
    }

    /// Gives each event to `handle`, under the lock, until it makes something of one. `None` once there are no
    /// more.
    pub fn next_event<T>(&self, handle: impl Fn(RawEvent) -> Option<T>) -> Result<Option<T>, Error> {
        loop {
            let _locked = self.lock();
            let Some(event) = self.take_event()? else { return Ok(None) };
            if let Some(made) = handle(event) {
                return Ok(Some(made));
            }
        }
    }

    /// The caller holds the lock.
    fn take_event(&self) -> Result<Option<RawEvent>, Error> {
        let library = library::loaded();
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is alive.
        let code = unsafe { library.rdma_get_cm_event(self.channel.0.as_ptr(), &mut raw) };
        match check("get an RDMA event", code) {
            Err(Error::Call { cause, .. }) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            result => result?,
        }
        // SAFETY: the event and its private data are valid until it is acknowledged. In this port space the
        // parameters are those of a connection.
        unsafe {
            let rdma_cm_event { event: kind, status, id, param, .. } = raw.read();
            let private_data = match param.conn.private_data.cast::<u8>() {
                start if start.is_null() => Vec::new(),
                start => slice::from_raw_parts(start, param.conn.private_data_len.into()).to_vec(),
            };
            library.rdma_ack_cm_event(raw);
            Ok(Some(RawEvent { kind, status, id, private_data }))
        }
    }

    /// Calls `take` whenever there may be an event, until it gives something or the time is up.
    pub fn wait<T>(
        &self,
        timeout: Duration,
        take: impl Fn() -> Result<Option<T>, Error>,
    ) -> Result<Option<T>, Error> {
        let started = Instant::now();
        loop {
            let taken = take()?;
            let left = timeout.saturating_sub(started.elapsed());
            if taken.is_some() || left.is_zero() {
                return Ok(taken);
            }
            let left = Timespec::try_from(left).ok();
            match rustix::event::poll(&mut [PollFd::new(self, PollFlags::IN)], left.as_ref()) {
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(cause) => {
                    return Err(Error::Call { action: "wait for an RDMA event", cause: cause.into() });
                }
            }
        }
    }

    pub fn set_option<T>(&self, action: &'static str, option: u32, mut value: T) -> Result<(), Error> {
        let level = RDMA_OPTION_ID as c_int;
        let value = (&raw mut value).cast();
        // SAFETY: the value has the size given, and is only read.
        check(action, unsafe {
            library::loaded().rdma_set_option(*self.lock(), level, option as c_int, value, size_of::<T>())
        })
    }

    /// Our address and the peer's, where they are known.
    pub fn addresses(&self) -> [Option<SocketAddr>; 2] {
        let id = self.lock();
        // SAFETY: each union is as large as a `sockaddr_storage`, and initialised.
        unsafe {
            let both = &raw const (**id).route.addr;
            let ours = (&raw const (*both).__bindgen_anon_1).cast();
            let theirs = (&raw const (*both).__bindgen_anon_2).cast();
            let len_bytes = size_of::<libc::sockaddr_in6>() as u32;
            [ours, theirs].map(|storage| SocketAddrAny::read(storage, len_bytes).try_into().ok())
        }
    }
}

impl AsFd for Id {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: its queue pair held us, and every event that was taken has been acknowledged.
        Kind::Endpoint.destroyed(unsafe { library::loaded().rdma_destroy_id(*self.raw.get_mut()) });
    }
}
