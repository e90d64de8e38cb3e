//! One client's queues as a whole: their placement, their counters and their end. Any thread may use it.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use forebay_queue::Layout;
use forebay_reactor::{Handle, Reactor};
use forebay_volume::Tenant;
use uuid::Uuid;

use crate::link::interface::Link;
use crate::serve::poller::serve;
use crate::state::bindings::Bindings;
use crate::state::end::{End, Ending};
use crate::state::group::{Assignment, QueueGroup};
use crate::state::traffic::{Counters, Traffic};

/// What an attachment must know to serve rings that an earlier one has left.
#[derive(Clone, Debug, Default)]
pub struct Resumption {
    /// The volume that the client means by each NSID that it knows.
    pub bindings: BTreeMap<u32, Uuid>,
}

/// Dropping an attachment detaches it.
pub struct Attachment {
    ending: Ending,
    counters: Vec<Arc<Counters>>,
    bindings: Arc<Bindings>,
}

impl Attachment {
    /// How many reactors get some of the queues.
    pub fn shares(reactors: usize, layout: Layout) -> u32 {
        layout.queues().min(reactors as u32)
    }

    /// Starts serving zeroed rings. `link` is called on each reactor that gets some of the queues.
    pub fn start(
        reactors: &[Handle],
        tenant: &Arc<Tenant>,
        layout: Layout,
        link: impl Fn(&Reactor) -> Rc<dyn Link> + Send + Sync + 'static,
    ) -> Self {
        Self::resume(reactors, tenant, layout, None, link)
    }

    /// Like [`Self::start`], but with a `resumption` the rings may be in use. Their earlier attachment must
    /// have drained, or its process have ended.
    pub fn resume(
        reactors: &[Handle],
        tenant: &Arc<Tenant>,
        layout: Layout,
        resumption: Option<Resumption>,
        link: impl Fn(&Reactor) -> Rc<dyn Link> + Send + Sync + 'static,
    ) -> Self {
        /// Keeps small attachments from all landing on the first reactor.
        static NEXT_REACTOR: AtomicUsize = AtomicUsize::new(0);
        let shares = Self::shares(reactors.len(), layout);
        let first = if shares as usize == reactors.len() {
            0
        } else {
            NEXT_REACTOR.fetch_add(shares as usize, Ordering::Relaxed)
        };
        let link = Arc::new(link);
        let ending = Ending::default();
        let bindings = Arc::<Bindings>::default();
        let resumes = resumption.is_some();
        if let Some(resumption) = &resumption {
            bindings.bind(&resumption.bindings);
        }
        let start = |index: u32| {
            let counters = Arc::new(Counters::default());
            let assignment = Assignment {
                layout,
                // Neighbours, so that one read fetches all of a reactor's doorbells.
                ids: index * layout.queues() / shares..(index + 1) * layout.queues() / shares,
                bindings: bindings.clone(),
                counters: counters.clone(),
                ending: ending.clone(),
                ended: ending.0.subscribe(),
            };
            let tenant = tenant.clone();
            let link = link.clone();
            reactors[(first + index as usize) % reactors.len()].send(move |reactor| {
                let group = QueueGroup::new(reactor, tenant.io(reactor), link(reactor), assignment);
                reactor.spawn(serve(group, resumes));
            });
            counters
        };
        let counters = (0..shares).map(start).collect();
        Self { ending, counters, bindings }
    }

    /// Says which volumes the client has been told of. An NSID keeps the meaning that it was first given, here or
    /// by a command, and its commands fail once it names another volume.
    pub fn bind(&self, uuids: &BTreeMap<u32, Uuid>) {
        self.bindings.bind(uuids);
    }

    pub fn traffic(&self) -> Traffic {
        Counters::sum(&self.counters)
    }

    /// Sets the client's abort flag and takes no more commands. Those that a device has still finish.
    pub fn detach(&self) {
        self.ending.end(End::Detached);
    }

    /// Like [`Self::detach`], but kernels learn nothing of it: what has not succeeded stays in the rings.
    pub fn suspend(&self) {
        self.ending.end(End::Suspended);
    }

    /// Suspends it, and flushes what it has written. So its client can close while no service is there.
    pub fn flush_and_suspend(&self) {
        self.bindings.flushes_at_end.store(true, Ordering::Relaxed);
        self.suspend();
    }

    /// Waits until the attachment has ended and none of its commands is left in the service.
    pub async fn drained(&self) -> End {
        self.ending.0.closed().await;
        self.ending.0.borrow().unwrap_or(End::Detached)
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.detach();
    }
}
