//! An attachment's counters. Each reactor keeps its own, and any thread may sum them.

use forebay_queue::STAGING_REGION;
use forebay_volume::{Counter, Shards};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic<T = u64> {
    /// Commands that have completed, with any status.
    pub commands: T,
    /// Payloads that went to or came from registered buffers, and staging memory.
    pub direct_bytes: T,
    pub staged_bytes: T,
}

/// One reactor's share of [`Traffic`]. Only that reactor writes it.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Counters(Traffic<Counter>);

impl Counters {
    /// Counts a command, and its payload in `region`.
    pub fn count(&self, region: u32, payload_bytes: u64) {
        self.0.commands.add(1);
        let bytes = if region == STAGING_REGION { &self.0.staged_bytes } else { &self.0.direct_bytes };
        bytes.add(payload_bytes);
    }

    pub fn sum(shards: &Shards<Self>) -> Traffic {
        Traffic {
            commands: shards.sum(|it| &it.0.commands),
            direct_bytes: shards.sum(|it| &it.0.direct_bytes),
            staged_bytes: shards.sum(|it| &it.0.staged_bytes),
        }
    }
}
