//! A controller's asynchronous events and the logs that back them. Any thread may raise one.

use std::collections::{BTreeSet, VecDeque};

use forebay_nvme::admin::{AsyncEvent, Notices};
use forebay_nvme::log::{LogId, ReservationNotice, ReservationNotification};
use forebay_nvme::{ALL_NAMESPACES, Status};
use parking_lot::Mutex;
use tokio::sync::Notify;

// limit: events.requests
pub(crate) const MAX_REQUESTS: u8 = 4;
const MAX_CHANGED_NAMESPACES: usize = 1024;
const MAX_RESERVATION_NOTICES: usize = 64;

#[derive(Clone, Copy)]
pub(crate) enum Event {
    Ana,
    Namespace,
    Discovery,
    Reservation,
}

impl Event {
    const ALL: [Self; 4] = [Self::Ana, Self::Namespace, Self::Discovery, Self::Reservation];

    fn result(self) -> AsyncEvent {
        match self {
            Self::Ana => AsyncEvent::ANA_CHANGED,
            Self::Namespace => AsyncEvent::NAMESPACE_CHANGED,
            Self::Discovery => AsyncEvent::DISCOVERY_CHANGED,
            Self::Reservation => AsyncEvent::RESERVATION_LOG_AVAILABLE,
        }
    }

    fn is_among(self, enabled: Notices) -> bool {
        match self {
            Self::Ana => enabled.ana_changed(),
            Self::Namespace => enabled.namespace_changed(),
            Self::Discovery => enabled.discovery_changed(),
            Self::Reservation => true,
        }
    }
}

#[derive(Default)]
struct State {
    enabled: Notices,
    /// An event waits here until the host has enabled it, asked for it and read the last one's log.
    pending: [bool; 4],
    masked: [bool; 4],
    raised: [u64; 4],
    requests: u8,
    resets: u64,
    changed_namespaces: BTreeSet<u32>,
    reservation_notices: VecDeque<ReservationNotification>,
}

#[derive(Default)]
pub(crate) struct Events {
    state: Mutex<State>,
    changed: Notify,
}

impl Events {
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state.lock());
        self.changed.notify_waiters();
        result
    }

    pub fn raise(&self, event: Event) {
        self.update(|state| {
            state.pending[event as usize] = true;
            state.raised[event as usize] += 1;
        });
    }

    pub fn times_raised(&self, event: Event) -> u64 {
        self.state.lock().raised[event as usize]
    }

    pub fn enable(&self, enabled: Notices) {
        self.update(|state| state.enabled = enabled);
    }

    /// Records that the host is reading a log, which lets the next event of its kind through.
    pub fn unmask(&self, log: LogId) {
        if let Some(event) = Event::ALL.into_iter().find(|event| event.result().log() == log.0) {
            self.update(|state| state.masked[event as usize] = false);
        }
    }

    /// Forgets the outstanding requests and all that was enabled.
    pub fn reset(&self) {
        self.update(|state| {
            *state = State { resets: state.resets + 1, raised: state.raised, ..State::default() }
        });
    }

    /// Waits for an event. There is none if the controller is reset first.
    pub async fn next(&self) -> Result<Option<AsyncEvent>, Status> {
        let resets = {
            let mut state = self.state.lock();
            if state.requests == MAX_REQUESTS {
                return Err(Status::EVENT_LIMIT_EXCEEDED.do_not_retry());
            }
            state.requests += 1;
            state.resets
        };
        let _request = Request { events: self, resets };
        loop {
            let changed = self.changed.notified();
            {
                let mut state = self.state.lock();
                if state.resets != resets {
                    return Ok(None);
                }
                let is_due = |event: &Event| {
                    state.pending[*event as usize]
                        && !state.masked[*event as usize]
                        && event.is_among(state.enabled)
                };
                if let Some(event) = Event::ALL.into_iter().find(is_due) {
                    (state.pending[event as usize], state.masked[event as usize]) = (false, true);
                    return Ok(Some(event.result()));
                }
            }
            changed.await;
        }
    }

    pub fn namespaces_changed(&self, nsids: &[u32]) {
        if !nsids.is_empty() {
            self.state.lock().changed_namespaces.extend(nsids);
            self.raise(Event::Namespace);
        }
    }

    /// The Changed Namespace List, which reading empties unless the event is to be retained.
    pub fn changed_namespaces(&self, retain: bool) -> Vec<u32> {
        let listed = &mut self.state.lock().changed_namespaces;
        let nsids = if retain { listed.clone() } else { std::mem::take(listed) };
        if nsids.len() > MAX_CHANGED_NAMESPACES { vec![ALL_NAMESPACES] } else { nsids.into_iter().collect() }
    }

    pub fn reservation_changed(&self, nsid: u32, notice: ReservationNotice) {
        self.update(|state| {
            // A gap in the counts is how a host learns that notices were dropped.
            state.raised[Event::Reservation as usize] += 1;
            state.pending[Event::Reservation as usize] = true;
            if state.reservation_notices.len() == MAX_RESERVATION_NOTICES {
                state.reservation_notices.pop_back();
            }
            let count = state.raised[Event::Reservation as usize].into();
            let entry = ReservationNotification { count, notice, nsid: nsid.into(), ..Default::default() };
            state.reservation_notices.push_back(entry);
        });
    }

    /// The oldest notice, or an empty page.
    pub fn take_reservation_notice(&self) -> ReservationNotification {
        let notices = &mut self.state.lock().reservation_notices;
        let oldest = notices.pop_front().unwrap_or_default();
        ReservationNotification { available: notices.len() as u8, ..oldest }
    }
}

/// An outstanding Asynchronous Event Request.
struct Request<'a> {
    events: &'a Events,
    resets: u64,
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        let mut state = self.events.state.lock();
        if state.resets == self.resets {
            state.requests -= 1;
        }
    }
}
