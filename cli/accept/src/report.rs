//! The report and its verdict. Its fields are those of `report.json`.

use serde::Serialize;

use crate::gates::{Gate, Thresholds};
use crate::isolation::UnauthorizedRead;
use crate::mix::Mix;
use crate::topology::Topology;

/// Rises when a field goes or changes its meaning.
pub const FORMAT: u32 = 1;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Passed,
    /// Every gate held, but none was on speed.
    SpeedNotJudged,
    Failed,
}

#[derive(Serialize)]
pub struct Report {
    pub format: u32,
    pub verdict: Verdict,
    pub started: String,
    pub gates: Vec<Gate>,
    pub unauthorized_reads: Vec<UnauthorizedRead>,
    #[serde(flatten)]
    pub topology: Topology,
    #[serde(flatten)]
    pub mix: Mix,
}

impl Verdict {
    pub(crate) fn of(gates: &[Gate], thresholds: &Thresholds) -> Self {
        match gates.iter().any(|gate| gate.held == Some(false)) {
            true => Self::Failed,
            false if *thresholds == Thresholds::default() => Self::SpeedNotJudged,
            false => Self::Passed,
        }
    }
}

impl Report {
    pub fn gate(&self, name: &str) -> &Gate {
        self.gates.iter().find(|gate| gate.name == name).expect("the names are our own")
    }

    /// How many gates held or failed, in words.
    pub fn grounds(&self) -> String {
        let count = |held| self.gates.iter().filter(|gate| gate.held == held).count();
        let held = count(Some(true));
        let failed = count(Some(false));
        let ungated = match count(None) {
            0 => String::new(),
            1 => "; 1 figure has no gate".into(),
            count => format!("; {count} figures have no gate"),
        };
        match failed {
            0 => format!("{held} of {held} gates held{ungated}"),
            _ => format!("{failed} of {} gates failed{ungated}", held + failed),
        }
    }

    /// The faults, and the unauthorized reads that were not kept out or not tried.
    pub fn problems(&self) -> impl Iterator<Item = String> {
        let faults = self.mix.faults.iter().map(|it| format!("{}: {}", it.workload.title(), it.message));
        let reads = self.unauthorized_reads.iter().filter(|it| it.held() != Some(true));
        faults.chain(reads.map(UnauthorizedRead::describe))
    }
}
