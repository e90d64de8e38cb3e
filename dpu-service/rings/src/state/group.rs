//! The queues of one attachment that belong to one reactor, and all that their commands share. Runs on that reactor.

use std::cell::Cell;
use std::future::poll_fn;
use std::ops::Range;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use forebay_block::IoBuf;
use forebay_nvme::Status;
use forebay_queue::{DataPointer, Layout};
use forebay_reactor::Reactor;
use forebay_volume::TenantIo;
use tokio::sync::{Notify, watch};

use super::bindings::{Bindings, Bound, LocalBindings};
use super::completions::{Completion, DeferredCompletions};
use super::end::{End, Ending};
use super::marks::Marks;
use super::queue::Queue;
use super::traffic::Counters;
use crate::link::interface::{Link, LinkDown, Place};
use crate::link::staging::MappedStaging;

/// What an attachment sends to a reactor to make a group from.
pub(crate) struct Assignment {
    pub layout: Layout,
    pub ids: Range<u32>,
    pub bindings: Arc<Bindings>,
    pub counters: Arc<Counters>,
    pub ending: Ending,
    pub ended: watch::Receiver<Option<End>>,
}

pub(crate) struct QueueGroup {
    pub reactor: Reactor,
    pub tenant: Rc<TenantIo>,
    pub link: Rc<dyn Link>,
    pub mapped: Option<MappedStaging>,
    pub layout: Layout,
    pub queues: Vec<Queue>,
    pub counters: Arc<Counters>,
    pub bindings: LocalBindings,
    pub marks: Marks,
    deferred: DeferredCompletions,
    ending: Ending,
    /// Dropping this, with the last command, is what tells the attachment that the group has drained.
    pub ended: watch::Receiver<Option<End>>,
    has_stopped: Cell<bool>,
    stop: Notify,
}

impl QueueGroup {
    pub fn new(
        reactor: &Reactor,
        tenant: Rc<TenantIo>,
        link: Rc<dyn Link>,
        assignment: Assignment,
    ) -> Rc<Self> {
        let Assignment { layout, ids, bindings, counters, ending, ended } = assignment;
        Rc::new(Self {
            reactor: reactor.clone(),
            tenant,
            mapped: link.mapped(),
            marks: Marks::new(link.clone(), layout, ids.clone(), bindings.clone()),
            link,
            layout,
            queues: ids.map(|id| Queue::new(id, layout.depth())).collect(),
            counters,
            bindings: LocalBindings::new(bindings),
            deferred: DeferredCompletions::default(),
            ending,
            ended,
            has_stopped: Cell::new(false),
            stop: Notify::new(),
        })
    }

    pub fn namespace(&self, nsid: u32) -> Result<Bound, Status> {
        self.bindings.check(nsid, self.tenant.namespace(nsid)?)
    }

    pub fn has_ended(&self) -> bool {
        self.has_stopped.get()
    }

    pub fn is_left_to_resume(&self) -> bool {
        self.ended.borrow().is_some_and(End::is_resumable)
    }

    /// Ends the whole attachment.
    pub fn end(&self, reason: End) {
        self.ending.end(reason);
        self.has_stopped.set(true);
        self.stop.notify_waiters();
    }

    /// Waits for a command's admission, unless the attachment ends first: a client that is gone should
    /// neither use up its tenant's quota nor have writes land long afterwards.
    pub async fn unless_ended<T>(&self, queue: usize, admission: impl Future<Output = T>) -> Option<T> {
        let mut admission = pin!(admission);
        let mut stop = pin!(self.stop.notified());
        let admitting = &self.queues[queue].admitting;
        admitting.update(|count| count + 1);
        let admitted = poll_fn(|cx| {
            if self.has_stopped.get() {
                return Poll::Ready(None);
            }
            match admission.as_mut().poll(cx) {
                Poll::Ready(output) => Poll::Ready(Some(output)),
                Poll::Pending => stop.as_mut().poll(cx).map(|()| None),
            }
        })
        .await;
        admitting.update(|count| count - 1);
        admitted
    }

    pub async fn read_rings(&self, offset: u64, len_bytes: usize) -> Result<IoBuf, LinkDown> {
        let mut buf = IoBuf::new(len_bytes);
        self.link.read(Place::Rings(offset), &mut buf).await?;
        Ok(buf)
    }

    /// Fails if a kernel has set the abort flag. Its commands must then not run, however late.
    pub async fn check_not_aborted(&self) -> Result<(), End> {
        if *self.read_rings(Layout::ABORT, 8).await? == [0; 8] { Ok(()) } else { Err(End::Detached) }
    }

    /// Posts a completion word, never ahead of a payload that has been `delivered`.
    pub fn complete(self: &Rc<Self>, completion: Completion, delivered: Option<DataPointer>) {
        let data = match delivered {
            Some(data) if !self.link.orders_writes() => data,
            _ => return self.post(completion),
        };
        if self.deferred.defer(completion, data) {
            let group = self.clone();
            self.reactor.spawn(async move {
                if let Err(down) =
                    group.deferred.drain(&*group.link, |completion| group.post(completion)).await
                {
                    group.end(down.into());
                }
            });
        }
    }

    fn post(&self, completion: Completion) {
        let queue = &self.queues[completion.queue];
        queue.release(completion.slot);
        let word = forebay_queue::completion(completion.sequence, completion.status);
        self.link.post(self.layout.completion(queue.id, completion.slot.into()), word);
    }
}
