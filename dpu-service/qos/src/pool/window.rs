//! The bytes that lower classes have in flight, against a size that the congestion control sets. All reactors share
//! it under an arbiter's lock, and it takes the time as an argument.

use std::time::Duration;

use forebay_reactor::Instant;

use super::arbiter::{Request, Resource};
use super::fair_queue::Pick;
use crate::cost::Amount;

/// So many bytes of staged writes take the room of one other. A cipher needs that many to keep the back end busy,
/// since a write spends most of its time there waiting for its metadata.
const LOOKAHEAD: u64 = 16;
/// A reserved rate that is overdue by this much is served beyond the window.
const OVERDUE: Duration = Duration::from_millis(5);

/// What has become of a window since it was last asked.
pub(crate) struct Usage {
    /// Whether anyone has waited for room.
    pub was_full: bool,
    /// Since when nothing has been in flight, unless something is.
    pub idle_since: Instant,
}

#[derive(Default)]
pub(crate) struct Window {
    /// `None` while no class is protected, and the window is open.
    pub size_bytes: Option<u64>,
    pub closed_until: Instant,
    /// Granted to flows and not given back, in bytes of staged writes.
    granted: u64,
    /// When the last of it came back.
    emptied: Instant,
    was_full: bool,
}

fn room_for(bytes: u64, is_staged: bool) -> u64 {
    if is_staged { bytes } else { bytes * LOOKAHEAD }
}

impl Window {
    pub fn give_back(&mut self, bytes: u64, is_staged: bool, now: Instant) {
        self.granted -= room_for(bytes, is_staged);
        if bytes > 0 && self.granted == 0 {
            self.emptied = now;
        }
    }

    pub fn take_usage(&mut self) -> Usage {
        Usage {
            was_full: std::mem::take(&mut self.was_full),
            idle_since: if self.granted == 0 { self.emptied } else { Instant::NEVER },
        }
    }
}

impl Resource for Window {
    fn ready_at(&mut self, request: Request, pick: &Pick, now: Instant) -> Instant {
        let Some(size_bytes) = self.size_bytes else { return now };
        let wanted = self.granted + room_for(request.need.bytes, request.is_staged);
        let fits = self.granted == 0 || wanted <= room_for(size_bytes, false);
        self.was_full |= !fits;
        let room_at = if fits { self.closed_until } else { Instant::NEVER };
        // Reserved rates that are served beyond the window can keep it full for ever.
        let room_at = if pick.is_starved { now } else { room_at };
        room_at.min(pick.reserved_since.map_or(Instant::NEVER, |since| since + OVERDUE))
    }

    fn take(&mut self, Request { need, is_staged, .. }: Request, _: &Pick, _: Instant) -> (Amount, Duration) {
        self.granted += room_for(need.bytes, is_staged);
        // Only the ratios matter, so any plausible speed will do: a byte a nanosecond.
        (need, Duration::from_nanos(need.bytes))
    }

    fn wants_back(&self, now: Instant) -> bool {
        self.size_bytes.is_some_and(|size| now < self.closed_until || self.granted > room_for(size, false))
    }
}
