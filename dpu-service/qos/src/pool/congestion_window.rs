//! The fourth stage: the bytes that lower classes may have in flight at a pool's back ends while a higher class
//! uses them. All reactors share it under an arbiter's lock, and it takes the time as an argument.
//!
//! It is a delay-based congestion window like TCP's AIMD, but with multiplicative growth (MIMD). The signal of
//! congestion is a *slow* command of the highest class: one that takes much longer than its [`Baseline`].
//!
//! - **Decrease.** A slow command cuts the window by a tenth.
//! - **Increase.** Any other command grows a full window, by so little that cuts and growth cancel where one command
//!   in 200 is slow. Unlike TCP's, the step is a part of the window, so that share holds on back ends of any size.
//! - **Slow start.** At first, and after a long run without a slow command, it grows by 3 % at each.
//! - **Probing.** Now and then it closes, so that the baseline is measured anew, as in BBR's ProbeRTT.

use std::time::Duration;

use forebay_reactor::Instant;

use super::arbiter::{Request, Resource};
use super::baseline::Baseline;
use super::fair_queue::Pick;
use crate::cost::{Amount, CHUNK_BYTES};
use crate::terms::Class;

const MIN_BYTES: f64 = CHUNK_BYTES as f64;
const MAX_BYTES: f64 = (1 << 30) as f64;
/// The part of the window that a slow command takes away.
const DECREASE: f64 = 0.1;
/// The part of all commands that may be slow because of lower classes: well clear of the 99th percentile.
const SLOW_SHARE: f64 = 0.005;
/// After this many good commands in a row the limit is far away, and slow start begins again.
const SLOW_START_AFTER: u32 = 750;
const SLOW_START_INCREASE: f64 = 0.03;
/// Where commands are further apart than this, each stands for one in each such span of its gap. Else
/// a nearly idle tenant would take hours to open the window.
const SPARSE: Duration = Duration::from_millis(50);
const MAX_WEIGHT: f64 = 40.0;
/// Such a command grows the window no further than would bring its latency to this part of the bound.
const AIM: f64 = 0.92;
/// How long what lower classes issued before the window applied may still be at the back end.
const SETTLING: Duration = Duration::from_millis(50);
/// A probe lasts for 16 commands, within these bounds.
const MIN_PROBE: Duration = Duration::from_millis(10);
const MAX_PROBE: Duration = Duration::from_millis(100);
/// It ends early with this many samples.
const PROBE_SAMPLES: u32 = 64;
/// Probes take at most one part in this many of the time.
const PROBE_SPACING: u32 = 50;
/// A reserved rate that is overdue by this much is served beyond the window.
const OVERDUE: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(crate) struct CongestionWindow {
    /// Granted to flows, and not given back.
    granted_bytes: u64,
    /// When the last of it came back.
    emptied: Instant,
    /// `None` while no class is protected, and the window is open.
    controller: Option<Controller>,
    /// What has been learnt of the two higher classes, for when they are next the highest.
    dormant: [Option<Controller>; 2],
}

/// Steers the window's size for one class.
#[derive(Default)]
struct Controller {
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

impl CongestionWindow {
    /// Turns to another highest class. Nothing is below bulk, which so opens the window.
    pub fn protect(&mut self, class: Class, now: Instant) {
        if let Some(controller) = self.controller.take() {
            let place = controller.protects as usize;
            self.dormant[place] = Some(controller);
        }
        self.controller = self.dormant.get_mut(class as usize).map(|dormant| Controller {
            settled: now + SETTLING,
            last_observed: now,
            ..dormant.take().unwrap_or_else(|| Controller::new(class))
        });
    }

    pub fn size_bytes(&self) -> Option<u64> {
        Some(self.controller.as_ref()?.size_bytes as u64)
    }

    pub fn give_back(&mut self, bytes: u64, now: Instant) {
        self.granted_bytes -= bytes;
        if bytes > 0 && self.granted_bytes == 0 {
            self.emptied = now;
        }
    }

    /// Learns from a command of `class` that the back end had from `started` until `now`.
    pub fn observe(&mut self, class: Class, started: Instant, now: Instant) {
        let Some(controller) =
            self.controller.as_mut().filter(|it| it.protects == class && it.settled <= started)
        else {
            return;
        };
        let latency = now - started;
        let was_alone = self.granted_bytes == 0 && self.emptied <= started;
        let gap = now - std::mem::replace(&mut controller.last_observed, now);
        // A probe would end before the next command came. Those beside one chunk are the nearest to alone.
        let is_too_sparse = gap > MAX_PROBE / 2 + latency;
        let is_least = controller.size_bytes < 2.0 * MIN_BYTES;
        controller.baseline.record(latency, was_alone || (is_too_sparse && is_least));
        if was_alone {
            controller.probe_samples += 1;
            if controller.probe_samples >= PROBE_SAMPLES {
                controller.probe_end = controller.probe_end.min(now);
            }
            return;
        }
        // The margin is for the whole window, which goes out at once when a probe ends.
        if started >= controller.changed.max(controller.probe_end + 2 * controller.baseline.bound) {
            controller.adapt(latency, gap, now);
        }
        if now >= controller.next_probe && !is_too_sparse {
            let span = (16 * controller.baseline.bound).max(2 * gap).clamp(MIN_PROBE, MAX_PROBE);
            controller.probe_end = now + span;
            controller.probe_samples = 0;
            controller.next_probe = now + span * PROBE_SPACING;
        }
    }
}

impl Controller {
    fn new(protects: Class) -> Self {
        let size_bytes = MIN_BYTES * if protects == Class::Latency { 2.0 } else { 64.0 };
        Self { protects, size_bytes, good_streak: SLOW_START_AFTER, ..Self::default() }
    }

    /// Follows a command that completed `gap` after the last.
    fn adapt(&mut self, latency: Duration, gap: Duration, now: Instant) {
        let bound = self.baseline.bound;
        let growth = if latency > bound {
            self.good_streak = 0;
            self.changed = now;
            -DECREASE
        } else if std::mem::take(&mut self.was_full) {
            // Growth and cuts cancel where just this share of the commands is slow.
            let increase = DECREASE * (SLOW_SHARE + self.baseline.slow_share);
            let step = if self.good_streak >= SLOW_START_AFTER { SLOW_START_INCREASE } else { increase };
            let weight = gap.div_duration_f64(SPARSE).clamp(1.0, MAX_WEIGHT);
            self.good_streak = self.good_streak.saturating_add(weight as u32);
            (step * weight).min(AIM * bound.div_duration_f64(latency) - 1.0).max(step)
        } else {
            0.0
        };
        self.size_bytes = (self.size_bytes * (1.0 + growth)).clamp(MIN_BYTES, MAX_BYTES);
    }
}

impl Resource for CongestionWindow {
    fn ready_at(&mut self, request: Request, pick: &Pick, now: Instant) -> Instant {
        let Some(controller) = &mut self.controller else { return now };
        let fits = self.granted_bytes == 0
            || (self.granted_bytes + request.need.bytes) as f64 <= controller.size_bytes;
        controller.was_full |= !fits;
        let room_at = if fits { controller.probe_end } else { Instant::NEVER };
        // Reserved rates that are served beyond the window can keep it full for ever.
        let room_at = if pick.is_starved { now } else { room_at };
        room_at.min(pick.reserved_since.map_or(Instant::NEVER, |since| since + OVERDUE))
    }

    fn take(&mut self, Request { need, .. }: Request, _: &Pick, _: Instant) -> (Amount, Duration) {
        self.granted_bytes += need.bytes;
        // Only the ratios matter, so any plausible speed will do: a byte a nanosecond.
        (need, Duration::from_nanos(need.bytes))
    }

    fn wants_back(&self, now: Instant) -> bool {
        self.controller
            .as_ref()
            .is_some_and(|it| now < it.probe_end || self.granted_bytes as f64 > it.size_bytes)
    }
}
