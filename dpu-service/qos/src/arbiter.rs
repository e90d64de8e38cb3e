//! Hands out something scarce to flows on all reactors, in fair order.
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

use crate::fair::{FairQueue, Pick};
use crate::share::Amount;
use crate::{Member, Rates};

/// How often a waiting flow looks for itself: after a change of settings, or if the reactor that has
/// the alarm is held up.
const RECHECK: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub(crate) struct Want {
    /// What the flow must have to go on.
    pub need: Amount,
    /// What it has left from earlier grants.
    pub held: Amount,
}

pub(crate) trait Supply {
    /// When the pick can be served, unless something changes before.
    fn ready_at(&mut self, want: Want, pick: &Pick, now: Instant) -> Instant;

    /// Returns what the pick gets, and how much service that counts as.
    fn take(&mut self, want: Want, pick: &Pick, now: Instant) -> (Amount, Duration);

    /// Whether flows should give back what they hold, though nobody waits.
    fn recalls(&self, _now: Instant) -> bool {
        false
    }
}

struct Mail {
    grant: Option<Amount>,
    alarm: Instant,
}

struct Mailbox {
    mail: Mutex<Mail>,
    bell: Notify,
}

#[derive(Default)]
#[repr(align(128))]
struct State<S> {
    supply: S,
    queue: FairQueue<(Want, Arc<Mailbox>)>,
}

#[derive(Default)]
pub(crate) struct Arbiter<S> {
    state: Mutex<State<S>>,
    /// A hint, so its accesses are relaxed. It is written only when it changes.
    is_short: AtomicBool,
}

impl<S: Supply> Arbiter<S> {
    /// Whether flows should give back what they hold rather than use it again.
    pub fn is_short(&self) -> bool {
        self.is_short.load(Ordering::Relaxed)
    }

    /// Reads or changes the supply. Those who wait notice within [`RECHECK`].
    pub fn with<T>(&self, access: impl FnOnce(&mut S) -> T) -> T {
        access(&mut self.state.lock().supply)
    }

    /// Sets what reservations are parts of.
    pub fn set_capacity(&self, capacity: Rates) {
        self.state.lock().queue.set_capacity(capacity);
    }

    /// Changes the supply, and serves those who wait.
    pub fn update(&self, now: Instant, change: impl FnOnce(&mut S)) {
        let mut state = self.state.lock();
        change(&mut state.supply);
        self.serve(&mut state, now);
    }

    fn serve(&self, State { supply, queue }: &mut State<S>, now: Instant) {
        let is_short = loop {
            let Some((pick, (want, mailbox))) = queue.pick(now) else { break supply.recalls(now) };
            let ready = supply.ready_at(*want, &pick, now);
            if ready > now {
                let alarm = ready.min(pick.holds_until);
                if alarm < std::mem::replace(&mut mailbox.mail.lock().alarm, alarm) {
                    mailbox.bell.notify_one();
                }
                break true;
            }
            let (amount, span) = supply.take(*want, &pick, now);
            let (_, mailbox) = queue.serve(pick, amount, span, now);
            *mailbox.mail.lock() = Mail { grant: Some(amount), alarm: Instant::NEVER };
            mailbox.bell.notify_one();
        };
        if self.is_short() != is_short {
            self.is_short.store(is_short, Ordering::Relaxed);
        }
    }
}

/// One flow's dealings with one arbiter, on the flow's reactor. It has one ask open at a time.
pub(crate) struct Customer {
    pub reactor: Reactor,
    member: Member,
    mailbox: Arc<Mailbox>,
    is_asking: Cell<bool>,
    next_check: Cell<Instant>,
}

impl Customer {
    pub fn new(reactor: &Reactor, member: Member) -> Self {
        let mail = Mutex::new(Mail { grant: None, alarm: Instant::NEVER });
        Self {
            reactor: reactor.clone(),
            member,
            mailbox: Arc::new(Mailbox { mail, bell: Notify::new() }),
            is_asking: Cell::new(false),
            next_check: Cell::default(),
        }
    }

    pub fn is_asking(&self) -> bool {
        self.is_asking.get()
    }

    /// Opens an ask. `first` changes the supply in the same step, so that the ask competes for it.
    pub fn ask<S: Supply>(&self, arbiter: &Arbiter<S>, want: Want, first: impl FnOnce(&mut S)) {
        let now = self.reactor.now();
        self.is_asking.set(true);
        self.next_check.set(now + RECHECK);
        let mut state = arbiter.state.lock();
        first(&mut state.supply);
        state.queue.push(self.member, (want, self.mailbox.clone()), now);
        arbiter.serve(&mut state, now);
    }

    /// What the open ask has been granted, which closes it, or else nothing.
    pub fn collect(&self) -> Amount {
        let grant = self.mailbox.mail.lock().grant.take();
        grant.inspect(|_| self.is_asking.set(false)).unwrap_or_default()
    }

    /// Ends the current or the next [`Self::wait`].
    pub fn nudge(&self) {
        self.mailbox.bell.notify_one();
    }

    /// Waits for a grant, a nudge or `deadline`. It may end early.
    pub async fn wait<S: Supply>(&self, arbiter: &Arbiter<S>, deadline: Instant) {
        let check = match self.is_asking() {
            true => self.mailbox.mail.lock().alarm.min(self.next_check.get()),
            false => Instant::NEVER,
        };
        tokio::select! {
            biased;
            () = self.mailbox.bell.notified() => {}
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
