//! Steers the fourth stage: the bytes that lower classes may have in flight at a pool's back ends while a higher class
//! uses them, and the size of their chunks. All reactors share it under a lock, and it takes the time as an argument.
//!
//! It is a delay-based congestion window like TCP's AIMD, but with multiplicative growth (MIMD). The signal of
//! congestion is a *slow* command of the highest class: one that takes much longer than its [`Baseline`].
//!
//! - **Decrease.** A slow command cuts the window by a tenth.
//! - **Increase.** Any other command grows a full window, by so little that cuts and growth cancel where one command
//!   in 200 is slow, beyond those that no window would help. Unlike TCP's, the step is a part of the window, so that
//!   share holds on back ends of any size.
//! - **Slow start.** At first, and after a long run without a slow command, it grows by 3 % at each.
//! - **Probing.** Now and then it closes, so that the baseline is measured anew, as in BBR's ProbeRTT.

use std::time::Duration;

use forebay_reactor::Instant;

use super::baseline::{Baseline, CommandKind};
use super::window::Usage;
use crate::cost::{CHUNK_BYTES, MIN_CHUNK_BYTES};
use crate::terms::Class;

const MIN_BYTES: f64 = CHUNK_BYTES as f64;
const MAX_BYTES: f64 = (1 << 30) as f64;
/// The part of the window that a slow command takes away.
const DECREASE: f64 = 0.1;
/// The part of all commands that may be slow because of lower classes: well clear of the 99th percentile.
const SLOW_SHARE: f64 = 0.005;
/// Commands that are slow even beside the least window are allowed for, up to this part of all.
const MAX_UNAVOIDABLE_SHARE: f64 = 0.05;
/// That part is a moving average over this many commands.
const UNAVOIDABLE_SAMPLES: f64 = 256.0;
/// Beside a larger window it fades over this many, until the window has shrunk and it is measured again.
const UNAVOIDABLE_LIFE: f64 = 8192.0;
/// After this many good commands in a row the limit is far away, and slow start begins again.
const SLOW_START_AFTER: u32 = 750;
const SLOW_START_INCREASE: f64 = 0.03;
/// Where commands are further apart than this, each stands for one in each such span of its gap. Else
/// a nearly idle tenant would take hours to open the window.
const SPARSE: Duration = Duration::from_millis(50);
const MAX_WEIGHT: f64 = 40.0;
/// Such a command grows the window no further than would bring its latency to this part of the bound.
const AIM: f64 = 0.98;
/// How long what lower classes issued before the window applied may still be at the back end.
const SETTLING: Duration = Duration::from_millis(50);
/// A probe lasts for 16 commands, within these bounds.
const MIN_PROBE: Duration = Duration::from_millis(10);
const MAX_PROBE: Duration = Duration::from_millis(100);
/// It ends early with this many samples.
const PROBE_SAMPLES: u32 = 64;
/// Probes take at most one part in this many of the time.
const PROBE_SPACING: u32 = 50;
/// Larger chunks would gain a back end little.
const MAX_CHUNK_BYTES: usize = 128 << 10;
/// About what a reactor ciphers in a second.
const REACTOR_BYTES_PER_SECOND: f64 = 4e9;

/// What lower classes must keep to.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub window_bytes: u64,
    pub chunk_bytes: usize,
    pub closed_until: Instant,
}

#[derive(Default)]
pub(crate) struct CongestionControl {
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
    baselines: Vec<Baseline>,
    /// Whether anyone has waited for room since the window last grew.
    was_full: bool,
    good_streak: u32,
    /// The part of the commands that is slow beside the least window.
    unavoidable_share: f64,
    settled: Instant,
    /// Commands that started before this say nothing of the present size.
    changed: Instant,
    last_observed: Instant,
    probe_start: Instant,
    probe_span: Duration,
    probe_end: Instant,
    probe_samples: u32,
    next_probe: Instant,
}

impl CongestionControl {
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

    pub fn bounds(&self) -> Option<Bounds> {
        self.controller.as_ref().map(|controller| Bounds {
            window_bytes: controller.size_bytes as u64,
            chunk_bytes: controller.chunk_bytes(),
            closed_until: controller.probe_end,
        })
    }

    /// Learns from a command of `class` that the back end had from `started` until `now`.
    pub fn observe(&mut self, class: Class, kind: CommandKind, started: Instant, now: Instant, usage: Usage) {
        let Some(controller) =
            self.controller.as_mut().filter(|it| it.protects == class && it.settled <= started)
        else {
            return;
        };
        let latency = now - started;
        let was_alone = usage.idle_since <= started;
        controller.was_full |= usage.was_full;
        let gap = now - std::mem::replace(&mut controller.last_observed, now);
        // A probe would end before the next command came. Those beside one chunk are the nearest to alone.
        let is_too_sparse = gap > MAX_PROBE / 2 + latency;
        let is_least = controller.is_least();
        let has_measured = controller.baselines.iter().any(Baseline::is_measured);
        let place = controller.place_of(kind);
        let baseline = &mut controller.baselines[place];
        baseline.record(latency, was_alone || (is_too_sparse && is_least));
        let bound = baseline.bound;
        // A guess steers only while there is nothing better, or no probe will replace it.
        let steers = baseline.is_measured() || !has_measured || is_too_sparse;
        if was_alone {
            controller.probe_samples += 1;
            if controller.probe_samples >= PROBE_SAMPLES {
                controller.probe_end = controller.probe_end.min(now);
            }
            return;
        }
        if now < controller.probe_end && controller.probe_samples == 0 {
            // What a cipher holds is still draining.
            controller.probe_end = now.min(controller.probe_start + MAX_PROBE) + controller.probe_span;
            let length = controller.probe_end - controller.probe_start;
            controller.next_probe = controller.probe_start + length * PROBE_SPACING;
        }
        // The margin is for the whole window, which goes out at once when a probe ends.
        if steers && started >= controller.changed.max(controller.probe_end + 2 * bound) {
            controller.adapt(place, latency, gap, now);
        }
        if now >= controller.next_probe && !is_too_sparse {
            let span = (16 * bound).max(2 * gap).clamp(MIN_PROBE, MAX_PROBE);
            controller.probe_start = now;
            controller.probe_span = span;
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

    /// Back ends move more in large calls, but a command may have to wait for a whole one. So a chunk is as large as
    /// the back end and a reactor can each handle in half of the baselines' margins.
    fn chunk_bytes(&self) -> usize {
        let most_bytes = |baseline: &Baseline| {
            let seconds = baseline.margin.as_secs_f64() / 2.0;
            // The back end moves about a window in a round trip.
            let of_back_end = seconds * self.size_bytes / baseline.median.as_secs_f64();
            let of_reactor = (seconds * REACTOR_BYTES_PER_SECOND).max(CHUNK_BYTES as f64);
            of_back_end.min(of_reactor).min(self.size_bytes) as usize
        };
        let most_bytes = self.baselines.iter().filter(|it| it.is_measured()).map(most_bytes).min();
        1 << most_bytes.unwrap_or(CHUNK_BYTES).clamp(MIN_CHUNK_BYTES, MAX_CHUNK_BYTES).ilog2()
    }

    fn is_least(&self) -> bool {
        self.size_bytes < 2.0 * MIN_BYTES
    }

    /// Some back ends answer a few commands late beside any other traffic. Cuts for those would gain nothing.
    fn learn_unavoidable(&mut self, is_slow: bool) {
        let (aim, samples) = match self.is_least() {
            true => (f64::from(u8::from(is_slow)), UNAVOIDABLE_SAMPLES),
            false => (0.0, UNAVOIDABLE_LIFE),
        };
        self.unavoidable_share += (aim - self.unavoidable_share) / samples;
        self.unavoidable_share = self.unavoidable_share.min(MAX_UNAVOIDABLE_SHARE);
    }

    /// That of its baseline.
    fn place_of(&mut self, kind: CommandKind) -> usize {
        self.baselines.iter().position(|it| it.kind == kind).unwrap_or_else(|| {
            self.baselines.push(Baseline::new(kind));
            self.baselines.len() - 1
        })
    }

    /// Follows a command with the baseline at `place`, which completed `gap` after the last.
    fn adapt(&mut self, place: usize, latency: Duration, gap: Duration, now: Instant) {
        let Baseline { bound, slow_share, .. } = self.baselines[place];
        self.learn_unavoidable(latency > bound);
        let growth = if latency > bound {
            self.good_streak = 0;
            self.changed = now;
            -DECREASE
        } else if std::mem::take(&mut self.was_full) {
            // Growth and cuts cancel where just this share of the commands is slow.
            let increase = DECREASE * (SLOW_SHARE + slow_share.max(self.unavoidable_share));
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cost::Direction;

    /// Feeds a control with reads whose latency in microseconds depends on their number, and on the bytes in flight.
    fn steer(micros: impl Fn(u64, u64) -> u64) -> Bounds {
        let mut control = CongestionControl::default();
        let mut now = Instant::ZERO;
        control.protect(Class::Latency, now);
        for number in 0..20_000 {
            let bounds = control.bounds().unwrap();
            let is_alone = number < 2000 || now < bounds.closed_until;
            let started = now;
            now = now + Duration::from_micros(micros(number, if is_alone { 0 } else { bounds.window_bytes }));
            let usage =
                Usage { was_full: !is_alone, idle_since: if is_alone { started } else { Instant::NEVER } };
            control.observe(Class::Latency, CommandKind::new(Direction::Read, 4096), started, now, usage);
        }
        control.bounds().unwrap()
    }

    #[test]
    fn chunks_are_small_on_a_steady_back_end_and_large_on_one_that_varies() {
        // Each moves 2,000 bytes a microsecond.
        let steady = steer(|_, bytes| (bytes / 2000).max(100));
        let varying = steer(|number, bytes| (bytes / 2000).max(if number % 20 == 0 { 100 } else { 50 }));
        assert_eq!((steady.chunk_bytes, varying.chunk_bytes), (MIN_CHUNK_BYTES, MAX_CHUNK_BYTES));
    }

    #[test]
    fn commands_that_are_slow_beside_any_traffic_do_not_keep_the_window_at_its_least() {
        let bounds =
            steer(|number, bytes| if bytes > 0 && number % 50 == 0 { 1000 } else { (bytes / 2000).max(100) });
        assert!((60_000..=260_000).contains(&bounds.window_bytes), "{}", bounds.window_bytes);
    }
}
