//! The figures, and whether each meets its bound.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Gate {
    Limits,
    Shares,
    Isolation,
    Scale,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    /// The figure is only reported.
    None,
    AtMost(f64),
    AtLeast(f64),
    /// Of zero, either way.
    Within(f64),
}

#[derive(Serialize)]
pub struct Row {
    pub gate: Gate,
    pub case: String,
    /// What `value` was worked out from.
    pub detail: String,
    pub value: f64,
    pub unit: &'static str,
    pub bound: Bound,
    pub held: Option<bool>,
}

/// Latencies in microseconds, each after the share of commands that were quicker.
#[derive(Serialize)]
pub struct Tail {
    pub case: String,
    pub points: Vec<(f64, f64)>,
}

#[derive(Serialize)]
pub struct Report {
    pub machine: String,
    pub rows: Vec<Row>,
    pub tails: Vec<Tail>,
}

impl Row {
    fn line(&self) -> String {
        let Self { gate, case, detail, value, unit, bound, held } = self;
        let bound = match bound {
            Bound::None => String::new(),
            Bound::AtMost(most) => format!("<= {most}"),
            Bound::AtLeast(least) => format!(">= {least}"),
            Bound::Within(most) => format!("+- {most}"),
        };
        let (gate, verdict) = (format!("{gate:?}"), held.map_or("", verdict));
        format!("{gate:9}  {case:48} {value:8.2} {unit:2}  {bound:7} {verdict:6}  {detail}\n")
    }
}

fn verdict(held: bool) -> &'static str {
    if held { "held" } else { "MISSED" }
}

impl Report {
    pub fn new(machine: String) -> Self {
        println!("{machine}\n");
        Self { machine, rows: Vec::new(), tails: Vec::new() }
    }

    /// Also prints the row, so that a long run shows its progress.
    pub fn add(
        &mut self,
        gate: Gate,
        case: &str,
        (value, unit): (f64, &'static str),
        bound: Bound,
        detail: String,
    ) {
        let held = match bound {
            Bound::None => None,
            Bound::AtMost(most) => Some(value <= most),
            Bound::AtLeast(least) => Some(value >= least),
            Bound::Within(most) => Some(value.abs() <= most),
        };
        let row = Row { gate, case: case.into(), detail, value, unit, bound, held };
        print!("{}", row.line());
        self.rows.push(row);
    }

    pub fn all_held(&self) -> bool {
        self.rows.iter().all(|row| row.held != Some(false))
    }

    pub fn verdicts(&self) -> String {
        let line = |gate| {
            let held = self.rows.iter().filter(|row| row.gate == gate).filter_map(|row| row.held);
            format!("{gate:?}: {}\n", held.reduce(|all, one| all && one).map_or("not run", verdict))
        };
        [Gate::Limits, Gate::Shares, Gate::Isolation, Gate::Scale].map(line).concat()
    }

    pub fn table(&self) -> String {
        let rows: String = self.rows.iter().map(Row::line).collect();
        format!("{}\n\n{rows}\n{}", self.machine, self.verdicts())
    }
}

/// By how much `found` exceeds `expected`.
pub fn deviation(found: f64, expected: f64) -> (f64, &'static str) {
    ((found / expected - 1.0) * 100.0, "%")
}
