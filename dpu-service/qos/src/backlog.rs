//! How much a host may be allowed to queue, so that its limits never hold a command until it times out.

use std::time::Duration;

use crate::share::Amount;
use crate::{Limits, Rates};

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

    /// How long a full backlog of the slowest kind of command takes, even while debt is being paid off.
    pub fn drain_time(self, limits: &Limits) -> Duration {
        let iops = [limits.iops, limits.read_iops, limits.write_iops, limits.metadata_ops];
        let bandwidth = [limits.bandwidth, limits.read_bandwidth, limits.write_bandwidth];
        let slowest = Rates {
            iops: iops.into_iter().flatten().min(),
            bandwidth: bandwidth.into_iter().flatten().min(),
        };
        let ops = u64::from(self.queues) * u64::from(self.depth);
        let amount = Amount { ops, bytes: ops * u64::from(self.transfer_bytes) };
        slowest.span_of(amount).unwrap_or_default() * 5 / 4
    }

    /// Shrinks it by halves until `controllers` of its kind drain in time, or it is the least that works.
    ///
    /// Depth goes last, since Linux keeps the depth of its first connection when it reconnects.
    #[must_use]
    pub fn fitted(mut self, limits: &Limits, controllers: u32) -> Self {
        type Step = (fn(&mut Backlog) -> &mut u32, u32);
        const STEPS: [Step; 6] = [
            (|it| &mut it.queues, 8),
            (|it| &mut it.depth, 128),
            (|it| &mut it.transfer_bytes, 128 << 10),
            (|it| &mut it.queues, 1),
            // NVMe cannot say 4 KiB: that value of MDTS means no limit.
            (|it| &mut it.transfer_bytes, 8 << 10),
            (|it| &mut it.depth, 4),
        ];
        for (field, least) in STEPS {
            while *field(&mut self) > least && self.drain_time(limits) > Self::DRAIN / controllers.max(1) {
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
