//! How much a host may be allowed to queue, so that its limits never hold a command until it times out.

use std::time::Duration;

use super::debt::SURCHARGE;
use crate::cost::{Tokens, bucket_rates, time_for};
use crate::terms::Limits;

/// How long it takes to earn `tokens`, with a fifth of each rate going elsewhere: to pay off debt, or to the
/// tenant's rings.
pub(super) fn drain_time(limits: &Limits, tokens: Tokens) -> Duration {
    let times =
        tokens.into_iter().zip(bucket_rates(limits)).filter_map(|(count, rate)| time_for(count, rate));
    times.max().unwrap_or_default() * (SURCHARGE + 1) / SURCHARGE
}

/// What one controller lets its host have outstanding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backlog {
    pub queues: u32,
    pub depth: u32,
    pub transfer_bytes: u32,
}

impl Backlog {
    /// The time in which all of a tenant's controllers must drain.
    pub const DRAIN: Duration = Duration::from_secs(10);

    /// The largest value of a Key Value namespace, and so the transfer size of a controller that has one.
    // limit: key-value.value-bytes
    pub const VALUE_BYTES: u32 = 16 << 20;

    /// How long a full backlog of the slowest kind of command waits for the limits.
    pub fn drain_time(self, limits: &Limits) -> Duration {
        let ops = u64::from(self.queues) * u64::from(self.depth);
        let bytes = ops * u64::from(self.transfer_bytes);
        drain_time(limits, [ops, ops, ops, bytes, bytes, bytes, ops])
    }

    /// Shrinks it by halves until it drains within `time`, or is the least that a host can be held to.
    ///
    /// Linux keeps the depth of its first connection when it reconnects, whatever it is told then. So depth
    /// goes last, and no lower than Linux's default. But a host cannot split a value, so a controller for those keeps its
    /// transfer size, and gets as shallow as it must.
    #[must_use]
    pub fn fitted(mut self, limits: &Limits, time: Duration) -> Self {
        type Step = (fn(&mut Backlog) -> &mut u32, u32);
        const STEPS: [Step; 5] = [
            (|it| &mut it.queues, 8),
            (|it| &mut it.transfer_bytes, 128 << 10),
            (|it| &mut it.queues, 1),
            // NVMe cannot say 4 KiB: that value of MDTS means no limit.
            (|it| &mut it.transfer_bytes, 8 << 10),
            (|it| &mut it.depth, 128),
        ];
        const STEPS_FOR_VALUES: [Step; 2] = [(|it| &mut it.queues, 1), (|it| &mut it.depth, 4)];
        let steps: &[Step] =
            if self.transfer_bytes == Self::VALUE_BYTES { &STEPS_FOR_VALUES } else { &STEPS };
        for &(field, least) in steps {
            while *field(&mut self) > least && self.drain_time(limits) > time {
                let mut smaller = self;
                *field(&mut smaller) /= 2;
                // Shorter transfers are no help against a limit on operations.
                if smaller.drain_time(limits) == self.drain_time(limits) {
                    break;
                }
                self = smaller;
            }
        }
        self
    }
}
