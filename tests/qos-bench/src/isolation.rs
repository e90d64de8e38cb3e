//! A tenant that reads 4 KiB at depth 1, beside one that writes 1 MiB at depth 64 on the same reactors
//! and the same drive.

use std::fmt;
use std::fs::File;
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
/// For a real disk, or the host of a virtual one, to finish what a flush has left it.
const PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
struct Case<'a> {
    name: &'a str,
    ram: Ram,
    /// The fields of both volumes, but for their size.
    volume: &'a str,
    /// The file that holds them, if they are on a real disk.
    file: Option<&'a Path>,
    /// How often the reader is measured alone and then beside the writer. The medians count.
    rounds: usize,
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
            file: None,
            rounds: 1,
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
            let offset = if self.file.is_none() { String::new() } else { format!("offset = {offset_bytes}") };
            tenant(name, &terms, &format!("{}\nsize = {size_bytes}\n{offset}", self.volume))
        };
        table("reader", "latency", 0) + &table("writer", "bulk", size_bytes)
    }

    /// Measures for so many `seconds`, once the disk has finished with what came before.
    fn phase(&self, rig: &Rig, loads: &[(&str, Load)], seconds: u64) -> Result<Vec<Outcome>> {
        if let Some(path) = self.file {
            File::open(path)
                .and_then(|file| file.sync_all())
                .with_context(|| format!("cannot flush {path:?}"))?;
            std::thread::sleep(if self.is_brief { PAUSE / 20 } else { PAUSE });
        }
        rig.measure(loads, Duration::from_secs(if self.is_gate { 2 * seconds } else { seconds }))
    }

    /// Returns the reader's outcomes of the last round, alone and beside the writer.
    fn run(&self, report: &mut Report) -> Result<[Outcome; 2]> {
        let (rig, reader, writer) = (self.start()?, ("reader", READS), ("writer", WRITES));
        let writer_alone = self.phase(&rig, &[writer], 1)?.remove(0);
        rig.service.apply(&self.document(self.has_classes))?;
        let (mut alone, mut beside, mut writes, mut windows) = (vec![], vec![], vec![], vec![]);
        for _ in 0..self.rounds {
            alone.extend(self.phase(&rig, &[reader], 1)?);
            let mut both = self.phase(&rig, &[reader, writer], 2)?;
            writes.push(both.remove(1));
            beside.extend(both);
            windows
                .extend(rig.service.window_bytes()?.filter(|_| self.has_classes).map(|it| (it / KIB) as f64));
        }

        let bound = |bound| if self.is_gate { bound } else { Bound::None };
        let [p50, p99] = [0.5, 0.99].map(|it| {
            [&beside, &alone].map(|rounds| Rounds(rounds.iter().map(|round| round.quantile_us(it)).collect()))
        });
        let detail = format!("p99 {} us, alone {}; p50 {} us, alone {}", p99[0], p99[1], p50[0], p50[1]);
        let (case, ratio) = (format!("{}: reader's p99", self.name), p99[0].median() / p99[1].median());
        report.add(Gate::Isolation, &case, (ratio, "x"), bound(Bound::AtMost(1.5)), detail);
        let rate = |outcome: &Outcome| outcome.iops * MIB as f64 / 1e6;
        let (kept, full) = (Rounds(writes.iter().map(rate).collect()), rate(&writer_alone));
        let (case, mut detail) =
            (format!("{}: writer keeps", self.name), format!("{kept} MB/s of {full:.0}"));
        if !windows.is_empty() {
            detail += &format!("; window at the end {} KiB", Rounds(windows));
        }
        report.add(
            Gate::Isolation,
            &case,
            (100.0 * kept.median() / full, "%"),
            bound(Bound::AtLeast(70.0)),
            detail,
        );
        if self.file.is_some() && self.has_classes {
            report.machine += &format!("; disk: {}", rig.service.status()?.volumes[0].engine);
        }
        Ok([alone, beside].map(|mut rounds| rounds.pop().expect("there is a round")))
    }
}

/// A figure from each round. It shows as their median, and then all of them.
struct Rounds(Vec<f64>);

impl Rounds {
    fn median(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[sorted.len() / 2]
    }
}

impl fmt::Display for Rounds {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:.0}", self.median())?;
        if self.0.len() > 1 { write!(out, " {:.0?}", self.0) } else { Ok(()) }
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
    let file = folder.path().canonicalize()?.join("disk.img");
    let backend = format!("file:{}", text_of(&file)?);
    // A JSON string is a TOML string too.
    let volume = &format!("backend = {}\ncipher = 'none'", serde_json::to_string(&backend)?);
    for (name, has_classes, rounds) in [("real disk", true, 3), ("real disk, classes off", false, 1)] {
        Case { name, ram: Ram::Itself, volume, file: Some(&file), rounds, has_classes, ..modelled }
            .run(report)?;
    }
    Ok(())
}
