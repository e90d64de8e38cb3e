//! The gates: what the operator states, and whether each figure meets it.

use std::time::Duration;

use anyhow::ensure;
use forebay_units::{parse_bandwidth, parse_count, parse_duration};
use serde::Serialize;

use crate::isolation::{self, UnauthorizedRead};
use crate::mix::{Mix, Reads};
use crate::units::Unit;

/// Two readers that take turns cannot exceed 1, and side by side they come close to 2.
const LEAST_OVERLAP: f64 = 1.2;

#[derive(Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Gates (a figure without one is only reported)")]
pub struct Thresholds {
    /// The least rate of dataset reads over the whole run, such as 5GB/s
    #[arg(long, value_name = "RATE", value_parser = |text: &str| positive(parse_bandwidth(text)?))]
    min_dataset_rate: Option<u64>,
    /// The most that their p99 latency may be, both during checkpoints and between them
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    max_dataset_p99: Option<Duration>,
    /// The fewest KV fetches a second over the whole run, such as 100k
    #[arg(long, value_name = "COUNT", value_parser = |text: &str| positive(parse_count(text)?))]
    min_kv_rate: Option<u64>,
    /// The most that their p99 latency may be, both during checkpoints and between them
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    max_kv_p99: Option<Duration>,
    /// The longest that any checkpoint may take to be written and flushed
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    max_drain: Option<Duration>,
    /// The longest that any checkpoint may take to be read back and verified
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    max_restore: Option<Duration>,
}

fn positive(rate: u64) -> anyhow::Result<u64> {
    ensure!(rate > 0, "a gate of 0 cannot fail; leave the flag out");
    Ok(rate)
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

#[derive(Serialize)]
pub struct Gate {
    pub name: &'static str,
    pub title: &'static str,
    pub unit: Unit,
    /// None if the run ended too soon, which fails any bound.
    pub measured: Option<f64>,
    pub bound: Option<Bound>,
    /// None without a bound.
    pub held: Option<bool>,
}

impl Gate {
    fn new(name: &'static str, title: &'static str, unit: Unit, measured: Option<f64>) -> Self {
        Self { name, title, unit, measured, bound: None, held: None }
    }

    fn bounded(self, bound: Option<Bound>) -> Self {
        let held = bound.map(|bound| match bound {
            Bound::AtLeast(least) => self.measured.is_some_and(|value| value >= least),
            Bound::AtMost(most) => self.measured.is_some_and(|value| value <= most),
        });
        Self { bound, held, ..self }
    }

    pub fn limit(&self) -> Option<f64> {
        self.bound.map(|(Bound::AtLeast(limit) | Bound::AtMost(limit))| limit)
    }

    /// The title, the figure, the bound and the result.
    pub fn cells(&self) -> [String; 4] {
        let bound = match self.bound {
            Some(Bound::AtLeast(least)) => format!("at least {}", self.unit.show(least)),
            Some(Bound::AtMost(0.0)) => "must be 0".into(),
            Some(Bound::AtMost(most)) => format!("at most {}", self.unit.show(most)),
            None => "-".into(),
        };
        let measured = self.measured.map_or("not measured".into(), |value| self.unit.show(value));
        let result = self.held.map_or("no gate", |held| if held { "held" } else { "FAILED" });
        [self.title.into(), measured, bound, result.into()]
    }
}

impl Thresholds {
    pub(crate) fn judge(&self, mix: &Mix, attempts: &[UnauthorizedRead], on_gpu: bool) -> Vec<Gate> {
        let rate = |name, title, unit, measured, least: Option<u64>| {
            Gate::new(name, title, unit, measured).bounded(least.map(|it| Bound::AtLeast(it as f64)))
        };
        let time = |name, title, measured, most: Option<Duration>| {
            Gate::new(name, title, Unit::Seconds, measured)
                .bounded(most.map(|it| Bound::AtMost(it.as_secs_f64())))
        };
        let never = |name, title, count: Option<usize>| {
            Gate::new(name, title, Unit::Count, count.map(|it| it as f64)).bounded(Some(Bound::AtMost(0.0)))
        };
        let Mix { dataset, kv, checkpoints, .. } = mix;
        let if_sampled = |reads: &Reads, rate| (!reads.samples.is_empty()).then_some(rate);
        let bytes = if_sampled(dataset, dataset.bytes_per_second);
        let fetches = if_sampled(kv, kv.operations_per_second);
        let drain = checkpoints.iter().map(|it| it.drain_seconds).reduce(f64::max);
        let restore = checkpoints.iter().map(|it| it.restore_seconds).reduce(f64::max);
        let mut gates = vec![
            rate("dataset_rate", "Dataset read rate", Unit::BytesPerSecond, bytes, self.min_dataset_rate),
            time("dataset_p99", "Dataset p99 latency", dataset.p99_seconds(), self.max_dataset_p99),
            rate("kv_rate", "KV fetch rate", Unit::OperationsPerSecond, fetches, self.min_kv_rate),
            time("kv_p99", "KV p99 latency", kv.p99_seconds(), self.max_kv_p99),
            time("drain", "Slowest checkpoint drain", drain, self.max_drain),
            time("restore", "Slowest checkpoint restore", restore, self.max_restore),
            never("faults", "Workloads with errors or wrong data", Some(mix.faults.len())),
            never("isolation", "Unauthorized reads not kept out", isolation::failures(attempts)),
        ];
        // A GPU that ran the kernels in turn would show each tenant's latency on an idle service.
        if on_gpu {
            let overlap = Some(dataset.running + kv.running);
            let gate = Gate::new("overlap", "Readers' kernels running at once", Unit::Count, overlap);
            gates.push(gate.bounded(Some(Bound::AtLeast(LEAST_OVERLAP))));
        }
        gates
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::isolation::Outcome;
    use crate::isolation::tests::attempt;
    use crate::latency::Percentiles;
    use crate::mix::Checkpoint;

    fn failed(bounds: &Thresholds, mix: &Mix, on_gpu: bool) -> Vec<&'static str> {
        let gates = bounds.judge(mix, &[attempt("a", Outcome::Refused)], on_gpu).into_iter();
        gates.filter(|gate| gate.held == Some(false)).map(|gate| gate.name).collect()
    }

    #[test]
    fn the_worst_stretch_decides_and_what_was_not_measured_fails() {
        let second = Some(Duration::from_secs(1));
        let bounds = Thresholds {
            max_kv_p99: second,
            max_drain: second,
            max_restore: second,
            ..Thresholds::default()
        };
        let mut mix = Mix::default();
        assert_eq!(failed(&bounds, &mix, false), ["kv_p99", "drain", "restore"]);

        let tail = |p99_seconds| Some(Percentiles { p99_seconds, ..Percentiles::default() });
        let burst = |drain_seconds| Checkpoint { start_seconds: 0.0, drain_seconds, restore_seconds: 1.0 };
        mix.kv.between_checkpoints = tail(0.5);
        mix.checkpoints.push(burst(0.5));
        assert_eq!(failed(&bounds, &mix, false), [""; 0]);

        mix.kv.during_checkpoints = tail(1.5);
        mix.checkpoints.extend([burst(1.5), burst(0.1)]);
        assert_eq!(failed(&bounds, &mix, false), ["kv_p99", "drain"]);
    }

    #[test]
    fn a_gpu_that_runs_the_kernels_in_turn_fails() {
        let mut mix = Mix::default();
        (mix.dataset.running, mix.kv.running) = (0.5, 0.5);
        assert_eq!(failed(&Thresholds::default(), &mix, true), ["overlap"]);
        (mix.dataset.running, mix.kv.running) = (0.9, 0.9);
        assert_eq!(failed(&Thresholds::default(), &mix, true), [""; 0]);
    }
}
