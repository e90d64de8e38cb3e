//! Keeps the read-modify-write of a partial block apart from other writes to that block. All reactors share it.

use std::future::poll_fn;
use std::ops::Range;
use std::task::{Poll, Waker};

use crossbeam::utils::CachePadded;
use parking_lot::Mutex;

const SHARDS: u64 = 32;
/// Neighbouring stretches of this size belong to different shards, which keeps each lock uncontended.
const STRETCH_SHIFT: u32 = 18;

struct LockRequest {
    /// The address of the request's [`RangeGuard`], which is pinned for as long as the request stands.
    owner: usize,
    range: Range<u64>,
    exclusive: bool,
    waker: Option<Waker>,
}

impl LockRequest {
    fn conflicts_with(&self, other: &Self) -> bool {
        (self.exclusive || other.exclusive)
            && self.range.start < other.range.end
            && other.range.start < self.range.end
    }
}

/// Requests in order of arrival. One is granted when no earlier one conflicts with it, so none starves.
#[derive(Default)]
struct Requests {
    list: Vec<LockRequest>,
    exclusive: usize,
}

#[derive(Default)]
pub(crate) struct RangeLock([CachePadded<Mutex<Requests>>; SHARDS as usize]);

struct RangeGuard<'a> {
    lock: &'a RangeLock,
    /// A bit for each shard that has our request.
    shards: u64,
}

impl RangeLock {
    /// Runs `body` while `range` is locked. Only exclusive holders keep others out.
    pub async fn with<T>(&self, range: Range<u64>, exclusive: bool, body: impl AsyncFnOnce() -> T) -> T {
        let stretches = (range.start >> STRETCH_SHIFT)..=((range.end - 1) >> STRETCH_SHIFT);
        let wanted = stretches.take(SHARDS as usize).fold(0, |bits, stretch| bits | 1 << (stretch % SHARDS));
        let mut guard = RangeGuard { lock: self, shards: 0 };
        let owner = guard.address();
        // Everyone takes shards in ascending order, so there is no cycle.
        for index in set_bits(wanted) {
            poll_fn(|cx| {
                let mut requests = self.0[index].lock();
                if guard.shards & 1 << index == 0 {
                    guard.shards |= 1 << index;
                    requests.exclusive += usize::from(exclusive);
                    requests.list.push(LockRequest { owner, range: range.clone(), exclusive, waker: None });
                }
                if requests.exclusive == 0 {
                    return Poll::Ready(());
                }
                let place = requests.place_of(owner);
                let (earlier, ours) = requests.list.split_at_mut(place);
                let blocked = earlier.iter().any(|request| request.conflicts_with(&ours[0]));
                ours[0].waker = blocked.then(|| cx.waker().clone());
                if blocked { Poll::Pending } else { Poll::Ready(()) }
            })
            .await;
        }
        body().await
    }
}

fn set_bits(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(lowest)
    })
}

impl Requests {
    fn place_of(&self, owner: usize) -> usize {
        self.list
            .iter()
            .position(|request| request.owner == owner)
            .expect("the request stands until its owner drops")
    }
}

impl RangeGuard<'_> {
    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl Drop for RangeGuard<'_> {
    fn drop(&mut self) {
        for index in set_bits(self.shards) {
            let mut requests = self.lock.0[index].lock();
            let place = requests.place_of(self.address());
            let ours = requests.list.remove(place);
            let anyone_waits = requests.exclusive > 0;
            requests.exclusive -= usize::from(ours.exclusive);
            if anyone_waits {
                let freed = requests.list[place..].iter_mut().filter(|request| request.conflicts_with(&ours));
                freed.filter_map(|request| request.waker.take()).for_each(Waker::wake);
            }
        }
    }
}
