//! The shim's one thread. It sleeps while the link holds, and brings the rings back to the service once the
//! link has ended.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use forebay_control::v1::{AttachRequest, attach_response};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};

use crate::Error;
use crate::control::Control;
use crate::ticket::Ticket;

/// The pause between tries doubles from the first to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(500)];
/// How often a link that cannot tell by itself asks whether the service still has it.
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// How long the files may go on holding a certificate that the service refuses, as while they are replaced.
const RENEWAL_TIME: Duration = Duration::from_secs(2);

/// A link that can be made again.
pub(crate) trait Resumable: Send + Sync {
    /// What becomes readable when the link may have ended.
    fn signals(&self) -> Vec<Arc<dyn AsFd>>;

    /// With `probe` it may also ask the service.
    fn has_ended(&self, probe: bool) -> bool;

    /// Takes the old link's access away, if it has any left. Says whether another is wanted.
    fn disconnect(&self) -> bool {
        true
    }

    fn resume(&self, id: u64, link: attach_response::Link) -> Result<(), Error>;
}

pub(crate) struct Resumption {
    pub control: Control,
    /// Asks for the same rings again, once it is given the ticket.
    pub request: AttachRequest,
    pub ticket: Arc<Ticket>,
    pub link: Arc<dyn Resumable>,
}

/// The default has no link to make again. Dropping it ends the thread.
#[derive(Default)]
pub struct Reconnector {
    id: Arc<AtomicU64>,
    resumption: Option<Resumption>,
    thread: Option<Thread>,
}

struct Thread {
    handle: JoinHandle<()>,
    stop: Arc<OwnedFd>,
    pid: u32,
}

impl Reconnector {
    pub(crate) fn new(id: u64, resumption: Resumption) -> Self {
        Self { id: Arc::new(id.into()), resumption: Some(resumption), thread: None }
    }

    /// The number under which `forebay status` lists the attachment. A resumption changes it.
    pub fn id(&self) -> u64 {
        self.id.load(Ordering::Relaxed)
    }

    /// Call it once the attachment has started. Without it, the attachment ends with its link.
    /// `give_up` learns why, if the service will not have the rings back.
    pub fn start(&mut self, give_up: impl FnOnce(Error) + Send + 'static) -> Result<(), Error> {
        let Some(resumption) = self.resumption.take() else { return Ok(()) };
        let stop = rustix::event::eventfd(0, EventfdFlags::CLOEXEC);
        let stop = Arc::new(stop.map_err(|errno| Error::Runtime(errno.into()))?);
        let id = self.id.clone();
        let theirs = stop.clone();
        let thread = std::thread::Builder::new().name("forebay-resume".into()).spawn(move || {
            if let Some(refusal) = resumption.run(&id, theirs.as_fd()) {
                give_up(refusal);
            }
        });
        self.thread = Some(Thread { handle: thread.map_err(Error::Runtime)?, stop, pid: std::process::id() });
        Ok(())
    }
}

impl Drop for Reconnector {
    fn drop(&mut self) {
        match self.thread.take() {
            Some(Thread { handle, stop, pid }) if pid == std::process::id() => {
                let _ = rustix::io::write(&stop, &1u64.to_ne_bytes());
                let _ = handle.join();
            }
            // After a fork, the thread is the parent's.
            inherited => std::mem::forget(inherited),
        }
    }
}

impl Resumption {
    /// Ends with the service's refusal, or with `None` once nobody wants the rings any more.
    fn run(&self, id: &AtomicU64, stop: BorrowedFd) -> Option<Error> {
        let mut pause = PAUSES[0];
        loop {
            let linked = Instant::now();
            while !self.link.has_ended(!wait(stop, &self.link.signals(), PROBE_INTERVAL)?) {}
            // A link that fails as soon as it is made is not made any faster for that.
            if linked.elapsed() > PROBE_INTERVAL {
                pause = PAUSES[0];
            }
            let mut refused_since = None;
            let resumed = loop {
                if !self.link.disconnect() {
                    return None;
                }
                wait(stop, &[], pause)?;
                pause = (2 * pause).min(PAUSES[1]);
                match self.resume() {
                    Ok(resumed) => break resumed,
                    Err(refusal @ Error::Refused(_)) => return Some(refusal),
                    Err(Error::Connect(error)) if error.refusal_of_certificate().is_some() => {
                        if refused_since.get_or_insert_with(Instant::now).elapsed() >= RENEWAL_TIME {
                            return error.refusal_of_certificate().map(Error::Lapsed);
                        }
                    }
                    Err(error) => tracing::debug!("cannot resume the attachment yet: {error}"),
                }
            };
            id.store(resumed, Ordering::Relaxed);
            tracing::info!("the service has resumed the attachment");
        }
    }

    /// Gives the new number.
    fn resume(&self) -> Result<u64, Error> {
        let request = AttachRequest { resume_ticket: self.ticket.get(), ..self.request.clone() };
        let offer = self.control.attach(request)?;
        if offer.queues != self.request.queues || offer.depth != self.request.depth {
            return Err(Error::unusable());
        }
        let link = offer.link.ok_or_else(Error::unusable)?;
        self.link.resume(offer.id, link).map(|()| offer.id)
    }
}

/// Whether one of `signals` became readable within `time`; `None` once `stop` is.
fn wait(stop: BorrowedFd, signals: &[Arc<dyn AsFd>], time: Duration) -> Option<bool> {
    let all = std::iter::once(stop).chain(signals.iter().map(|signal| signal.as_fd()));
    let mut polled: Vec<_> = all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    let time = Timespec::try_from(time).expect("a few seconds");
    let ready = rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, Some(&time))).unwrap_or(0);
    polled[0].revents().is_empty().then_some(ready > 0)
}
