//! A tenant that reads 4 KiB at depth 1, beside one that writes 1 MiB at depth 64 on the same reactors
//! and the same drive.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use forebay_backends::{File, FileOptions, Slice};
use forebay_block::Device;
use forebay_cipher::{Gcm, GcmOptions, Key, Role};
use forebay_doubles::drive::Drive;
use forebay_qos::{Class, Rates, Share};
use forebay_volume::Direction;

use crate::client::Load;
use crate::report::{Bound, Gate, Report, Tail};
use crate::rig::{KIB, MIB, Outcome, Rig};

const READS: Load = Load::reads(4 * KIB, 1, 1);
/// A queue on each reactor, so that the reader's is never its own.
const WRITES: Load =
    Load { direction: Direction::Write, len_bytes: MIB, queues: REACTORS, depth: 64 / REACTORS };
const REACTORS: u32 = 2;
const VOLUME_BYTES: u64 = 512 * MIB;

struct Case<'a> {
    name: &'a str,
    classes: [Class; 2],
    is_gate: bool,
}

impl<'a> Case<'a> {
    fn with_classes(name: &'a str) -> Self {
        Self { name, classes: [Class::Latency, Class::Bulk], is_gate: false }
    }

    fn without_classes(name: &'a str) -> Self {
        Self { name, classes: [Class::Standard; 2], is_gate: false }
    }

    /// Returns the reader's outcomes, alone and beside the writer.
    fn run(
        &self,
        report: &mut Report,
        rig: &mut Rig,
        devices: &[Arc<dyn Device>; 2],
    ) -> Result<[Outcome; 2]> {
        rig.pool = Arc::default();
        let [reader, writer] = [0, 1].map(|index| {
            rig.tenant(
                &devices[index],
                Rates::default(),
                Share { class: self.classes[index], ..Share::default() },
            )
        });
        let seconds = |count: u64| Duration::from_secs(if self.is_gate { 2 * count } else { count });
        // The writer goes first, or the reader would still count as present.
        let writer_alone = rig.measure(&[(&writer, WRITES)], seconds(1))?.remove(0);
        let alone = rig.measure(&[(&reader, READS)], seconds(1))?.remove(0);
        let mut both = rig.measure(&[(&reader, READS), (&writer, WRITES)], seconds(3))?;
        let (writes, beside) = (both.remove(1), both.remove(0));

        let bound = |bound| if self.is_gate { bound } else { Bound::None };
        let [p50, p99] = [0.5, 0.99].map(|it| [&beside, &alone].map(|outcome| outcome.quantile_us(it)));
        let detail =
            format!("p99 {:.0} us, alone {:.0}; p50 {:.0} us, alone {:.0}", p99[0], p99[1], p50[0], p50[1]);
        let case = format!("{}: reader's p99", self.name);
        report.add(Gate::Isolation, &case, (p99[0] / p99[1], "x"), bound(Bound::AtMost(1.5)), detail);
        let [kept, full] = [writes, writer_alone].map(|outcome| outcome.iops * MIB as f64 / 1e6);
        let (case, detail) = (format!("{}: writer keeps", self.name), format!("{kept:.0} MB/s of {full:.0}"));
        report.add(Gate::Isolation, &case, (100.0 * kept / full, "%"), bound(Bound::AtLeast(70.0)), detail);
        Ok([alone, beside])
    }
}

fn tail(case: &str, outcome: &Outcome) -> Tail {
    let quantiles = (0..=60).map(|step| 1.0 - 10f64.powf(f64::from(step) / -20.0));
    let points = quantiles.map(|quantile| (quantile, outcome.quantile_us(quantile)));
    Tail { case: case.into(), points: points.filter(|point| point.1.is_finite()).collect() }
}

fn drive() -> Arc<Drive> {
    Drive::new(2_000_000_000, Duration::from_micros(100))
}

fn hollow_pair() -> [Arc<dyn Device>; 2] {
    let drive = drive();
    [(); 2].map(|()| drive.hollow(VOLUME_BYTES))
}

pub fn gate(report: &mut Report) -> Result<()> {
    let mut rig = Rig::start(REACTORS as usize, Rates::default())?;
    let case = Case { is_gate: true, ..Case::with_classes("modelled drive") };
    let [alone, beside] = case.run(report, &mut rig, &hollow_pair())?;
    report.tails.extend([tail("alone", &alone), tail("beside bulk", &beside)]);
    Ok(())
}

pub fn variants(report: &mut Report, disk: &Path) -> Result<()> {
    let mut rig = Rig::start(REACTORS as usize, Rates::default())?;
    let [_, beside] = Case::without_classes("classes off").run(report, &mut rig, &hollow_pair())?;
    report.tails.push(tail("classes off", &beside));

    let drive = drive();
    let encrypted = [encrypted(&rig, &drive)?, encrypted(&rig, &drive)?];
    let [_, beside] = Case::with_classes("GCM").run(report, &mut rig, &encrypted)?;
    report.tails.push(tail("beside bulk, GCM", &beside));

    let folder = tempfile::tempdir_in(disk).with_context(|| format!("cannot make a folder in {disk:?}"))?;
    let options = FileOptions { create_bytes: Some(2 * VOLUME_BYTES), ..FileOptions::default() };
    let file = rig.fill(File::open(&folder.path().join("disk.img"), &options)?)?;
    report.machine += &format!("; disk: {}", file.report().engine);
    let half = |index| Slice::new(file.clone(), index * VOLUME_BYTES, Some(VOLUME_BYTES));
    let halves: [Arc<dyn Device>; 2] = [half(0)?, half(1)?];
    for case in [Case::with_classes("real disk"), Case::without_classes("real disk, classes off")] {
        case.run(report, &mut rig, &halves)?;
    }
    Ok(())
}

/// A GCM volume on `drive`, written all over.
fn encrypted(rig: &Rig, drive: &Arc<Drive>) -> Result<Arc<dyn Device>> {
    let device = drive.over(rig.ram(VOLUME_BYTES)?);
    let volume = rig.threads.block_on(|reactor| async move {
        let key = Key::generate();
        Gcm::format(&reactor, &device, &key, uuid::Uuid::new_v4(), None).await?;
        Gcm::open(&reactor, device, &key, &GcmOptions::new(Role::Writer("benchmark".into()))).await
    })?;
    rig.fill(volume)
}
