//! What both ends of a connection do alike: keep receives posted, feed the send queue, and hold each
//! request's memory until the device is done with it.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use forebay_block::IoBuf;
use forebay_nvme::Command;
use forebay_rdma::control::{self, Outcome};
use forebay_rdma::{Completions, ConnectionEvents, OffReactor, PoolKeys, SlabRegion};
use forebay_rdma_sys::{
    AccessFlags, Action, Capacity, Completion, Event, Local, MemoryWindow, ProtectionDomain, Remote, Work,
};
use forebay_reactor::Reactor;

use super::verbs::{Made, Verbs, Window};
use crate::transport::Error;

/// The room for the start of an outgoing capsule, which is a command or a completion.
const HEAD_BYTES: usize = size_of::<Command>();
/// Marks the ID of a receive, which is otherwise its index. That of a step is its number.
const RECEIVE: u64 = 1 << 63;
/// The most completions that are handled before other tasks have a turn.
const BUDGET: usize = 32;

/// A work request that may have to wait for room in the send queue. A window goes by its index in the pair.
pub(super) enum Step {
    Read { from: Remote, into: Local },
    Write { from: Local, to: Remote },
    Send { head: heapless::Vec<u8, HEAD_BYTES>, tail: Local, invalidate: Option<u32> },
    Bind { window: usize, range: Local, access: AccessFlags },
    Invalidate { window: usize },
}

impl Step {
    pub fn send(head: &[u8], tail: Local, invalidate: Option<u32>) -> Self {
        Self::Send { head: head.try_into().expect("a command or a completion"), tail, invalidate }
    }
}

pub(super) enum PairEvent<'a, T> {
    /// `invalidated` is the key that the peer has ended with it.
    Received { capsule: &'a [u8], invalidated: Option<u32> },
    /// The step that was pushed with this is over.
    Done(T),
}

/// Each with its token, if it has one.
type Steps<T> = VecDeque<(Step, Option<T>)>;

pub(super) struct Pair<T: Send + 'static> {
    /// Its steps are in order. The first `posted` are with the device, and the first of all has the number
    /// `retired`.
    verbs: OffReactor<Verbs<Steps<T>>>,
    pub events: ConnectionEvents,
    pub keys: Rc<PoolKeys>,
    completions: Completions,
    posted: usize,
    retired: u64,
    /// The memory of `verbs`: a head for each entry of the send queue, and then the receives. The device writes
    /// to it, so it is used only through this.
    start: *mut u8,
    receive_bytes: usize,
}

impl<T: Send> Pair<T> {
    /// Makes the queue pair for a queue of `entries`, ready to receive as many capsules.
    pub async fn new(
        reactor: &Reactor,
        events: ConnectionEvents,
        domain: OffReactor<Arc<ProtectionDomain>>,
        entries: u32,
        receive_bytes: usize,
    ) -> Result<Self, Error> {
        // A command has at most two steps at a time.
        let sends = (2 * entries).min(domain.device().limits().queue_depth);
        let capacity = Capacity { sends, receives: entries, inline_bytes: HEAD_BYTES as u32 };
        let memory = IoBuf::new(sends as usize * HEAD_BYTES + entries as usize * receive_bytes);
        let steps = VecDeque::with_capacity(sends as usize);
        let keys = PoolKeys::of(&domain);
        let Made { verbs, completions, notifications } =
            events.control(move |endpoint| Verbs::make(endpoint, &domain, capacity, memory, steps)).await?;
        let this = Self {
            start: std::ptr::with_exposed_provenance_mut(verbs.region.address() as usize),
            verbs,
            events,
            keys,
            completions: Completions::new(reactor, completions, notifications)?,
            posted: 0,
            retired: 0,
            receive_bytes,
        };
        (0..entries as usize).try_for_each(|index| this.post_receive(index))?;
        Ok(this)
    }

    /// Ends the connection. Once that is over, the device touches no memory for it.
    pub fn close(self) -> Outcome<()> {
        let Self { mut verbs, keys, .. } = self;
        let closed = verbs.windows.extract_if(.., |it| it.region.is_none());
        keys.spare_windows.borrow_mut().extend(closed.map(|it| it.window));
        control::run(move || drop(verbs))
    }

    /// Takes over a closed window, and gives its index.
    pub fn add_window(&mut self, window: OffReactor<MemoryWindow>) -> usize {
        self.verbs.windows.push(Window { window, region: None });
        self.verbs.windows.len() - 1
    }

    /// Queues the step that opens a closed window on `range`, and gives its new key.
    ///
    /// # Safety
    /// The range must stay allocated and untouched until the window is closed, or the pair is.
    pub unsafe fn bind(
        &mut self,
        window: usize,
        region: SlabRegion,
        range: Local,
        access: AccessFlags,
    ) -> u32 {
        self.verbs.steps.push_back((Step::Bind { window, range, access }, None));
        let entry = &mut self.verbs.windows[window];
        entry.region = Some(region);
        entry.window.advance_key();
        entry.window.rkey()
    }

    /// Records that the peer has closed a window.
    pub fn note_invalidated(&mut self, window: usize) {
        self.verbs.windows[window].region = None;
    }

    fn sends(&self) -> usize {
        self.verbs.pair.capacity().sends as usize
    }

    fn receive_offset(&self, index: usize) -> usize {
        self.sends() * HEAD_BYTES + index * self.receive_bytes
    }

    #[inline]
    fn post_receive(&self, index: usize) -> Result<(), Error> {
        let into = self.verbs.region.part(self.receive_offset(index), self.receive_bytes as u32);
        // SAFETY: the memory outlives the queue pair, and is read only between a completion and this call.
        Ok(unsafe { self.verbs.pair.post_receive(RECEIVE | index as u64, into) }?)
    }

    /// Queues a step for the next [`Self::flush`].
    ///
    /// # Safety
    /// The memory that it names must stay allocated and untouched until `token` has come back, or the
    /// pair [is closed](Self::close). A token that owns the memory sees to that.
    pub unsafe fn push(&mut self, step: Step, token: Option<T>) {
        self.verbs.steps.push_back((step, token));
    }

    /// The steps that are not over.
    pub fn backlog(&self) -> usize {
        self.verbs.steps.len()
    }

    /// The number of the first of those.
    pub fn oldest_step(&self) -> Option<u64> {
        (!self.verbs.steps.is_empty()).then_some(self.retired)
    }

    /// Posts as many of the queued steps as there is room for.
    pub fn flush(&mut self) -> Result<(), Error> {
        let end = self.verbs.steps.len().min(self.sends());
        let work = (self.posted..end).map(|at| self.work(at, at + 1 == end));
        // SAFETY: `push` has its callers' promise, and a head's place is reused only once its step is over.
        unsafe { self.verbs.pair.post(work) }?;
        self.posted = end;
        Ok(())
    }

    fn work(&self, at: usize, is_last: bool) -> Work<'_> {
        let number = self.retired + at as u64;
        let work = |action| Work::new(number, action).signalled(is_last);
        match self.verbs.steps[at].0 {
            // A command waits for these two. For the others, the batch's last completion is soon enough.
            Step::Read { from, into } => work(Action::Read { from, into }).signalled(true),
            Step::Invalidate { window } => {
                work(Action::Invalidate { rkey: self.verbs.windows[window].window.rkey() }).signalled(true)
            }
            Step::Write { from, to } => work(Action::Write { from, to }),
            Step::Bind { window, range: Local { address, len_bytes, .. }, access } => {
                let Window { window, region } = &self.verbs.windows[window];
                let region = region.as_ref().expect("a window keeps its region while it may be open");
                work(Action::Bind { window, region, address, len_bytes, access })
            }
            Step::Send { ref head, tail, invalidate } => {
                let offset = (number % self.sends() as u64) as usize * HEAD_BYTES;
                // SAFETY: the place lies within the memory, and the step that last had it is over.
                unsafe { self.start.add(offset).copy_from_nonoverlapping(head.as_ptr(), head.len()) };
                let head = self.verbs.region.part(offset, head.len() as u32);
                let fits = head.len_bytes + tail.len_bytes <= self.verbs.pair.capacity().inline_bytes;
                work(Action::Send { head, tail, invalidate }).inline(fits)
            }
        }
    }

    /// Gives `handle` some of what has happened, and arranges for the task to be woken for the rest.
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        mut handle: impl FnMut(PairEvent<'_, T>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut space = [Completion::default(); BUDGET];
        let Poll::Ready(count) = self.completions.poll(cx, &mut space)? else {
            // Only now, so that what the peer sent before it left is not lost.
            return self.check_connection(cx);
        };
        cx.waker().wake_by_ref();
        for completion in &space[..count] {
            if let Err(error) = completion.result() {
                // The end of the connection explains a flush better than the flush does.
                self.check_connection(cx)?;
                return Err(if error.is_flushed() && self.events.is_taking() {
                    Error::Closed
                } else {
                    error.into()
                });
            }
            if completion.id() & RECEIVE == 0 {
                while self.retired <= completion.id() {
                    let (step, token) = self.verbs.steps.pop_front().expect("only a posted step completes");
                    if let Step::Invalidate { window } = step {
                        self.note_invalidated(window);
                    }
                    (self.retired, self.posted) = (self.retired + 1, self.posted - 1);
                    token.into_iter().try_for_each(|token| handle(PairEvent::Done(token)))?;
                }
                continue;
            }
            let index = (completion.id() & !RECEIVE) as usize;
            let len = completion.received_bytes().filter(|len| *len <= self.receive_bytes);
            let Some(len) = len else { return Err(Error::Protocol("a message that is no capsule")) };
            // SAFETY: the receive has completed, and is not posted again while this is borrowed.
            let capsule =
                unsafe { std::slice::from_raw_parts(self.start.add(self.receive_offset(index)), len) };
            handle(PairEvent::Received { capsule, invalidated: completion.invalidated() })?;
            self.post_receive(index)?;
        }
        Ok(())
    }

    fn check_connection(&mut self, cx: &mut Context<'_>) -> Result<(), Error> {
        while let Poll::Ready(event) = self.events.poll(cx)? {
            match event {
                Event::Resolved | Event::Established(_) => {}
                Event::Disconnected | Event::Rejected { .. } => return Err(Error::Closed),
                Event::Failed(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}
