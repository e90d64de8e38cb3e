//! Shares one resource of a pool, its capacity or its congestion window, among flows on all reactors. It joins the
//! resource and a fair queue under one lock.
//!
//! It has no task of its own. Whoever changes something serves all who can be served, and sets an alarm
//! for the one that is next, which then does the same.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use forebay_reactor::{Instant, Reactor};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::fair_queue::{FairQueue, Member, Pick};
use crate::cost::Amount;
use crate::terms::Rates;

/// How often a waiting flow looks for itself: after a change of settings, or if the reactor that has
/// the alarm is held up.
const RECHECK: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub(crate) struct Request {
    /// What the flow must have to go on.
    pub need: Amount,
    /// What it has left from earlier grants.
    pub held: Amount,
    /// Whether it is for writes that meet the back-end window beneath their cipher.
    pub is_staged: bool,
}

pub(crate) trait Resource {
    /// When the pick can be served, unless something changes before.
    fn ready_at(&mut self, request: Request, pick: &Pick, now: Instant) -> Instant;

    /// Returns what the pick gets, and how much service that counts as.
    fn take(&mut self, request: Request, pick: &Pick, now: Instant) -> (Amount, Duration);

    /// Whether flows should give back what they hold, though nobody waits.
    fn wants_back(&self, _now: Instant) -> bool {
        false
    }
}

struct Mail {
    grant: Option<Amount>,
    alarm: Instant,
}

struct Mailbox {
    mail: Mutex<Mail>,
    notify: Notify,
}

#[derive(Default)]
#[repr(align(128))]
struct State<R> {
    resource: R,
    queue: FairQueue<(Request, Arc<Mailbox>)>,
}

#[derive(Default)]
pub(crate) struct Arbiter<R> {
    state: Mutex<State<R>>,
    /// A hint, so its accesses are relaxed. It is written only when it changes.
    is_contended: AtomicBool,
}

impl<R: Resource> Arbiter<R> {
    /// Whether flows should give back what they hold rather than use it again.
    pub fn is_contended(&self) -> bool {
        self.is_contended.load(Ordering::Relaxed)
    }

    /// Reads or changes the resource. Those who wait notice within [`RECHECK`].
    pub fn with<T>(&self, access: impl FnOnce(&mut R) -> T) -> T {
        access(&mut self.state.lock().resource)
    }

    /// Sets what reserved rates are parts of.
    pub fn set_capacity(&self, capacity: Rates) {
        self.state.lock().queue.set_capacity(capacity);
    }

    /// Changes the resource, and serves those who wait.
    pub fn update(&self, now: Instant, change: impl FnOnce(&mut R)) {
        let mut state = self.state.lock();
        change(&mut state.resource);
        self.serve(&mut state, now);
    }

    fn serve(&self, State { resource, queue }: &mut State<R>, now: Instant) {
        let is_contended = loop {
            let Some((pick, (request, mailbox))) = queue.pick(now) else { break resource.wants_back(now) };
            let ready = resource.ready_at(*request, &pick, now);
            if ready > now {
                let alarm = ready.min(pick.holds_until);
                if alarm < std::mem::replace(&mut mailbox.mail.lock().alarm, alarm) {
                    mailbox.notify.notify_one();
                }
                break true;
            }
            let (amount, service) = resource.take(*request, &pick, now);
            let (_, mailbox) = queue.serve(pick, amount, service, now);
            *mailbox.mail.lock() = Mail { grant: Some(amount), alarm: Instant::NEVER };
            mailbox.notify.notify_one();
        };
        if self.is_contended() != is_contended {
            self.is_contended.store(is_contended, Ordering::Relaxed);
        }
    }
}

/// One flow's end of an arbiter, on the flow's reactor. It has one request open at a time.
pub(crate) struct Waiter {
    pub reactor: Reactor,
    member: Member,
    mailbox: Arc<Mailbox>,
    has_request: Cell<bool>,
    next_check: Cell<Instant>,
}

impl Waiter {
    pub fn new(reactor: &Reactor, member: Member) -> Self {
        let mail = Mutex::new(Mail { grant: None, alarm: Instant::NEVER });
        Self {
            reactor: reactor.clone(),
            member,
            mailbox: Arc::new(Mailbox { mail, notify: Notify::new() }),
            has_request: Cell::new(false),
            next_check: Cell::default(),
        }
    }

    pub fn has_request(&self) -> bool {
        self.has_request.get()
    }

    /// Opens a request. `first` changes the resource in the same step, so that the request competes for it.
    pub fn request<R: Resource>(&self, arbiter: &Arbiter<R>, request: Request, first: impl FnOnce(&mut R)) {
        let now = self.reactor.now();
        self.has_request.set(true);
        self.next_check.set(now + RECHECK);
        let mut state = arbiter.state.lock();
        first(&mut state.resource);
        state.queue.push(self.member, (request, self.mailbox.clone()), now);
        arbiter.serve(&mut state, now);
    }

    /// What the open request has been granted, which closes it, or else nothing.
    pub fn collect(&self) -> Amount {
        let Some(grant) = self.mailbox.mail.lock().grant.take() else { return Amount::default() };
        self.has_request.set(false);
        grant
    }

    /// Ends the current or the next [`Self::wait`].
    pub fn wake(&self) {
        self.mailbox.notify.notify_one();
    }

    /// Waits for a grant, a [`Self::wake`] or `deadline`. It may end early.
    pub async fn wait<R: Resource>(&self, arbiter: &Arbiter<R>, deadline: Instant) {
        let check = match self.has_request() {
            true => self.mailbox.mail.lock().alarm.min(self.next_check.get()),
            false => Instant::NEVER,
        };
        tokio::select! {
            biased;
            () = self.mailbox.notify.notified() => {}
            () = self.reactor.sleep_until(check.min(deadline)) => {
                let now = self.reactor.now();
                if now >= check {
                    self.next_check.set(now + RECHECK);
                    arbiter.update(now, |_| self.mailbox.mail.lock().alarm = Instant::NEVER);
                }
            }
        }
    }
}
