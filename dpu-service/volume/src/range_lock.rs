//! Keeps a write to part of a block, which reads the block first, apart from other writes to that
//! block. All reactors share it.

use std::future::poll_fn;
use std::ops::Range;
use std::task::{Poll, Waker};

use parking_lot::Mutex;

const SHARDS: u64 = 32;
/// Neighbouring stretches of this size belong to different shards, which keeps each lock uncontended.
const STRETCH_SHIFT: u32 = 18;

struct Claim {
    /// The address of the claim's [`Held`], which is pinned for as long as the claim stands.
    owner: usize,
    range: Range<u64>,
    exclusive: bool,
    waker: Option<Waker>,
}

impl Claim {
    fn conflicts_with(&self, other: &Self) -> bool {
        (self.exclusive || other.exclusive)
            && self.range.start < other.range.end
            && other.range.start < self.range.end
    }
}

/// Claims in order of arrival. One is granted when no earlier one conflicts with it, so none starves.
#[derive(Default)]
#[repr(align(64))]
struct Shard(Mutex<Claims>);

#[derive(Default)]
struct Claims {
    list: Vec<Claim>,
    exclusive: usize,
}

#[derive(Default)]
pub(crate) struct RangeLock([Shard; SHARDS as usize]);

struct Held<'a> {
    lock: &'a RangeLock,
    /// A bit for each shard that has our claim.
    shards: u64,
}

impl RangeLock {
    /// Runs `body` while `range` is locked. Only exclusive holders keep others out.
    pub async fn with<T>(&self, range: Range<u64>, exclusive: bool, body: impl AsyncFnOnce() -> T) -> T {
        let stretches = (range.start >> STRETCH_SHIFT)..=((range.end - 1) >> STRETCH_SHIFT);
        let wanted = stretches.take(SHARDS as usize).fold(0, |bits, stretch| bits | 1 << (stretch % SHARDS));
        let mut held = Held { lock: self, shards: 0 };
        let owner = held.address();
        // Everyone takes shards in ascending order, so there is no cycle.
        for index in set_bits(wanted) {
            poll_fn(|cx| {
                let mut claims = self.0[index].0.lock();
                if held.shards & 1 << index == 0 {
                    held.shards |= 1 << index;
                    claims.exclusive += usize::from(exclusive);
                    claims.list.push(Claim { owner, range: range.clone(), exclusive, waker: None });
                }
                if claims.exclusive == 0 {
                    return Poll::Ready(());
                }
                let place = claims.place_of(owner);
                let (earlier, ours) = claims.list.split_at_mut(place);
                let blocked = earlier.iter().any(|claim| claim.conflicts_with(&ours[0]));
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

impl Claims {
    fn place_of(&self, owner: usize) -> usize {
        self.list
            .iter()
            .position(|claim| claim.owner == owner)
            .expect("the claim stands until its owner drops")
    }
}

impl Held<'_> {
    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        for index in set_bits(self.shards) {
            let mut claims = self.lock.0[index].0.lock();
            let place = claims.place_of(self.address());
            let ours = claims.list.remove(place);
            let anyone_waits = claims.exclusive > 0;
            claims.exclusive -= usize::from(ours.exclusive);
            if anyone_waits {
                let freed = claims.list[place..].iter_mut().filter(|claim| claim.conflicts_with(&ours));
                freed.filter_map(|claim| claim.waker.take()).for_each(Waker::wake);
            }
        }
    }
}
