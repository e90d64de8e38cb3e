//! The queues of one attachment that belong to one reactor: watches their doorbells and fetches their
//! entries. Runs on that reactor.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::ops::Range;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use forebay_block::IoBuf;
use forebay_nvme::Status;
use forebay_queue::{Command, Layout};
use forebay_reactor::{Instant, Reactor};
use forebay_volume::TenantIo;
use tokio::sync::{Notify, watch};
use zerocopy::FromBytes;

use crate::attachment::{Counters, Ending};
use crate::bindings::{Bindings, Bound, LocalBindings};
use crate::command::Fetched;
use crate::completions::Completions;
use crate::marks::Marks;
use crate::parking::Parking;
use crate::{End, Link, LinkDown, Place, command, marks, recovery};

/// The most commands taken in one turn, so that a busy client cannot starve the reactor's others.
pub(crate) const BUDGET: u32 = 64;
/// Likewise for their payloads. The first command of a turn is always taken.
const BUDGET_BYTES: u64 = 512 << 10;
/// The most queues whose entries are fetched together.
const FETCHES: usize = 16;
/// How long after the last command a link that is not mapped is still polled without a pause.
const EAGER: Duration = Duration::from_millis(1);
/// How often the progress counters are written. The shortest deadline is many times this.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(2);

pub(crate) struct Queue {
    pub id: u32,
    /// How many entries have been fetched.
    head: Cell<u64>,
    /// Which slots have a command in the service.
    busy: RefCell<Vec<bool>>,
    /// Commands that wait for admission.
    held: Cell<u32>,
    progress: Cell<u64>,
    progressed: Cell<bool>,
}

impl Queue {
    pub fn mangled(&self, fault: &'static str) -> End {
        End::Mangled { queue: self.id, fault }
    }

    /// Moves past the next entry, and marks its slot as busy.
    fn take(&self, command: &Command) -> Result<(), End> {
        self.head.set(self.head.get().wrapping_add(1));
        if command.sequence.get() != self.head.get() {
            return Err(self.mangled("an entry's sequence number does not match its position"));
        }
        self.occupy(command)
    }

    pub fn skip_to(&self, head: u64) {
        self.head.set(head);
    }

    pub fn occupy(&self, command: &Command) -> Result<(), End> {
        match self.busy.borrow_mut().get_mut(usize::from(command.slot.get())) {
            Some(busy @ false) => *busy = true,
            _ => return Err(self.mangled("an entry names a slot that is in use or does not exist")),
        }
        Ok(())
    }

    pub fn release(&self, slot: u16) {
        self.busy.borrow_mut()[usize::from(slot)] = false;
        self.note_progress();
    }

    pub fn note_progress(&self) {
        self.progressed.set(true);
    }
}

/// One reactor's part of an attachment.
pub(crate) struct Share {
    pub layout: Layout,
    pub ids: Range<u32>,
    /// Whether the rings may be in use.
    pub resumes: bool,
    pub bindings: Arc<Bindings>,
    pub counters: Arc<Counters>,
    pub ending: Ending,
    pub ended: watch::Receiver<Option<End>>,
}

pub(crate) struct Queues {
    pub reactor: Reactor,
    pub tenant: Rc<TenantIo>,
    pub link: Rc<dyn Link>,
    pub layout: Layout,
    pub queues: Vec<Queue>,
    pub completions: Completions,
    pub counters: Arc<Counters>,
    pub bindings: LocalBindings,
    pub marks: Marks,
    pub parking: Parking,
    /// A turn's commands. It is kept for its capacity.
    batch: RefCell<Vec<Fetched>>,
    ending: Ending,
    /// Dropping this, with the last command, is what tells the attachment that we have drained.
    ended: watch::Receiver<Option<End>>,
    stopped: Cell<bool>,
    stop: Notify,
}

impl Queues {
    pub fn start(reactor: &Reactor, tenant: Rc<TenantIo>, link: Rc<dyn Link>, share: Share) {
        let Share { layout, ids, resumes, bindings, counters, ending, ended } = share;
        let queue = |id| Queue {
            id,
            head: Cell::new(0),
            busy: vec![false; layout.depth() as usize].into(),
            held: Cell::new(0),
            progress: Cell::new(0),
            progressed: Cell::new(false),
        };
        let this = Rc::new(Self {
            reactor: reactor.clone(),
            tenant,
            link,
            layout,
            marks: Marks::new(ids.len()),
            queues: ids.map(queue).collect(),
            completions: Completions::default(),
            counters,
            bindings: LocalBindings::new(bindings),
            parking: Parking::new(resumes.then(|| reactor.now())),
            batch: Vec::with_capacity(BUDGET as usize).into(),
            ending,
            ended,
            stopped: Cell::new(false),
            stop: Notify::new(),
        });
        reactor.spawn(async move {
            let Err(reason) = this.serve(resumes).await;
            this.end(reason);
            if !this.is_left_to_resume() {
                this.link.post(Layout::ABORT, 1);
            } else if this.bindings.shared.flushes_at_end.load(std::sync::atomic::Ordering::Relaxed) {
                crate::flush::flush_marked(&this).await;
            }
        });
    }

    pub fn namespace(&self, nsid: u32) -> Result<Bound, Status> {
        self.bindings.check(nsid, self.tenant.namespace(nsid)?)
    }

    pub fn has_ended(&self) -> bool {
        self.stopped.get()
    }

    pub fn is_left_to_resume(&self) -> bool {
        self.ended.borrow().is_some_and(End::is_resumable)
    }

    /// Ends the whole attachment.
    pub fn end(&self, reason: End) {
        self.ending.end(reason);
        self.stopped.set(true);
        self.stop.notify_waiters();
    }

    /// Waits for a command's admission, unless the attachment ends first: a client that is gone should
    /// neither use up its tenant's quota nor have writes land long afterwards.
    pub async fn unless_ended<T>(&self, queue: usize, admission: impl Future<Output = T>) -> Option<T> {
        let (mut admission, mut stop) = (pin!(admission), pin!(self.stop.notified()));
        let held = &self.queues[queue].held;
        held.set(held.get() + 1);
        let admitted = poll_fn(|cx| {
            if self.stopped.get() {
                return Poll::Ready(None);
            }
            match admission.as_mut().poll(cx) {
                Poll::Ready(output) => Poll::Ready(Some(output)),
                Poll::Pending => stop.as_mut().poll(cx).map(|()| None),
            }
        })
        .await;
        held.set(held.get() - 1);
        admitted
    }

    async fn serve(self: &Rc<Self>, resumes: bool) -> Result<std::convert::Infallible, End> {
        if resumes {
            recovery::recover(self).await?;
        }
        let mut doorbells = IoBuf::new(4 * self.queues.len());
        let (mut first, mut next_report, mut last_command) = (0, Instant::ZERO, Instant::ZERO);
        loop {
            // The only change that is ever sent is the end.
            if self.ended.has_changed().unwrap_or(true) {
                return Err(End::Detached);
            }
            self.link.read(Place::Rings(self.layout.doorbell(self.queues[0].id)), &mut doorbells).await?;
            let served = self.fetch(doorbells.as_chunks().0, first).await?;
            marks::refresh(self);
            let now = self.reactor.now();
            if now >= next_report {
                next_report = now + PROGRESS_INTERVAL;
                self.report_progress();
                marks::forget_closed(self);
            }
            if let Some(last_served) = served {
                (first, last_command) = (last_served + 1, now);
                self.reactor.yield_now().await;
            } else if self.link.is_mapped() || now - last_command < EAGER {
                self.reactor.next_poll().await;
            } else {
                self.reactor.sleep(self.reactor.idle_poll()).await;
            }
        }
    }

    /// Starts a turn's worth of commands, from queue `first` on. Says which queue was served last.
    async fn fetch(self: &Rc<Self>, doorbells: &[[u8; 4]], first: usize) -> Result<Option<usize>, End> {
        let (depth, mut budget) = (self.layout.depth(), BUDGET);
        let mut spans = heapless::Vec::<(usize, IoBuf), FETCHES>::new();
        for index in (first..self.queues.len()).chain(0..first) {
            let head = self.queues[index].head.get() as u32;
            let waiting = u32::from_le_bytes(doorbells[index]).wrapping_sub(head);
            if waiting > depth {
                return Err(self.queues[index].mangled("its doorbell is more than a ring ahead"));
            }
            let count = waiting.min(budget).min(depth - (head & (depth - 1)));
            if count > 0 && spans.push((index, IoBuf::new(64 * count as usize))).is_ok() {
                budget -= count;
            }
        }
        // A read can tear, so entries are fetched only after the doorbell that covers them. Only the
        // copy of an entry is checked and used.
        let reads = spans.iter_mut().map(|(index, entries)| {
            let queue = &self.queues[*index];
            self.link.read(Place::Rings(self.layout.entry(queue.id, queue.head.get())), entries)
        });
        for read in reads.collect::<heapless::Vec<_, FETCHES>>() {
            read.await?;
        }
        let (mut batch, mut bytes, mut served) = (self.batch.borrow_mut(), 0, None);
        'turn: for (index, entries) in &spans {
            for command in <[Command]>::ref_from_bytes(entries).expect("whole entries, of no alignment") {
                if bytes >= BUDGET_BYTES {
                    break 'turn;
                }
                self.queues[*index].take(command)?;
                batch.extend(Fetched::new(self, *index, command).inspect(|it| bytes += it.estimate()));
                served = Some(*index);
            }
        }
        command::start_all(self, batch.drain(..));
        Ok(served)
    }

    /// A queue makes progress when a command completes, and while the quota holds its commands back.
    fn report_progress(&self) {
        let throttling = self.tenant.is_throttling();
        for queue in &self.queues {
            if queue.progressed.take() || (throttling && queue.held.get() > 0) {
                queue.progress.set(queue.progress.get() + 1);
                self.link.post(self.layout.progress(queue.id), queue.progress.get());
            }
        }
    }
}

impl From<LinkDown> for End {
    fn from(_: LinkDown) -> Self {
        Self::LinkDown
    }
}
