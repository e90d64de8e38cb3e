//! Commands that wait in order on one reactor, for a task that lets them pass in batches.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Poll, Waker};

struct Entry<T> {
    want: T,
    waker: Option<Waker>,
}

pub(crate) struct Line<T> {
    /// `None` stands for one that has left. Neither end is ever such a gap.
    entries: RefCell<VecDeque<Option<Entry<T>>>>,
    /// The number of the first entry.
    first: Cell<u64>,
}

impl<T> Default for Line<T> {
    fn default() -> Self {
        Self { entries: RefCell::default(), first: Cell::new(0) }
    }
}

impl<T: Copy> Line<T> {
    pub fn is_empty(&self) -> bool {
        self.entries.borrow().is_empty()
    }

    pub fn join(&self, want: T) -> Ticket<'_, T> {
        let mut entries = self.entries.borrow_mut();
        entries.push_back(Some(Entry { want, waker: None }));
        Ticket { line: self, number: self.first.get() + entries.len() as u64 - 1 }
    }

    pub fn front(&self) -> Option<T> {
        Some(self.entries.borrow().front()?.as_ref()?.want)
    }

    /// Changes whenever the first entry passes or leaves.
    pub fn front_number(&self) -> u64 {
        self.first.get()
    }

    /// Folds the wants from the front, until `add` declines.
    pub fn gather<A: Copy>(&self, start: A, add: impl Fn(A, T) -> Option<A>) -> A {
        let entries = self.entries.borrow();
        let sum = entries.iter().flatten().try_fold(start, |sum, entry| add(sum, entry.want).ok_or(sum));
        sum.unwrap_or_else(|sum| sum)
    }

    pub fn pass_front(&self) {
        self.remove(0).into_iter().for_each(Waker::wake);
    }
}

impl<T> Line<T> {
    fn remove(&self, place: usize) -> Option<Waker> {
        let mut entries = self.entries.borrow_mut();
        let entry = entries[place].take();
        while entries.pop_front_if(|entry| entry.is_none()).is_some() {
            self.first.set(self.first.get() + 1);
        }
        while entries.pop_back_if(|entry| entry.is_none()).is_some() {}
        entry?.waker
    }
}

/// A place in a line. Dropping it leaves the line.
pub(crate) struct Ticket<'a, T> {
    line: &'a Line<T>,
    number: u64,
}

impl<T> Ticket<'_, T> {
    fn place(&self) -> Option<usize> {
        self.number.checked_sub(self.line.first.get()).map(|place| place as usize)
    }

    /// Its place among all that have ever been in the line.
    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn has_passed(&self) -> bool {
        self.place().is_none()
    }

    pub async fn passed(&self) {
        poll_fn(|cx| {
            let Some(place) = self.place() else { return Poll::Ready(()) };
            let mut entries = self.line.entries.borrow_mut();
            match &mut entries[place].as_mut().expect("a ticket has its entry").waker {
                Some(waker) => waker.clone_from(cx.waker()),
                none => *none = Some(cx.waker().clone()),
            }
            Poll::Pending
        })
        .await;
    }
}

impl<T> Drop for Ticket<'_, T> {
    fn drop(&mut self) {
        if let Some(place) = self.place() {
            self.line.remove(place);
        }
    }
}

/// How many of one tenant's commands wait on one reactor, in any line.
#[derive(Default)]
pub(crate) struct Waiting(Cell<u32>);

impl Waiting {
    pub fn any(&self) -> bool {
        self.0.get() > 0
    }

    /// Waits for `ticket`, and is counted meanwhile.
    pub async fn on<T>(&self, ticket: &Ticket<'_, T>) {
        struct Counted<'a>(&'a Cell<u32>);
        impl Drop for Counted<'_> {
            fn drop(&mut self) {
                self.0.set(self.0.get() - 1);
            }
        }
        self.0.set(self.0.get() + 1);
        let _counted = Counted(&self.0);
        ticket.passed().await;
    }
}
