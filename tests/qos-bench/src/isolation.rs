//! A tenant that reads 4 KiB at depth 1, beside one that writes 1 MiB at depth 64 on the same reactors
//! and the same drive.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use forebay_cipher::Key;

use crate::client::Load;
use crate::report::{Bound, Gate, Report, Tail};
use crate::rig::{KIB, MIB, Outcome, Rig, tenant};
use crate::service::{Ram, text_of};

const READS: Load = Load::reads(4 * KIB, 1, 1);
/// A queue on each reactor, so that the reader's is never its own.
const WRITES: Load = Load::writes(MIB, REACTORS, 64 / REACTORS);
const REACTORS: u32 = 2;
const PLAIN: &str = "backend = 'ram:'\ncipher = 'none'";

#[derive(Clone, Copy)]
struct Case<'a> {
    name: &'a str,
    ram: Ram,
    /// The fields of both volumes, but for their size.
    volume: &'a str,
    has_classes: bool,
    is_gate: bool,
    is_brief: bool,
}

impl Case<'_> {
    fn modelled(is_brief: bool) -> Self {
        Self {
            name: "modelled drive",
            ram: Ram::HollowDrive,
            volume: PLAIN,
            has_classes: true,
            is_gate: false,
            is_brief,
        }
    }

    /// A service of its own, with both volumes written all over. It has no classes yet, so the writer
    /// runs alone as it would with no scheduler.
    fn start(&self) -> Result<Rig> {
        let rig = Rig::start(REACTORS as usize, self.ram, self.is_brief)?;
        Key::generate().write_new_file(&rig.service.folder.path().join("volume.key"))?;
        rig.service.apply(&self.document(false))?;
        ["reader", "writer"].into_iter().try_for_each(|tenant| rig.fill(tenant))?;
        Ok(rig)
    }

    /// The volumes share the drive, or are the two halves of a file.
    fn document(&self, has_classes: bool) -> String {
        let size_bytes = if self.is_brief { 16 * MIB } else { 512 * MIB };
        let table = |name, class, offset_bytes: u64| {
            let terms = if has_classes { format!("class = '{class}'") } else { String::new() };
            let offset = if self.volume.contains("'ram:'") {
                String::new()
            } else {
                format!("offset = {offset_bytes}")
            };
            tenant(name, &terms, &format!("{}\nsize = {size_bytes}\n{offset}", self.volume))
        };
        table("reader", "latency", 0) + &table("writer", "bulk", size_bytes)
    }

    /// Returns the reader's outcomes, alone and beside the writer.
    fn run(&self, report: &mut Report) -> Result<[Outcome; 2]> {
        let (rig, reader, writer) = (self.start()?, "reader", "writer");
        let seconds = |count: u64| Duration::from_secs(if self.is_gate { 2 * count } else { count });
        let writer_alone = rig.measure(&[(writer, WRITES)], seconds(1))?.remove(0);
        rig.service.apply(&self.document(self.has_classes))?;
        let alone = rig.measure(&[(reader, READS)], seconds(1))?.remove(0);
        let mut both = rig.measure(&[(reader, READS), (writer, WRITES)], seconds(2))?;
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
        if let (Ram::Itself, true) = (self.ram, self.has_classes) {
            report.machine += &format!("; disk: {}", rig.service.status()?.volumes[0].engine);
        }
        Ok([alone, beside])
    }
}

fn tail(case: &str, outcome: &Outcome) -> Tail {
    let quantiles = (0..=60).map(|step| 1.0 - 10f64.powf(f64::from(step) / -20.0));
    let points = quantiles.map(|quantile| (quantile, outcome.quantile_us(quantile)));
    Tail { case: case.into(), points: points.filter(|point| point.1.is_finite()).collect() }
}

pub fn gate(report: &mut Report, is_brief: bool) -> Result<()> {
    let [alone, beside] = Case { is_gate: true, ..Case::modelled(is_brief) }.run(report)?;
    report.tails.extend([tail("alone", &alone), tail("beside bulk", &beside)]);
    Ok(())
}

pub fn variants(report: &mut Report, disk: &Path, is_brief: bool) -> Result<()> {
    let modelled = Case::modelled(is_brief);
    let [_, beside] = Case { name: "classes off", has_classes: false, ..modelled }.run(report)?;
    report.tails.push(tail("classes off", &beside));

    let volume = "backend = 'ram:'\nkey = 'file:volume.key'";
    let [_, beside] = Case { name: "GCM", ram: Ram::Drive, volume, ..modelled }.run(report)?;
    report.tails.push(tail("beside bulk, GCM", &beside));

    let folder = tempfile::tempdir_in(disk).with_context(|| format!("cannot make a folder in {disk:?}"))?;
    let backend = format!("file:{}", text_of(&folder.path().canonicalize()?.join("disk.img"))?);
    // A JSON string is a TOML string too.
    let volume = &format!("backend = {}\ncipher = 'none'", serde_json::to_string(&backend)?);
    for (name, has_classes) in [("real disk", true), ("real disk, classes off", false)] {
        Case { name, ram: Ram::Itself, volume, has_classes, ..modelled }.run(report)?;
    }
    Ok(())
}
