//! The steps of the test, in their order.

use std::path::PathBuf;
use std::time::Duration;

use forebay_admin::Control;
use forebay_load::OnStep;
use time::OffsetDateTime;

use crate::error::Result;
use crate::folder::Folder;
use crate::gates::Thresholds;
use crate::isolation::{self, UnauthorizedRead};
use crate::mix;
use crate::report::{FORMAT, Report, Verdict};
use crate::topology::Topology;
use crate::workload::{Plan, Workload};

pub struct Test<'a> {
    control: &'a Control,
    thresholds: &'a Thresholds,
    /// In RFC 3339.
    started: String,
    workloads: [Workload; 3],
    topology: Topology,
    folder: Folder,
    unauthorized_reads: Vec<UnauthorizedRead>,
}

impl<'a> Test<'a> {
    /// Attaches, and tries the unauthorized reads. Whatever can be refused is refused before the first write.
    pub fn start(control: &'a Control, plan: &Plan, thresholds: &'a Thresholds) -> Result<Self> {
        let now = OffsetDateTime::now_utc();
        let started = format!("{}T{:02}:{:02}:{:02}Z", now.date(), now.hour(), now.minute(), now.second());
        let workloads = Workload::attach_all(control, plan)?;
        let planned_reads = isolation::plan(control, &workloads)?;
        let topology = Topology::survey(control, plan, &workloads)?;
        let folder = Folder::prepare(plan.out, &started)?;
        for name in plan.volumes {
            forebay_load::erase_scratch_store(control, Some(&control.volume(name)?.tenant), name)?;
        }
        workloads.iter().try_for_each(Workload::write_mark)?;
        let unauthorized_reads = planned_reads.iter().map(|it| it.send(control)).collect::<Result<_>>()?;
        Ok(Self { control, thresholds, started, workloads, topology, folder, unauthorized_reads })
    }

    /// What [`Self::fill`] writes.
    pub fn span_bytes(&self) -> u64 {
        self.workloads.iter().map(|it| it.load.span_bytes()).sum()
    }

    pub fn fill(&mut self, on_step: OnStep) -> Result<()> {
        for workload in &mut self.workloads {
            workload.confirm_scratch()?;
            workload.load.fill(on_step)?;
        }
        Ok(())
    }

    /// Runs the mix on the filled volumes, and saves the report. Also gives the paths of its two files.
    pub fn run(mut self, time: Duration, checkpoints: u32) -> Result<(Report, [PathBuf; 2])> {
        let before = self.workloads.iter().map(|it| it.byte_counts(self.control));
        let before = before.collect::<Result<Vec<_>>>()?;
        let mut mix = mix::run(&mut self.workloads, time, checkpoints);
        for (index, workload) in self.workloads.iter().enumerate() {
            let route = &mut self.topology.workloads[index];
            let after = workload.byte_counts(self.control);
            mix.note_fault(workload.kind, after.and_then(|after| route.count(&before[index], &after)));
        }
        let gates = self.thresholds.judge(&mix, &self.unauthorized_reads, self.topology.is_on_gpu());
        let verdict = Verdict::of(&gates, self.thresholds);
        let Self { started, unauthorized_reads, topology, .. } = self;
        let report = Report { format: FORMAT, verdict, started, gates, unauthorized_reads, topology, mix };
        self.folder.save(&report).map(|files| (report, files))
    }
}
