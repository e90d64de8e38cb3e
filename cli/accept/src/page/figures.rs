//! The page's three kinds of figure: a reader over time, its latency by percentile, and a bar for each checkpoint.

use maud::{Markup, html};

use super::chart::{Chart, Scale};
use crate::gates::Gate;
use crate::latency::Percentiles;
use crate::mix::{Checkpoint, Mix, Reads, Sample};
use crate::units::Unit;

pub const PERCENTILES: [&str; 5] = ["p50", "p90", "p99", "p99.9", "slowest"];

/// A reader's latency during checkpoints, or between them.
pub struct Series {
    class: &'static str,
    pub when: &'static str,
    pub operations: u64,
    /// At each of [`PERCENTILES`].
    pub seconds: [f64; 5],
}

pub fn latency_series(reads: &Reads) -> Vec<Series> {
    let series = |class, when, it: Percentiles| {
        let seconds = [it.p50_seconds, it.p90_seconds, it.p99_seconds, it.p999_seconds, it.max_seconds];
        Series { class, when, operations: it.operations, seconds }
    };
    let between = reads.between_checkpoints.map(|it| series("series", "between checkpoints", it));
    let during = reads.during_checkpoints.map(|it| series("busy", "during checkpoints", it));
    between.into_iter().chain(during).collect()
}

/// The `legend` holds classes, each with its meaning.
fn figure(title: &str, legend: &[(&str, &str)], gate: Option<&Gate>, chart: Option<Chart>) -> Markup {
    let shows_gate = chart.as_ref().is_some_and(|chart| chart.gate.is_some());
    html! {
        figure.card {
            figcaption {
                b { (title) }
                @for (class, meaning) in legend { span { i class=(class) {} (meaning) } }
                @if let Some(gate) = gate.filter(|gate| gate.bound.is_some()) {
                    span { i.gate {} "gate: " (gate.cells()[2]) @if !shows_gate { ", off the chart" } }
                }
            }
            @if let Some(chart) = chart { (chart.svg(title)) } @else { p.note { "Nothing was measured." } }
        }
    }
}

/// One step for each sample, in front of the checkpoints. Latencies get a logarithmic scale.
pub fn timeline(
    title: &str,
    mix: &Mix,
    reads: &Reads,
    gate: &Gate,
    value: impl Fn(&Sample) -> Option<f64>,
) -> Markup {
    let scale = if matches!(gate.unit, Unit::Seconds) { Scale::Logarithmic } else { Scale::Linear };
    let values: Vec<_> = reads.samples.iter().filter_map(&value).collect();
    let mut chart = Chart::new(mix.seconds, scale, gate.unit, &values, gate.limit());
    if let Some(chart) = &mut chart {
        for Checkpoint { start_seconds, drain_seconds, restore_seconds } in &mix.checkpoints {
            let drained = start_seconds + drain_seconds;
            chart.bar("drain band", *start_seconds, drained, None);
            chart.bar("restore band", drained, drained + restore_seconds, None);
        }
        let starts = [0.0].into_iter().chain(reads.samples.iter().map(|it| it.end_seconds));
        let step =
            |(start, it): (f64, &Sample)| value(it).map(|value| [(start, value), (it.end_seconds, value)]);
        chart.line("series", starts.zip(&reads.samples).filter_map(step).flatten());
        chart.label_time();
    }
    figure(title, &[("drain band", "drain"), ("restore band", "restore")], Some(gate), chart)
}

pub fn percentiles(title: &str, all: &[Series]) -> Markup {
    const PLACES: [f64; 5] = [0.5, 1.5, 2.5, 3.5, 4.5];
    let values: Vec<_> = all.iter().flat_map(|it| it.seconds).collect();
    let mut chart = Chart::new(5.0, Scale::Logarithmic, Unit::Seconds, &values, None);
    if let Some(chart) = &mut chart {
        for series in all {
            let points = PLACES.into_iter().zip(series.seconds);
            chart.line(series.class, points.clone());
            points.for_each(|point| chart.dot(series.class, point));
        }
        PLACES.into_iter().zip(PERCENTILES).for_each(|(x, name)| chart.label(x, name));
    }
    figure(title, &all.iter().map(|it| (it.class, it.when)).collect::<Vec<_>>(), None, chart)
}

/// The bars have the gate's name as their class.
pub fn bars(title: &str, mix: &Mix, gate: &Gate, seconds: fn(&Checkpoint) -> f64) -> Markup {
    let values: Vec<_> = mix.checkpoints.iter().map(seconds).collect();
    let half_width = (values.len() as f64 / 16.0).min(0.35);
    let mut chart = Chart::new(values.len() as f64, Scale::Linear, gate.unit, &values, gate.limit());
    if let Some(chart) = &mut chart {
        for (index, seconds) in values.iter().enumerate() {
            let middle = index as f64 + 0.5;
            chart.bar(gate.name, middle - half_width, middle + half_width, Some(*seconds));
            if values.len() <= 5 {
                chart.label(middle, &format!("#{}: {}", index + 1, gate.unit.show(*seconds)));
            } else if index.is_multiple_of(values.len().div_ceil(10)) {
                chart.label(middle, &format!("#{}", index + 1));
            }
        }
    }
    figure(title, &[], Some(gate), chart)
}
