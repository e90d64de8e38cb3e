//! A semaphore for the tasks of one reactor, which costs less than Tokio's while nobody waits.

use std::cell::Cell;

use forebay_reactor::Op;
use tokio::sync::Semaphore;

/// Hands out permits in order. While nobody waits it is a plain count, with no atomic operation or lock.
pub struct Permits {
    free: Cell<usize>,
    /// While there are any, `queue` holds the permits in place of `free`.
    waiters: Cell<usize>,
    queue: Semaphore,
    is_closed: Cell<bool>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Closed;

impl Permits {
    pub fn new(count: usize) -> Self {
        Self {
            free: Cell::new(count),
            waiters: Cell::new(0),
            queue: Semaphore::new(0),
            is_closed: Cell::new(false),
        }
    }

    /// They stay taken until [`Self::give`]. Taking none never waits.
    pub async fn take(&self, count: usize) -> Result<(), Closed> {
        if self.try_take(count) { Ok(()) } else { Op::new(self.wait(count)).await }
    }

    /// The same if it need not wait, without the cost of a future.
    #[inline]
    pub fn try_take(&self, count: usize) -> bool {
        let left = self.free.get().checked_sub(count).filter(|_| !self.is_closed.get());
        left.inspect(|left| self.free.set(*left)).is_some()
    }

    async fn wait(&self, count: usize) -> Result<(), Closed> {
        self.queue.add_permits(self.free.take());
        self.waiters.update(|waiters| waiters + 1);
        scopeguard::defer! {
            self.waiters.update(|waiters| waiters - 1);
            if self.waiters.get() == 0 {
                self.free.set(self.queue.forget_permits(usize::MAX));
            }
        }
        self.queue.acquire_many(count as u32).await.map_err(|_| Closed)?.forget();
        Ok(())
    }

    #[inline]
    pub fn give(&self, count: usize) {
        match self.waiters.get() {
            0 => self.free.update(|free| free + count),
            _ => self.queue.add_permits(count),
        }
    }

    /// Fails those who wait, even if they have been given their permits, and all who come later.
    pub fn close(&self) {
        self.is_closed.set(true);
        self.queue.close();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_small_request_does_not_overtake_a_large_one() {
        let permits = Permits::new(4);
        assert_eq!(permits.take(3).now_or_never(), Some(Ok(())));
        let mut large = Op::new(permits.take(3));
        let mut small = Op::new(permits.take(1));
        assert_eq!([(&mut large).now_or_never(), (&mut small).now_or_never()], [None, None]);
        permits.give(2);
        assert_eq!([(&mut small).now_or_never(), large.now_or_never()], [None, Some(Ok(()))]);
        permits.give(2);
        assert_eq!(small.now_or_never(), Some(Ok(())));
        assert_eq!(permits.free.get(), 1);
    }

    #[test]
    fn a_waiter_that_leaves_gives_back_what_it_had_gathered() {
        let permits = Permits::new(2);
        assert_eq!(permits.take(3).now_or_never(), None);
        assert_eq!(permits.free.get(), 2);
    }

    #[test]
    fn closing_fails_waiters_and_newcomers_whatever_is_free() {
        let permits = Permits::new(0);
        let mut waiter = Op::new(permits.take(1));
        assert_eq!((&mut waiter).now_or_never(), None);
        permits.give(5);
        permits.close();
        assert_eq!(waiter.now_or_never(), Some(Err(Closed)));
        assert_eq!(permits.take(1).now_or_never(), Some(Err(Closed)));
    }
}
