//! The bytes that lower classes may have in flight at a pool's back ends while a higher class uses
//! them. All reactors share it under an arbiter's lock; it takes the time as an argument.
//!
//! The window follows the higher class's latency. It shrinks at each command that takes much longer
//! than such commands do on an otherwise idle back end, and grows so slowly in between that few do.

mod baseline;
mod lease;

use std::time::Duration;

use forebay_reactor::Instant;

use self::baseline::Baseline;
pub(crate) use self::lease::WindowLease;
use crate::arbiter::{Supply, Want};
use crate::fair::Pick;
use crate::share::Amount;
use crate::{Class, SLICE_BYTES};

const MIN_BYTES: f64 = SLICE_BYTES as f64;
const MAX_BYTES: f64 = (1 << 30) as f64;
/// The part of the window that a slow command takes away.
const CUT: f64 = 0.1;
/// The part of all commands that may be slow because of lower classes: well clear of the 99th percentile.
const SLOW_SHARE: f64 = 0.005;
/// After this many good commands in a row the limit is far away, and the window grows by `SPRINT` at each.
const SPRINT_AFTER: u32 = 750;
const SPRINT: f64 = 0.03;
/// Where commands are further apart than this, each stands for one in each such span of its gap. Else
/// a nearly idle tenant would take hours to open the window.
const SPARSE: Duration = Duration::from_millis(50);
const MAX_WEIGHT: f64 = 40.0;
/// Such a command grows the window no further than would bring its latency to this part of the bound.
const AIM: f64 = 0.92;
/// How long what lower classes issued before the window applied may still be at the back end.
const SETTLING: Duration = Duration::from_millis(50);
/// A probe closes the window, to measure the idle back end. It lasts for 16 commands, within these bounds.
const PROBE: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(100));
/// It ends early with this many samples.
const PROBE_SAMPLES: u32 = 64;
/// Probes take at most one part in this many of the time.
const PROBE_SPACING: u32 = 50;
/// A reservation that is overdue by this much is served beyond the window.
const OVERDUE: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(crate) struct Window {
    /// Granted to flows, and not given back.
    out_bytes: u64,
    /// When the last of it came back.
    emptied: Instant,
    control: Option<Control>,
    /// What has been learnt of the two higher classes, for when they are next the highest.
    resting: [Option<Control>; 2],
}

struct Control {
    protects: Class,
    size_bytes: f64,
    baseline: Baseline,
    /// Whether anyone has waited for room since the window last grew.
    was_full: bool,
    good_streak: u32,
    settled: Instant,
    /// Commands that started before this say nothing of the present size.
    changed: Instant,
    last_observed: Instant,
    probe_end: Instant,
    probe_samples: u32,
    next_probe: Instant,
}

impl Window {
    /// Turns to another highest class. Nothing is below bulk, which so opens the window.
    pub fn protect(&mut self, class: Class, now: Instant) {
        if let Some(control) = self.control.take() {
            let place = control.protects as usize;
            self.resting[place] = Some(control);
        }
        self.control = self.resting.get_mut(class as usize).map(|resting| Control {
            settled: now + SETTLING,
            last_observed: now,
            ..resting.take().unwrap_or_else(|| Control::new(class))
        });
    }

    pub fn size_bytes(&self) -> Option<u64> {
        Some(self.control.as_ref()?.size_bytes as u64)
    }

    pub fn give_back(&mut self, bytes: u64, now: Instant) {
        self.out_bytes -= bytes;
        if bytes > 0 && self.out_bytes == 0 {
            self.emptied = now;
        }
    }

    /// Learns from a command of `class` that the back end had from `started` until `now`.
    pub fn observe(&mut self, class: Class, started: Instant, now: Instant) {
        let Some(control) = self.control.as_mut().filter(|it| it.protects == class && it.settled <= started)
        else {
            return;
        };
        let (latency, was_alone) = (now - started, self.out_bytes == 0 && self.emptied <= started);
        let gap = now - std::mem::replace(&mut control.last_observed, now);
        // A probe would end before the next command came. Those beside one slice are the nearest to alone.
        let is_too_sparse = gap > PROBE.1 / 2 + latency;
        let is_least = control.size_bytes < 2.0 * MIN_BYTES;
        control.baseline.record(latency, was_alone || (is_too_sparse && is_least));
        if was_alone {
            control.probe_samples += 1;
            if control.probe_samples >= PROBE_SAMPLES {
                control.probe_end = control.probe_end.min(now);
            }
            return;
        }
        // The margin is for the whole window, which goes out at once when a probe ends.
        if started >= control.changed.max(control.probe_end + 2 * control.baseline.bound()) {
            control.adapt(latency, gap, now);
        }
        if now >= control.next_probe && !is_too_sparse {
            let span = (16 * control.baseline.bound()).max(2 * gap).clamp(PROBE.0, PROBE.1);
            (control.probe_end, control.probe_samples) = (now + span, 0);
            control.next_probe = now + span * PROBE_SPACING;
        }
    }
}

impl Control {
    fn new(protects: Class) -> Self {
        Self {
            protects,
            size_bytes: MIN_BYTES * if protects == Class::Latency { 2.0 } else { 64.0 },
            baseline: Baseline::default(),
            was_full: false,
            good_streak: SPRINT_AFTER,
            settled: Instant::ZERO,
            changed: Instant::ZERO,
            last_observed: Instant::ZERO,
            probe_end: Instant::ZERO,
            probe_samples: 0,
            next_probe: Instant::ZERO,
        }
    }

    /// Follows a command that completed `gap` after the last.
    fn adapt(&mut self, latency: Duration, gap: Duration, now: Instant) {
        let bound = self.baseline.bound();
        let growth = if latency > bound {
            (self.good_streak, self.changed) = (0, now);
            -CUT
        } else if std::mem::take(&mut self.was_full) {
            // Growth and cuts cancel where just this share of the commands is slow.
            let creep = CUT * (SLOW_SHARE + self.baseline.slow_share());
            let step = if self.good_streak >= SPRINT_AFTER { SPRINT } else { creep };
            let weight = gap.div_duration_f64(SPARSE).clamp(1.0, MAX_WEIGHT);
            self.good_streak = self.good_streak.saturating_add(weight as u32);
            (step * weight).min(AIM * bound.div_duration_f64(latency) - 1.0).max(step)
        } else {
            0.0
        };
        self.size_bytes = (self.size_bytes * (1.0 + growth)).clamp(MIN_BYTES, MAX_BYTES);
    }
}

impl Supply for Window {
    fn ready_at(&mut self, want: Want, pick: &Pick, now: Instant) -> Instant {
        let Some(control) = &mut self.control else { return now };
        let fits = self.out_bytes == 0 || (self.out_bytes + want.need.bytes) as f64 <= control.size_bytes;
        control.was_full |= !fits;
        let room_at = if fits { control.probe_end } else { Instant::NEVER };
        // Reservations that are served beyond the window can keep it full for ever.
        let room_at = if pick.is_starved { now } else { room_at };
        room_at.min(pick.reserved_since.map_or(Instant::NEVER, |since| since + OVERDUE))
    }

    fn take(&mut self, Want { need, .. }: Want, _: &Pick, _: Instant) -> (Amount, Duration) {
        self.out_bytes += need.bytes;
        // Only the ratios matter, so any plausible speed will do: a byte a nanosecond.
        (need, Duration::from_nanos(need.bytes))
    }

    fn recalls(&self, now: Instant) -> bool {
        self.control.as_ref().is_some_and(|it| now < it.probe_end || self.out_bytes as f64 > it.size_bytes)
    }
}
