//! The choices of an attachment.

use std::ops::RangeInclusive;
use std::time::Duration;

pub(crate) const DEADLINES: RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_secs(86_400);

/// What runs the kernels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lanes {
    /// The first GPU, or CPU lanes where none can be used.
    #[default]
    Auto,
    /// The GPU with this CUDA ordinal.
    Gpu(u32),
    Cpu,
}

#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) lanes: Lanes,
    pub(crate) queues: u32,
    pub(crate) depth: u32,
    pub(crate) deadline: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self { lanes: Lanes::Auto, queues: 0, depth: 0, deadline: Duration::from_secs(60) }
    }
}

impl Options {
    pub fn lanes(self, lanes: Lanes) -> Self {
        Self { lanes, ..self }
    }

    /// From 1 to 1,024. The default, 0, lets the service fit them to its cores.
    pub fn queues(self, queues: u32) -> Self {
        Self { queues, ..self }
    }

    /// Slots in each queue: a power of two up to 1,024, and at most 65,536 in all queues. The default,
    /// 0, leaves it to the service.
    pub fn depth(self, depth: u32) -> Self {
        Self { depth, ..self }
    }

    /// How long a call waits while the service shows no progress: from 100 ms to a day, 60 s by default.
    /// Being throttled is progress.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }
}
