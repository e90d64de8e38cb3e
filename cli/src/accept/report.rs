//! The report: its JSON form, its summary for a terminal, and its files.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use time::OffsetDateTime;

use super::gates::{Bounds, Gate};
use super::isolation::Attempt;
use super::mix::Mix;
use super::page;
use super::topology::Topology;
use crate::output;

/// Rises when a field goes or changes its meaning.
const FORMAT: u32 = 1;
const FILES: [&str; 2] = ["report.json", "report.html"];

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
    pub unauthorized_reads: Vec<Attempt>,
    #[serde(flatten)]
    pub topology: Topology,
    #[serde(flatten)]
    pub mix: Mix,
}

/// In RFC 3339.
pub fn now() -> String {
    let now = OffsetDateTime::now_utc();
    format!("{}T{:02}:{:02}:{:02}Z", now.date(), now.hour(), now.minute(), now.second())
}

impl Report {
    pub fn new(
        started: String,
        bounds: &Bounds,
        mix: Mix,
        attempts: Vec<Attempt>,
        topology: Topology,
    ) -> Self {
        let gates = bounds.judge(&mix, &attempts, topology.is_on_gpu());
        let verdict = match gates.iter().any(|gate| gate.held == Some(false)) {
            true => Verdict::Failed,
            false if bounds.is_any_stated() => Verdict::Passed,
            false => Verdict::SpeedNotJudged,
        };
        Self { format: FORMAT, verdict, started, gates, unauthorized_reads: attempts, topology, mix }
    }

    pub fn gate(&self, name: &str) -> &Gate {
        self.gates.iter().find(|gate| gate.name == name).expect("the names are our own")
    }

    pub fn grounds(&self) -> String {
        let count = |held| self.gates.iter().filter(|gate| gate.held == held).count();
        let (held, failed) = (count(Some(true)), count(Some(false)));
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
        faults.chain(reads.map(Attempt::describe))
    }

    pub fn summary(&self, [json, html]: &[PathBuf; 2]) -> Vec<String> {
        let Topology { service, .. } = &self.topology;
        let place = service.loopback.map_or(service.address.clone(), |place| format!("private, {place}"));
        let mut lines = vec![
            format!("kernels    {}", self.topology.of_all(|route| route.lanes_detail.clone())),
            format!("data path  {}", self.topology.of_all(|route| route.path_detail.clone())),
            format!("service    {place}; cores: {}", service.cores),
            format!("latency    {}", self.topology.timing()),
        ];
        lines.extend(output::table(
            ["figure", "measured", "gate", "result"],
            self.gates.iter().map(Gate::cells),
        ));
        lines.push(String::new());
        lines.extend(self.problems());
        let verdict = match self.verdict {
            Verdict::Passed => "passed",
            Verdict::SpeedNotJudged => "no faults; speed not judged",
            Verdict::Failed => "FAILED",
        };
        lines.push(format!("{verdict}: {}", self.grounds()));
        lines.push(format!("the report is in {} and {}", html.display(), json.display()));
        lines
    }
}

/// A folder that takes files, and holds no report that could be lost or taken for this run's.
pub struct Folder(PathBuf);

impl Folder {
    pub fn prepare(path: Option<&Path>, started: &str) -> Result<Self> {
        let path =
            path.map_or_else(|| format!("accept-{}", started.replace(['-', ':'], "")).into(), PathBuf::from);
        let is_new = |name| path.join(name).symlink_metadata().is_err();
        ensure!(
            FILES.into_iter().all(is_new),
            "{path:?} holds a report already; name another folder with --out"
        );
        // It is made only with the report, so that a run that breaks off leaves nothing.
        let nearest = path.ancestors().find(|it| it.symlink_metadata().is_ok());
        tempfile::tempfile_in(nearest.unwrap_or(Path::new(".")))
            .with_context(|| format!("cannot write in {path:?}; name another folder with --out"))?;
        Ok(Self(path))
    }

    pub fn save(&self, report: &Report) -> Result<[PathBuf; 2]> {
        let paths = FILES.map(|name| self.0.join(name));
        for (path, text) in
            paths.iter().zip([serde_json::to_string_pretty(report)? + "\n", page::html(report)])
        {
            fs::create_dir_all(&self.0)
                .and_then(|()| File::create_new(path))
                .and_then(|mut file| file.write_all(text.as_bytes()).and_then(|()| file.sync_all()))
                .with_context(|| format!("cannot write {path:?}"))?;
        }
        Ok(paths)
    }
}
