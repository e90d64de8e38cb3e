//! A controller's asynchronous events and the logs that back them. Any thread may raise one.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use forebay_nvme::admin::{AsyncEvent, Notices};
use forebay_nvme::log::{LogId, ReservationNotice, ReservationNotification};
use forebay_nvme::{ALL_NAMESPACES, Status};
use parking_lot::Mutex;
use tokio::sync::Notify;

// limit: events.requests
pub(crate) const MAX_REQUESTS: u8 = 4;
const MAX_CHANGED_NAMESPACES: usize = 1024;
const MAX_RESERVATION_NOTICES: usize = 64;

/// In the order in which they are reported.
const EVENTS: [AsyncEvent; 4] = [
    AsyncEvent::ANA_CHANGED,
    AsyncEvent::NAMESPACE_CHANGED,
    AsyncEvent::DISCOVERY_CHANGED,
    AsyncEvent::RESERVATION_LOG_AVAILABLE,
];

#[derive(Default)]
struct State {
    enabled: Notices,
    /// An event waits here until the host has enabled it, asked for it and read the last one's log.
    pending: BTreeSet<AsyncEvent>,
    masked: BTreeSet<AsyncEvent>,
    /// How often each has been raised.
    raised: BTreeMap<AsyncEvent, u64>,
    requests: u8,
    resets: u64,
    changed_namespaces: BTreeSet<u32>,
    reservation_notices: VecDeque<ReservationNotification>,
}

impl State {
    /// Says how often the event has been raised now.
    fn raise(&mut self, event: AsyncEvent) -> u64 {
        self.pending.insert(event);
        *self.raised.entry(event).and_modify(|count| *count += 1).or_insert(1)
    }

    fn is_due(&self, event: &AsyncEvent) -> bool {
        self.pending.contains(event) && !self.masked.contains(event) && self.enabled.enables(*event)
    }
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

    pub fn raise(&self, event: AsyncEvent) {
        self.update(|state| state.raise(event));
    }

    pub fn times_raised(&self, event: AsyncEvent) -> u64 {
        self.state.lock().raised.get(&event).copied().unwrap_or(0)
    }

    pub fn enable(&self, enabled: Notices) {
        self.update(|state| state.enabled = enabled);
    }

    /// Records that the host is reading a log, which lets the next event of its kind through.
    pub fn unmask(&self, log: LogId) {
        self.update(|state| state.masked.retain(|event| event.log() != log.0));
    }

    /// Forgets the outstanding requests and all that was enabled.
    pub fn reset(&self) {
        self.update(|state| {
            *state = State { resets: state.resets + 1, raised: state.raised.clone(), ..State::default() }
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
        scopeguard::defer! {
            let mut state = self.state.lock();
            if state.resets == resets {
                state.requests -= 1;
            }
        }
        loop {
            let changed = self.changed.notified();
            {
                let mut state = self.state.lock();
                if state.resets != resets {
                    return Ok(None);
                }
                if let Some(event) = EVENTS.into_iter().find(|event| state.is_due(event)) {
                    state.pending.remove(&event);
                    state.masked.insert(event);
                    return Ok(Some(event));
                }
            }
            changed.await;
        }
    }

    pub fn namespaces_changed(&self, nsids: &[u32]) {
        if !nsids.is_empty() {
            self.state.lock().changed_namespaces.extend(nsids);
            self.raise(AsyncEvent::NAMESPACE_CHANGED);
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
            let count = state.raise(AsyncEvent::RESERVATION_LOG_AVAILABLE).into();
            if state.reservation_notices.len() == MAX_RESERVATION_NOTICES {
                state.reservation_notices.pop_back();
            }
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
