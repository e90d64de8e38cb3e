//! The second stage: a pool's token buckets. All reactors share them under an arbiter's lock.

use std::time::Duration;

use forebay_reactor::Instant;

use super::arbiter::{Request, Resource};
use super::fair_queue::Pick;
use crate::cost::Amount;
use crate::terms::{Class, Rates};
use crate::token_bucket::{BATCH, TokenBucket, nanotokens};

/// Unused capacity that carries over, so that a late timer loses none.
const BURST: Duration = Duration::from_millis(4);
/// How far a reserved rate may draw ahead of the capacity. The latency class may go twice as far.
const ADVANCE: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(crate) struct Capacity {
    pub rates: Rates,
    /// For operations and for bytes.
    buckets: [Option<TokenBucket>; 2],
    /// The service of the last grant outside the latency class. Nobody urgent should sit it out.
    last_service: Duration,
}

impl Capacity {
    /// A changed rate grants no fresh burst.
    pub fn set_rates(&mut self, rates: Rates) {
        for (bucket, rate) in self.buckets.iter_mut().zip([rates.iops, rates.bandwidth]) {
            *bucket = match (*bucket, rate) {
                (Some(old), Some(rate)) => Some(old.with_rate(rate, old.empty_until())),
                _ => rate.map(TokenBucket::new),
            };
        }
        self.rates = rates;
        self.last_service = Duration::ZERO;
    }
}

impl Resource for Capacity {
    fn ready_at(&mut self, _: Request, pick: &Pick, _: Instant) -> Instant {
        let steps = if pick.class == Class::Latency { 2 } else { pick.reserved_since.is_some().into() };
        let empty_until = self.buckets.iter().flatten().map(TokenBucket::empty_until).max();
        empty_until.unwrap_or_default() - (ADVANCE + self.last_service) * steps
    }

    /// Grants a batch: enough for as many commands like the one that waits as fit into [`BATCH`].
    fn take(&mut self, Request { need, held, .. }: Request, pick: &Pick, now: Instant) -> (Amount, Duration) {
        let each = need.time_at(self.rates).unwrap_or(BATCH);
        let count = (BATCH.as_nanos() / each.as_nanos().max(1)).max(1) as u64;
        let amount = Amount {
            ops: (count * need.ops).saturating_sub(held.ops),
            bytes: (count * need.bytes).saturating_sub(held.bytes),
        };
        for (bucket, tokens) in self.buckets.iter_mut().zip([amount.ops, amount.bytes]) {
            if let Some(bucket) = bucket {
                bucket.take(nanotokens(tokens), now, BURST);
            }
        }
        let service = amount.time_at(self.rates).unwrap_or_default();
        if pick.class != Class::Latency {
            self.last_service = service;
        }
        (amount, service)
    }
}
