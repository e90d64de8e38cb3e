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
use forebay_queue::{Command, Layout};
use forebay_reactor::{Instant, Reactor};
use forebay_volume::TenantIo;
use tokio::sync::{Notify, watch};
use zerocopy::FromBytes;

use crate::attachment::{Counters, Ending};
use crate::completions::Completions;
use crate::{End, Link, LinkDown, Place, command};

/// The most commands taken in one turn, so that a busy client cannot starve the reactor's others.
const BUDGET: u32 = 64;
/// How often the progress counters are written. The shortest deadline is many times this.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(2);

pub(crate) struct Queue {
    pub id: u32,
    /// How many entries have been fetched.
    head: Cell<u64>,
    /// Which slots have a command in the service.
    busy: RefCell<Vec<bool>>,
    in_flight: Cell<u32>,
    progress: Cell<u64>,
    progressed: Cell<bool>,
}

impl Queue {
    pub fn release(&self, slot: u16) {
        self.busy.borrow_mut()[usize::from(slot)] = false;
        self.in_flight.set(self.in_flight.get() - 1);
        self.progressed.set(true);
    }
}

pub(crate) struct Queues {
    pub reactor: Reactor,
    pub tenant: Rc<TenantIo>,
    pub link: Rc<dyn Link>,
    pub layout: Layout,
    pub queues: Vec<Queue>,
    pub completions: Completions,
    pub counters: Arc<Counters>,
    ending: Ending,
    /// Dropping this, with the last command, is what tells the attachment that we have drained.
    ended: watch::Receiver<Option<End>>,
    stopped: Cell<bool>,
    stop: Notify,
}

impl Queues {
    #[expect(clippy::too_many_arguments, reason = "the parts of one structure, with one caller")]
    pub fn start(
        reactor: &Reactor,
        tenant: Rc<TenantIo>,
        link: Rc<dyn Link>,
        layout: Layout,
        ids: Range<u32>,
        counters: Arc<Counters>,
        ending: Ending,
        ended: watch::Receiver<Option<End>>,
    ) {
        let queue = |id| Queue {
            id,
            head: Cell::new(0),
            busy: vec![false; layout.depth() as usize].into(),
            in_flight: Cell::new(0),
            progress: Cell::new(0),
            progressed: Cell::new(false),
        };
        let this = Rc::new(Self {
            reactor: reactor.clone(),
            tenant,
            link,
            layout,
            queues: ids.map(queue).collect(),
            completions: Completions::default(),
            counters,
            ending,
            ended,
            stopped: Cell::new(false),
            stop: Notify::new(),
        });
        reactor.spawn(async move {
            let Err(reason) = this.serve().await;
            this.end(reason);
            this.link.post(Layout::ABORT, 1);
        });
    }

    /// Ends the whole attachment.
    pub fn end(&self, reason: End) {
        self.ending.end(reason);
        self.stopped.set(true);
        self.stop.notify_waiters();
    }

    /// Runs `wait`, unless the attachment ends first: a client that is gone should neither use up its
    /// tenant's quota nor have writes land long afterwards.
    pub async fn unless_ended<T>(&self, wait: impl Future<Output = T>) -> Option<T> {
        let (mut wait, mut stop) = (pin!(wait), pin!(self.stop.notified()));
        poll_fn(|cx| {
            if self.stopped.get() {
                return Poll::Ready(None);
            }
            match wait.as_mut().poll(cx) {
                Poll::Ready(output) => Poll::Ready(Some(output)),
                Poll::Pending => stop.as_mut().poll(cx).map(|()| None),
            }
        })
        .await
    }

    async fn serve(self: &Rc<Self>) -> Result<std::convert::Infallible, End> {
        let count = self.queues.len();
        let (mut doorbells, mut entries) = (IoBuf::new(4 * count), IoBuf::new(64 * BUDGET as usize));
        let (mut next, mut next_report) = (0, Instant::ZERO);
        loop {
            // The only change that is ever sent is the end.
            if self.ended.has_changed().unwrap_or(true) {
                return Err(End::Detached);
            }
            self.link.read(Place::Rings(self.layout.doorbell(self.queues[0].id)), &mut doorbells).await?;
            let mut budget = BUDGET;
            for _ in 0..count {
                let tail = u32::from_le_bytes(doorbells.as_chunks().0[next]);
                if tail != self.queues[next].head.get() as u32 {
                    budget -= self.fetch(next, tail, budget, &mut entries).await?;
                }
                next = (next + 1) % count;
                if budget == 0 {
                    break;
                }
            }
            let now = self.reactor.now();
            if now >= next_report {
                next_report = now + PROGRESS_INTERVAL;
                self.report_progress();
            }
            if budget < BUDGET { self.reactor.yield_now().await } else { self.reactor.next_poll().await }
        }
    }

    /// Starts up to `budget` of the commands before `tail`, and says how many.
    async fn fetch(
        self: &Rc<Self>,
        index: usize,
        tail: u32,
        budget: u32,
        space: &mut IoBuf,
    ) -> Result<u32, End> {
        let (queue, depth) = (&self.queues[index], self.layout.depth());
        let mangled = |fault| End::Mangled { queue: queue.id, fault };
        let head = queue.head.get();
        let waiting = tail.wrapping_sub(head as u32);
        if waiting > depth {
            return Err(mangled("its doorbell is more than a ring ahead"));
        }
        let count = waiting.min(budget).min(depth - head as u32 % depth);
        // A read can tear, so entries are fetched only after the doorbell that covers them. They are
        // copied once, and only the copy is used.
        let mut entries = space.split_to(64 * count as usize);
        self.link.read(Place::Rings(self.layout.entry(queue.id, head)), &mut entries).await?;
        let commands = <[Command]>::ref_from_bytes(&entries).expect("whole entries, of no alignment");
        for (position, command) in (head..).zip(commands) {
            if command.sequence.get() != position + 1 {
                return Err(mangled("an entry's sequence number does not match its position"));
            }
            match queue.busy.borrow_mut().get_mut(usize::from(command.slot.get())) {
                Some(busy @ false) => *busy = true,
                _ => return Err(mangled("an entry names a slot that is in use or does not exist")),
            }
            queue.in_flight.set(queue.in_flight.get() + 1);
            command::start(self, index, *command);
        }
        queue.head.set(head + u64::from(count));
        entries.unsplit(std::mem::take(space));
        *space = entries;
        Ok(count)
    }

    /// A queue makes progress when a command completes, and while the quota holds its commands back.
    fn report_progress(&self) {
        let throttling = self.tenant.is_throttling();
        for queue in &self.queues {
            if queue.progressed.take() || (throttling && queue.in_flight.get() > 0) {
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
