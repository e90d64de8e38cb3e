//! The NVMe/RDMA transport. A connection carries one queue and belongs to one reactor.
//!
//! One task owns a connection's verbs objects. Commands leave it orders and wait for their results, so
//! whatever they ask for in one turn of the reactor is posted together.

mod exposure;
pub(crate) mod host;
mod pair;
pub(crate) mod target;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::task::{Context, Waker};

use forebay_rdma_sys::WorkError;

/// The largest write that may travel with its command to our target. Every entry of a queue pins this
/// much, before its host is known.
// limit: rdma.in-capsule-bytes
pub(crate) const IN_CAPSULE_BYTES: usize = 4096;

/// Why a connection cannot go on.
#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("the peer closed the connection")]
    Closed,
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("{0}")]
    Verbs(#[from] forebay_rdma_sys::Error),
    #[error("an RDMA transfer failed: {0}")]
    Work(#[from] WorkError),
    #[error("the peer sent {0}")]
    Protocol(&'static str),
}

/// What commands ask of their connection's task.
struct Orders<T> {
    waiting: RefCell<VecDeque<T>>,
    task: Cell<Option<Waker>>,
}

impl<T> Orders<T> {
    fn new(capacity: usize) -> Self {
        Self { waiting: RefCell::new(VecDeque::with_capacity(capacity)), task: Cell::new(None) }
    }

    fn push(&self, order: T) {
        self.waiting.borrow_mut().push_back(order);
        self.task.take().into_iter().for_each(Waker::wake);
    }

    /// `None` arranges for the next order to wake the task.
    fn next(&self, cx: &Context<'_>) -> Option<T> {
        let order = self.waiting.borrow_mut().pop_front();
        if order.is_none() {
            self.task.set(Some(cx.waker().clone()));
        }
        order
    }
}
