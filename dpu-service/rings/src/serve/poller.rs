//! Watches the doorbells of a group's queues, fetches their entries, and writes their progress counters.

use std::convert::Infallible;
use std::pin::pin;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use forebay_block::IoBuf;
use forebay_queue::{AWAKE_TIME, Command, Layout};
use forebay_reactor::{Instant, WakeUp};
use futures_util::future::select;
use zerocopy::FromBytes;

use super::batch::Batch;
use super::flush::flush_marked;
use super::parking::{Parking, TURN_COMMANDS};
use super::recovery::recover;
use crate::link::interface::Place;
use crate::state::end::End;
use crate::state::group::QueueGroup;

/// A turn takes no more commands once their payloads come to this.
const TURN_BYTES: u64 = 512 << 10;
/// The most queues whose entries are fetched together.
const FETCHES: usize = 16;
/// How long after the last command a link that is not mapped is still polled without a pause.
const EAGER: Duration = Duration::from_millis(1);
/// After so long without a command, rings that are costly to watch are polled less often by this factor, or at the most
/// as seldom as this.
const DORMANT_AFTER: Duration = Duration::from_secs(1);
const DORMANT_SLOWDOWN: u32 = 50;
const LONGEST_PAUSE: Duration = Duration::from_millis(10);
/// Rings in mapped memory are costly to watch only if a reactor has more than so many.
const CHEAP_POLLERS: usize = 16;
/// How often the progress counters are written. The shortest deadline is many times this.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(2);

/// Starts the task that serves a group until its attachment ends. If it `resumes`, the rings may be in use.
///
/// An `async fn` is compiled in the crate that polls it. As a plain function, this keeps the data path in this one.
pub(crate) fn spawn(group: Rc<QueueGroup>, resumes: bool) {
    group.reactor.clone().spawn(serve(group, resumes));
}

async fn serve(group: Rc<QueueGroup>, resumes: bool) {
    let parking = Parking::new(group.clone(), resumes.then(|| group.reactor.now()));
    let mut poller = Poller { group: &group, parking, batch: Batch::default() };
    let Err(reason) = poller.run(resumes).await;
    group.end(reason);
    if !group.is_left_to_resume() {
        group.link.post(Layout::ABORT, 1);
    } else if group.shared.bindings.flushes_at_end.load(Ordering::Relaxed) {
        flush_marked(&group).await;
    }
}

struct Poller<'a> {
    group: &'a Rc<QueueGroup>,
    parking: Rc<Parking>,
    /// A turn's commands. It is kept for its capacity.
    batch: Batch,
}

impl Poller<'_> {
    async fn run(&mut self, resumes: bool) -> Result<Infallible, End> {
        let group = self.group;
        if resumes {
            recover(group, &self.parking).await?;
        }
        let mut doorbells = IoBuf::new(4 * group.queues.len());
        let mut first = 0;
        let mut next_report = Instant::ZERO;
        let mut dormant_poll = None;
        let mut last_command = group.reactor.now();
        // Without one, polling finds the commands.
        let event = group.link.wake_up(group.queues[0].id);
        let wake_up = event.and_then(|event| WakeUp::new(&group.reactor, event).ok());
        let mut awake_until = Instant::ZERO;
        // The only change that is ever sent is the end.
        while !group.ended.has_changed().unwrap_or(true) {
            self.read_doorbells(&mut doorbells, dormant_poll.take()).await?;
            let served = self.fetch(doorbells.as_chunks().0, first).await?;
            group.marks.refresh();
            let now = group.reactor.now();
            if now >= next_report {
                next_report = now + PROGRESS_INTERVAL;
                self.report_progress();
                group.marks.forget_closed();
            }
            if wake_up.as_ref().is_some_and(WakeUp::take) {
                awake_until = now + AWAKE_TIME;
            }
            if let Some(last_served) = served {
                first = last_served + 1;
                last_command = now;
                group.reactor.yield_now().await;
            } else if now < awake_until {
                group.reactor.next_poll_awake().await;
            } else if now - last_command >= DORMANT_AFTER && self.is_costly_to_watch() {
                let pause = group.reactor.sleep_until(*dormant_poll.insert(self.next_dormant_poll(now)));
                match &wake_up {
                    Some(wake_up) => _ = select(pin!(wake_up.wait()), pause).await,
                    None => pause.await,
                }
            } else if group.mapped.is_some() || now - last_command < EAGER {
                group.reactor.next_poll().await;
            } else {
                group.reactor.sleep(group.reactor.idle_poll()).await;
            }
        }
        Err(End::Detached)
    }

    /// A `dormant_poll`, which was due at that time, keeps the reactor awake neither for the answer nor after it.
    async fn read_doorbells(&self, doorbells: &mut IoBuf, dormant_poll: Option<Instant>) -> Result<(), End> {
        let QueueGroup { reactor, link, layout, queues, .. } = &**self.group;
        let place = Place::Rings(layout.doorbell(queues[0].id));
        let Some(due) = dormant_poll else { return Ok(link.read(place, doorbells).await?) };
        reactor.expect_no_work(due);
        link.read_dormant(place, doorbells).await?;
        reactor.expect_no_work(due);
        Ok(())
    }

    fn is_costly_to_watch(&self) -> bool {
        let QueueGroup { reactor, mapped, .. } = &**self.group;
        !reactor.idle_poll().is_zero() && (mapped.is_none() || reactor.pollers() >= CHEAP_POLLERS)
    }

    /// It is the same for all groups, so that the reactor wakes once for them.
    fn next_dormant_poll(&self, now: Instant) -> Instant {
        let idle_poll = self.group.reactor.idle_poll();
        let pause = (idle_poll * DORMANT_SLOWDOWN).min(LONGEST_PAUSE).max(idle_poll);
        let elapsed = Duration::from_nanos(((now - Instant::ZERO).as_nanos() % pause.as_nanos()) as u64);
        now + (pause - elapsed)
    }

    /// Starts a turn's worth of commands, from queue `first` on. Says which queue was served last.
    async fn fetch(&mut self, doorbells: &[[u8; 4]], first: usize) -> Result<Option<usize>, End> {
        let QueueGroup { link, layout, queues, .. } = &**self.group;
        let depth = layout.depth();
        let mut budget = TURN_COMMANDS;
        let mut spans = heapless::Vec::<(usize, IoBuf), FETCHES>::new();
        for index in (first..queues.len()).chain(0..first) {
            let head = queues[index].head.get() as u32;
            let waiting = u32::from_le_bytes(doorbells[index]).wrapping_sub(head);
            if waiting > depth {
                return Err(queues[index].mangled("its doorbell is more than a ring ahead"));
            }
            let count = waiting.min(budget).min(depth - (head & (depth - 1)));
            if count > 0 && spans.push((index, IoBuf::new(64 * count as usize))).is_ok() {
                budget -= count;
            }
        }
        // A read can tear, so entries are fetched only after the doorbell that covers them. Only the
        // copy of an entry is checked and used.
        let reads = spans.iter_mut().map(|(index, entries)| {
            let queue = &queues[*index];
            link.read(Place::Rings(layout.entry(queue.id, queue.head.get())), entries)
        });
        for read in reads.collect::<heapless::Vec<_, FETCHES>>() {
            read.await?;
        }
        let mut served = None;
        'turn: for (index, entries) in &spans {
            for command in <[Command]>::ref_from_bytes(entries).expect("whole entries, of no alignment") {
                if self.batch.payload_bytes() >= TURN_BYTES {
                    break 'turn;
                }
                queues[*index].take(command)?;
                self.parking.add_or_park(&mut self.batch, *index, command);
                served = Some(*index);
            }
        }
        self.batch.start(self.group);
        Ok(served)
    }

    fn report_progress(&self) {
        let QueueGroup { tenant, link, layout, queues, .. } = &**self.group;
        let is_throttling = tenant.is_throttling();
        for queue in queues {
            if let Some(progress) = queue.advance_progress(is_throttling) {
                link.post(layout.progress(queue.id), progress);
            }
        }
    }
}
