//! A process's memory and descriptors over time.

use std::{fmt, fs};

use crate::harness::eventually;

/// What the end may have beyond the most of the first half. Pools and queues are made at their first use.
const SPARE_KIB: u64 = 4096;
const SPARE_DESCRIPTORS: usize = 4;

#[derive(Clone, Copy)]
struct Sample {
    /// Resident, less the pages of files.
    memory_kib: u64,
    descriptors: usize,
}

pub struct Footprint {
    name: &'static str,
    pid: u32,
    samples: Vec<Sample>,
}

impl Footprint {
    pub fn of(name: &'static str, pid: u32) -> Self {
        Self { name, pid, samples: Vec::new() }
    }

    fn measure(&self) -> Sample {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid)).unwrap();
        let kib = |line: &str| line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap();
        let lines = status.lines().filter(|line| line.starts_with("RssAnon") || line.starts_with("RssShmem"));
        let descriptors = fs::read_dir(format!("/proc/{}/fd", self.pid)).unwrap().count();
        Sample { memory_kib: lines.map(kib).sum(), descriptors }
    }

    pub fn sample(&mut self) {
        self.samples.push(self.measure());
    }

    pub fn assert_flat(&self) {
        let early = &self.samples[..self.samples.len() / 2];
        let most_kib = early.iter().map(|sample| sample.memory_kib).max().unwrap() + SPARE_KIB;
        let most = early.iter().map(|sample| sample.descriptors).max().unwrap() + SPARE_DESCRIPTORS;
        eventually(&format!("{} is back within {most_kib} KiB and {most} descriptors", self.name), || {
            let now = self.measure();
            (now.memory_kib <= most_kib && now.descriptors <= most).then_some(())
        });
    }
}

/// Up to ten samples, evenly spread.
impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, in KiB and descriptors:", self.name)?;
        let mut shown = self.samples.iter().rev().step_by(self.samples.len().div_ceil(10)).rev();
        shown.try_for_each(|sample| write!(f, " {}/{}", sample.memory_kib, sample.descriptors))
    }
}
