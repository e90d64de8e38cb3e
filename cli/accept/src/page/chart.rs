//! Charts in SVG. The page's style sheet colours them by class.

use maud::{Markup, html};

use crate::units::Unit;

const WIDTH: f64 = 500.0;
const HEIGHT: f64 = 190.0;
/// The edges of the drawing area.
const LEFT: f64 = 66.0;
const RIGHT: f64 = 486.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 166.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    Linear,
    Logarithmic,
}

pub struct Chart {
    shapes: Vec<Markup>,
    /// The horizontal axis runs from 0 to this.
    end: f64,
    scale: Scale,
    low: f64,
    high: f64,
    /// Its limit, if that is near enough to be drawn.
    pub gate: Option<f64>,
}

/// The least of 1, 2 or 5 times a power of ten that cuts `span` into at most `parts`.
fn round_step(span: f64, parts: f64) -> f64 {
    let power = 10f64.powf((span / parts).log10().floor());
    let steps = [1.0, 2.0, 5.0].map(|times| times * power);
    steps.into_iter().find(|step| span <= step * parts).unwrap_or(10.0 * power)
}

/// The marks of an axis that covers `least` to `most`, both above zero.
fn ticks(scale: Scale, least: f64, most: f64) -> Vec<f64> {
    if scale == Scale::Linear {
        let step = round_step(most, 5.0);
        return (0..=(most / step).ceil() as u32).map(|index| f64::from(index) * step).collect();
    }
    let first = least.log10().floor() as i32;
    let last = (most.log10().ceil() as i32).max(first + 1);
    let times: &[f64] = if last - first > 3 { &[1.0] } else { &[1.0, 3.0] };
    let mut all: Vec<_> =
        (first..=last).flat_map(|power| times.iter().map(move |it| it * 10f64.powi(power))).collect();
    all.drain(..all.iter().rposition(|tick| *tick < least).unwrap_or(0));
    all.truncate(all.iter().position(|tick| *tick >= most).unwrap_or(all.len()).max(1) + 1);
    all
}

/// Finer coordinates would only make the page longer.
fn to_tenths(pixels: f64) -> f64 {
    (pixels * 10.0).round() / 10.0
}

impl Chart {
    /// Fits `values`, and the `gate` unless that would flatten them. None if there is nothing to show.
    pub fn new(end: f64, scale: Scale, unit: Unit, values: &[f64], gate: Option<f64>) -> Option<Self> {
        let values = values.iter().copied().filter(|value| *value > 0.0);
        let least = values.clone().reduce(f64::min)?;
        let most = values.reduce(f64::max)?;
        let near = if scale == Scale::Linear { 0.0..=5.0 * most } else { least / 100.0..=100.0 * most };
        let gate = gate.filter(|gate| near.contains(gate));
        let ticks = ticks(scale, least.min(gate.unwrap_or(least)), most.max(gate.unwrap_or(most)));
        let mut chart =
            Self { shapes: Vec::new(), end, scale, low: ticks[0], high: ticks[ticks.len() - 1], gate };
        for tick in ticks {
            chart.line("grid", [(0.0, tick), (end, tick)]);
            chart.text("end", (LEFT - 8.0, chart.y(tick) + 4.0), &unit.show(tick));
        }
        Some(chart)
    }

    fn x(&self, value: f64) -> f64 {
        to_tenths(LEFT + (RIGHT - LEFT) * value / self.end)
    }

    fn y(&self, value: f64) -> f64 {
        let part = match self.scale {
            Scale::Linear => value / self.high,
            Scale::Logarithmic => (value / self.low).ln() / (self.high / self.low).ln(),
        };
        to_tenths(BOTTOM - (BOTTOM - TOP) * part)
    }

    fn text(&mut self, anchor: &str, (x, y): (f64, f64), text: &str) {
        self.shapes.push(html! { text x=(x) y=(to_tenths(y)) text-anchor=(anchor) { (text) } });
    }

    pub fn label(&mut self, x: f64, text: &str) {
        self.text("middle", (self.x(x), BOTTOM + 17.0), text);
    }

    /// Labels the horizontal axis as seconds.
    pub fn label_time(&mut self) {
        let step = round_step(self.end, 7.0);
        for seconds in (0..=(self.end / step) as u32).map(|index| f64::from(index) * step) {
            self.label(seconds, &Unit::Seconds.show(seconds));
        }
    }

    pub fn line(&mut self, class: &str, points: impl IntoIterator<Item = (f64, f64)>) {
        let points: String =
            points.into_iter().map(|(x, y)| format!("{},{} ", self.x(x), self.y(y))).collect();
        self.shapes.push(html! { polyline class=(class) points=(points) {} });
    }

    pub fn dot(&mut self, class: &str, (x, y): (f64, f64)) {
        self.shapes.push(html! { circle class=(class) cx=(self.x(x)) cy=(self.y(y)) r="3.5" {} });
    }

    /// A bar up to `value`, or without one over the whole height.
    pub fn bar(&mut self, class: &str, from: f64, to: f64, value: Option<f64>) {
        let top = self.y(value.unwrap_or(self.high));
        let [width, height] = [(self.x(to) - self.x(from)).max(1.0), BOTTOM - top].map(to_tenths);
        self.shapes
            .push(html! { rect class=(class) x=(self.x(from)) y=(top) width=(width) height=(height) {} });
    }

    pub fn svg(mut self, title: &str) -> Markup {
        if let Some(gate) = self.gate {
            self.line("gate", [(0.0, gate), (self.end, gate)]);
        }
        html! {
            svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label=(title) {
                @for shape in self.shapes { (shape) }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_axis_covers_its_values_with_a_few_marks() {
        let values = [1e-9, 3e-6, 0.001, 0.0042, 1.0, 3.0, 10.0, 999.0, 4e10];
        for scale in [Scale::Linear, Scale::Logarithmic] {
            for (index, least) in values.into_iter().enumerate() {
                for most in &values[index..] {
                    let ticks = ticks(scale, least, *most);
                    let low = ticks[0];
                    let high = ticks[ticks.len() - 1];
                    let covers = low < high && low <= least * 1.001 && most * 0.999 <= high;
                    assert!(covers && ticks.len() <= 22, "{least} to {most}: {ticks:?}");
                }
            }
        }
    }
}
