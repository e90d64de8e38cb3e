//! What both ends of a connection do alike: keep receives posted, feed the send queue, and hold each
//! request's memory until the device is done with it.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use forebay_block::IoBuf;
use forebay_nvme::Command;
use forebay_rdma::{Completions, PoolKeys, poll_event};
use forebay_rdma_sys::{
    AccessFlags, Action, Capacity, Completion, Endpoint, Event, Local, MemoryRegion, MemoryWindow,
    ProtectionDomain, QueuePair, Remote, Work,
};
use forebay_reactor::{Reactor, Readiness};

use crate::transport::Error;

/// The room for the start of an outgoing capsule, which is a command or a completion.
const HEAD_BYTES: usize = size_of::<Command>();
/// Marks the ID of a receive, which is otherwise its index. That of a step is its number.
const RECEIVE: u64 = 1 << 63;
/// The most completions that are handled before other tasks have a turn.
const BUDGET: usize = 32;

/// A work request that may have to wait for room in the send queue.
pub(super) enum Step {
    Read { from: Remote, into: Local },
    Write { from: Local, to: Remote },
    Send { head: heapless::Vec<u8, HEAD_BYTES>, tail: Local, invalidate: Option<u32> },
    Bind { window: Rc<MemoryWindow>, region: Rc<MemoryRegion>, range: Local, access: AccessFlags },
    Invalidate { rkey: u32 },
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

pub(super) struct Pair<T> {
    /// First, so that the device has let go of the memory below before that is freed.
    verbs: QueuePair,
    pub endpoint: Readiness<Endpoint>,
    pub keys: Rc<PoolKeys>,
    completions: Completions,
    /// In order. The first `posted` are with the device, and the first of all has the number `retired`.
    steps: VecDeque<(Step, Option<T>)>,
    posted: usize,
    retired: u64,
    region: MemoryRegion,
    /// A head for each entry of the send queue, and then the receives. The device writes to it, so it is
    /// used only through `start`.
    _memory: IoBuf,
    start: *mut u8,
    receive_bytes: usize,
}

impl<T> Pair<T> {
    /// Makes the queue pair for a queue of `entries`, ready to receive as many capsules.
    pub fn new(
        reactor: &Reactor,
        endpoint: Readiness<Endpoint>,
        domain: &Arc<ProtectionDomain>,
        entries: u32,
        receive_bytes: usize,
    ) -> Result<Self, Error> {
        // A command has at most two steps at a time.
        let sends = (2 * entries).min(domain.device().limits().queue_depth);
        let completions = Completions::new(reactor, domain.device(), sends + entries)?;
        let create = |inline_bytes| {
            let capacity = Capacity { sends, receives: entries, inline_bytes };
            QueuePair::new(endpoint.get_ref(), domain, completions.queue(), capacity)
        };
        // No call tells how much a device can take inline.
        let verbs = create(HEAD_BYTES as u32).or_else(|_| create(0))?;
        let mut memory = IoBuf::new(sends as usize * HEAD_BYTES + entries as usize * receive_bytes);
        let len = memory.len();
        let start = memory.as_mut_ptr();
        // SAFETY: the region has no remote access.
        let region = unsafe { MemoryRegion::register(domain, start as u64, len, AccessFlags::LOCAL_WRITE) }?;
        let this = Self {
            verbs,
            endpoint,
            keys: PoolKeys::of(domain),
            completions,
            steps: VecDeque::with_capacity(sends as usize),
            posted: 0,
            retired: 0,
            region,
            _memory: memory,
            start,
            receive_bytes,
        };
        (0..entries as usize).try_for_each(|index| this.post_receive(index))?;
        Ok(this)
    }

    fn sends(&self) -> usize {
        self.verbs.capacity().sends as usize
    }

    fn receive_offset(&self, index: usize) -> usize {
        self.sends() * HEAD_BYTES + index * self.receive_bytes
    }

    fn post_receive(&self, index: usize) -> Result<(), Error> {
        let into = self.region.part(self.receive_offset(index), self.receive_bytes as u32);
        // SAFETY: the memory outlives the queue pair, and is read only between a completion and this call.
        Ok(unsafe { self.verbs.post_receive(RECEIVE | index as u64, into) }?)
    }

    /// Queues a step for the next [`Self::flush`].
    ///
    /// # Safety
    /// The memory that it names must stay allocated and untouched until `token` has come back, or `self`
    /// is dropped. A token that owns the memory sees to that.
    pub unsafe fn push(&mut self, step: Step, token: Option<T>) {
        self.steps.push_back((step, token));
    }

    /// The steps that are not over.
    pub fn backlog(&self) -> usize {
        self.steps.len()
    }

    /// The number of the first of those.
    pub fn oldest_step(&self) -> Option<u64> {
        (!self.steps.is_empty()).then_some(self.retired)
    }

    /// Posts as many of the queued steps as there is room for.
    pub fn flush(&mut self) -> Result<(), Error> {
        let end = self.steps.len().min(self.sends());
        let work = (self.posted..end).map(|at| self.work(at, at + 1 == end));
        // SAFETY: `push` has its callers' promise, and a head's place is reused only once its step is over.
        unsafe { self.verbs.post(work) }?;
        self.posted = end;
        Ok(())
    }

    fn work(&self, at: usize, is_last: bool) -> Work<'_> {
        let number = self.retired + at as u64;
        let work = |action| Work::new(number, action).signalled(is_last);
        match self.steps[at].0 {
            // A command waits for these two. For the others, the batch's last completion is soon enough.
            Step::Read { from, into } => work(Action::Read { from, into }).signalled(true),
            Step::Invalidate { rkey } => work(Action::Invalidate { rkey }).signalled(true),
            Step::Write { from, to } => work(Action::Write { from, to }),
            Step::Bind { ref window, ref region, range: Local { address, len_bytes, .. }, access } => {
                work(Action::Bind { window, region, address, len_bytes, access })
            }
            Step::Send { ref head, tail, invalidate } => {
                let offset = (number % self.sends() as u64) as usize * HEAD_BYTES;
                // SAFETY: the place lies within the memory, and the step that last had it is over.
                unsafe { self.start.add(offset).copy_from_nonoverlapping(head.as_ptr(), head.len()) };
                let head = self.region.part(offset, head.len() as u32);
                let fits = head.len_bytes + tail.len_bytes <= self.verbs.capacity().inline_bytes;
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
                return self.check_connection(cx).and(Err(error.into()));
            }
            if completion.id() & RECEIVE == 0 {
                while self.retired <= completion.id() {
                    let (_, token) = self.steps.pop_front().expect("only a posted step completes");
                    (self.retired, self.posted) = (self.retired + 1, self.posted - 1);
                    token.into_iter().try_for_each(|token| handle(PairEvent::Done(token)))?;
                }
                continue;
            }
            let index = (completion.id() & !RECEIVE) as usize;
            let len = completion.received_bytes().filter(|len| *len <= self.receive_bytes);
            let len = len.ok_or(Error::Protocol("a message that is no capsule"))?;
            // SAFETY: the receive has completed, and is not posted again while this is borrowed.
            let capsule =
                unsafe { std::slice::from_raw_parts(self.start.add(self.receive_offset(index)), len) };
            handle(PairEvent::Received { capsule, invalidated: completion.invalidated() })?;
            self.post_receive(index)?;
        }
        Ok(())
    }

    fn check_connection(&self, cx: &mut Context<'_>) -> Result<(), Error> {
        while let Poll::Ready(event) = poll_event(&self.endpoint, cx)? {
            match event {
                Event::Resolved | Event::Established(_) => {}
                Event::Disconnected | Event::Rejected { .. } => return Err(Error::Closed),
                Event::Failed(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

impl<T> Drop for Pair<T> {
    fn drop(&mut self) {
        self.verbs.fail();
        self.endpoint.get_ref().disconnect();
        // Windows must go before their queue pair.
        self.steps.retain(|(step, _)| !matches!(step, Step::Bind { .. }));
    }
}
