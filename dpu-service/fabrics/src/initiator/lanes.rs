//! One reactor's I/O queues to a device's controllers, and the choice among them. Runs on that reactor.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use forebay_block::IoError;
use forebay_nvme::fabrics::Connect;
use forebay_reactor::{Instant, Reactor};
use forebay_volume::Tally;
use tokio::sync::{Mutex, Notify};

use super::association::Association;
use super::device::Core;
use super::protection::Guard;
use super::{QueuePair, QueueSetup, admin};
use crate::Credentials;

/// An I/O queue to one controller.
pub(super) struct Lane {
    pub association: Arc<Association>,
    pub queue: Box<dyn QueuePair>,
    pub tally: Arc<Tally>,
    pub in_flight: Cell<u32>,
    /// After a path error the lane is the last choice until then.
    pub shunned_until: Cell<Option<Instant>>,
    /// The registration's epoch when this lane last found us to be a writer.
    pub checked_epoch: Cell<u64>,
    pub renewal_turn: Mutex<()>,
}

pub(super) struct Lanes {
    pub reactor: Reactor,
    pub core: Arc<Core>,
    /// The lapses of a sole writer's registration, as of this reactor's last renewal. Being the reactor's
    /// own, it cannot move between a caller's look at the loss count and the start of its write.
    pub lapses: Cell<u64>,
    open: RefCell<Vec<Rc<Lane>>>,
    /// Where the search for the best lane starts, so that equally good ones take turns.
    turn: Cell<usize>,
    changed: Notify,
    /// Since when I/O has found no usable lane.
    down_since: Cell<Option<Instant>>,
}

impl Lanes {
    pub fn start(reactor: &Reactor, core: Arc<Core>) -> Rc<Self> {
        let (lapses, open, turn, changed, down_since) = Default::default();
        let this = Rc::new(Self { reactor: reactor.clone(), core, lapses, open, turn, changed, down_since });
        reactor.spawn(this.clone().follow_paths());
        this
    }

    async fn follow_paths(self: Rc<Self>) {
        let (mut changes, mut known) = (self.core.watch(), Vec::new());
        while self.core.is_open() {
            let mut current = self.core.associations();
            current.retain(|association| association.facts.reactors.contains(&self.reactor.index()));
            for new in
                current.iter().filter(|association| !known.iter().any(|old| Arc::ptr_eq(old, association)))
            {
                self.reactor.spawn(self.clone().run_lane(new.clone()));
            }
            known = current;
            self.note_change();
            let _ = changes.changed().await;
        }
    }

    fn note_change(&self) {
        if self.open.borrow().iter().any(|lane| lane.association.is_usable()) {
            self.down_since.set(None);
        }
        self.changed.notify_waiters();
    }

    /// A queue and its controller end together, whichever fails first.
    async fn run_lane(self: Rc<Self>, association: Arc<Association>) {
        let work = async {
            let credentials = self.core.credentials.borrow().clone();
            let connecting = self.connect(&association, &credentials);
            let (lane, authenticates) =
                match self.reactor.timeout(self.core.options.connect_timeout(), connecting).await {
                    Ok(Ok(connected)) => connected,
                    Ok(Err(cause)) => return cause,
                    Err(_) => return "an I/O queue did not connect in time".into(),
                };
            self.open.borrow_mut().push(lane.clone());
            self.note_change();
            let guard = self.guard(&association, &*lane.queue, authenticates);
            tokio::select! {
                biased;
                cause = lane.queue.closed() => cause,
                cause = guard.follow(credentials, drop) => cause,
            }
        };
        let cause = tokio::select! {
            biased;
            cause = association.ended() => cause,
            cause = work => cause,
        };
        association.end(&self.core, &cause);
        let is_ours = |lane: &mut Rc<Lane>| Arc::ptr_eq(&lane.association, &association);
        self.open.borrow_mut().extract_if(.., is_ours).for_each(|lane| lane.queue.close(&cause));
        self.note_change();
    }

    fn guard<'a>(
        &'a self,
        association: &'a Association,
        queue: &'a dyn QueuePair,
        authenticates: bool,
    ) -> Guard<'a> {
        let (reactor, core, nqn) = (&self.reactor, &*self.core, &association.facts.nqn);
        Guard { reactor, core, queue, nqn, is_admin: false, authenticates }
    }

    /// Also says whether the queue has authenticated.
    async fn connect(
        &self,
        association: &Arc<Association>,
        credentials: &Credentials,
    ) -> Result<(Rc<Lane>, bool), String> {
        let (facts, host) = (&association.facts, &self.core.host);
        let qid = (self.reactor.index() - facts.reactors.start + 1) as u16;
        let opening = host.open_queue(
            &self.reactor,
            facts.address,
            QueueSetup { qid, ..facts.queue },
            facts.psk.as_deref(),
        );
        let queue = opening.await.map_err(|error| error.to_string())?.queue;
        let connect = Connect {
            qid,
            // One entry of a queue always stays empty.
            entries: u32::from(facts.queue.depth) + 1,
            no_flow_control: true,
            ..Connect::default()
        };
        let connected = admin::connect_queue(&*queue, &self.core, connect, &facts.nqn, facts.cntlid).await?;
        self.guard(association, &*queue, connected.needs_authentication()).prove(credentials).await?;
        let (in_flight, shunned_until, checked_epoch, renewal_turn) = Default::default();
        let (association, tally) = (association.clone(), association.meter.on(&self.reactor));
        let lane = Lane { association, queue, tally, in_flight, shunned_until, checked_epoch, renewal_turn };
        // A path that is inaccessible refuses this, and must come up all the same. Its first write tries again.
        let _ = self.renew(&lane, false).await;
        Ok((Rc::new(lane), connected.needs_authentication()))
    }

    /// The usable lane with the best ANA state and, among those, the fewest commands in flight. A write
    /// gets none while a lost controller is not fenced.
    pub fn pick(&self, writes: bool) -> Option<Rc<Lane>> {
        if writes && !self.core.holds.is_clear() {
            return None;
        }
        let open = self.open.borrow();
        let turn = if self.turn.get() < open.len() { self.turn.get() } else { 0 };
        self.turn.set(turn + 1);
        let usable = open[turn..].iter().chain(&open[..turn]).filter(|lane| lane.association.is_usable());
        usable
            .min_by_key(|lane| (self.is_shunned(lane), lane.association.ana_state(), lane.in_flight.get()))
            .cloned()
    }

    pub fn is_shunned(&self, lane: &Lane) -> bool {
        lane.shunned_until.update(|until| until.filter(|until| self.reactor.now() < *until));
        lane.shunned_until.get().is_some()
    }

    /// Waits until [`Self::pick`] gives a lane, or until no path has been usable for too long.
    pub async fn wait_for_lane(&self, writes: bool) -> Result<Rc<Lane>, IoError> {
        loop {
            let changed = self.changed.notified();
            if let Some(lane) = self.pick(writes) {
                return Ok(lane);
            }
            let has_lane = self.open.borrow().iter().any(|lane| lane.association.is_usable());
            let since = self.down_since.get().unwrap_or_else(|| self.reactor.now());
            self.down_since.set((!has_lane).then_some(since));
            // A queue that is still connecting gets its time, however short the patience.
            let is_ours = |other: &Arc<Association>| {
                other.is_usable() && other.facts.reactors.contains(&self.reactor.index())
            };
            let allowance = if self.core.associations().iter().any(is_ours) {
                self.core.options.connect_timeout()
            } else {
                Default::default()
            };
            tokio::select! {
                biased;
                () = changed => {}
                () = self.core.holds.cleared(), if has_lane => {}
                () = self.reactor.sleep_until(since + self.core.options.patience().max(allowance)), if !has_lane => {
                    return Err(IoError::Unreachable);
                }
            }
        }
    }

    /// Waits for the lane to one controller, which serves this reactor, unless that ends first.
    pub async fn lane_to(&self, association: &Arc<Association>) -> Option<Rc<Lane>> {
        while !association.has_ended() {
            let changed = self.changed.notified();
            if let Some(lane) =
                self.open.borrow().iter().find(|lane| Arc::ptr_eq(&lane.association, association))
            {
                return Some(lane.clone());
            }
            changed.await;
        }
        None
    }
}
