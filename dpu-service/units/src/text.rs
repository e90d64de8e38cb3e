//! Parses and prints amounts with their units.
//!
//! Arithmetic is exact, and a spelling that has two common meanings is refused.

use std::collections::BTreeSet;
use std::time::Duration;

/// The highest core number that a list may name.
// limit: document.core
const MAX_CORE: usize = 1023;

const BYTE_UNITS: [(&str, u64); 11] = [
    ("PiB", 1 << 50),
    ("PB", 1_000_000_000_000_000),
    ("TiB", 1 << 40),
    ("TB", 1_000_000_000_000),
    ("GiB", 1 << 30),
    ("GB", 1_000_000_000),
    ("MiB", 1 << 20),
    ("MB", 1_000_000),
    ("KiB", 1 << 10),
    ("kB", 1000),
    ("B", 1),
];

const TIME_UNITS: [(&[&str], u64); 6] = [
    (&["h", "hr", "hour", "hours"], 3_600_000_000_000),
    (&["min", "m", "mins", "minute", "minutes"], 60_000_000_000),
    (&["s", "sec", "secs", "second", "seconds"], 1_000_000_000),
    (&["ms", "msec"], 1_000_000),
    (&["us", "µs", "μs", "usec"], 1000),
    (&["ns"], 1),
];

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} {problem}")]
pub struct UnitError {
    text: String,
    problem: String,
}

/// A decimal number, `digits / scale`, and what follows it.
struct Quantity<'a> {
    text: &'a str,
    digits: u128,
    scale: u128,
    unit: &'a str,
}

fn refuse<T>(text: &str, problem: impl Into<String>) -> Result<T, UnitError> {
    Err(UnitError { text: text.chars().take(40).collect(), problem: problem.into() })
}

impl<'a> Quantity<'a> {
    fn split(text: &'a str, example: &str) -> Result<Self, UnitError> {
        let trimmed = text.trim();
        let end = trimmed.find(|c: char| !c.is_ascii_digit() && !"._,".contains(c)).unwrap_or(trimmed.len());
        let number = trimmed[..end].replace('_', "");
        let unit = trimmed[end..].trim_start();
        if number.contains(',') {
            return refuse(text, "is ambiguous: use a point for decimals, and `_` or nothing for thousands");
        }
        let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
        if whole.len() + fraction.len() > 20 {
            return refuse(text, "has too many digits");
        }
        match format!("{whole}{fraction}").parse() {
            Ok(digits) => Ok(Self { text, digits, scale: 10u128.pow(fraction.len() as u32), unit }),
            Err(_) => refuse(text, format!("does not start with a positive number; write it like {example}")),
        }
    }

    fn times(&self, factor: u64, of: &str) -> Result<u64, UnitError> {
        let product = self.digits * u128::from(factor);
        if !product.is_multiple_of(self.scale) {
            return refuse(self.text, format!("is not a whole number of {of}"));
        }
        (product / self.scale).try_into().or_else(|_| refuse(self.text, "is too large"))
    }

    fn byte_factor(&self, unit: &str, per: &str) -> Result<u64, UnitError> {
        if let Some((_, factor)) = BYTE_UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit)) {
            return Ok(*factor);
        }
        match unit.to_ascii_uppercase().as_str() {
            "" | "BYTES" => Ok(1),
            "KI" | "MI" | "GI" | "TI" | "PI" => self.byte_factor(&format!("{unit}B"), per),
            prefix @ ("K" | "M" | "G" | "T" | "P") => refuse(
                self.text,
                format!("is ambiguous: write {prefix}iB{per} for powers of 1024, or {prefix}B{per} for 1000"),
            ),
            _ => {
                refuse(self.text, format!("has an unknown unit; use one like MiB{per}, GiB{per} or GB{per}"))
            }
        }
    }
}

pub(crate) fn parse_integer(text: &str) -> Result<u64, UnitError> {
    text.parse().or_else(|_| refuse(text, "is not a whole number of 0 or more"))
}

/// Bytes, from `4096`, `1.5GiB` or `200 MB`.
pub fn parse_size(text: &str) -> Result<u64, UnitError> {
    let quantity = Quantity::split(text, "1GiB")?;
    quantity.times(quantity.byte_factor(quantity.unit, "")?, "bytes")
}

/// Bytes a second, from `200MB/s` or `1.5 GiB/s`.
pub fn parse_bandwidth(text: &str) -> Result<u64, UnitError> {
    let quantity = Quantity::split(text, "200MB/s")?;
    let unit = without_per_second(quantity.unit);
    let unit = unit.strip_suffix("ps").unwrap_or(unit);
    if unit.ends_with('b') || unit.to_ascii_lowercase().contains("bit") {
        return refuse(text, "may mean bits: give bytes a second with a capital B, as in 200MB/s");
    }
    quantity.times(quantity.byte_factor(unit, "/s")?, "bytes")
}

/// A count, or a count a second, from `20000`, `20k` or `1.5M`.
pub fn parse_count(text: &str) -> Result<u64, UnitError> {
    let quantity = Quantity::split(text, "20000 or 20k")?;
    let unit = without_per_second(quantity.unit);
    let unit = unit.strip_suffix("IOPS").or(unit.strip_suffix("iops")).unwrap_or(unit);
    let factor = match unit.trim_end() {
        "" if quantity.scale == 1000 => return refuse(text, "is ambiguous: leave out the point"),
        "" => 1,
        "k" | "K" => 1000,
        "M" => 1_000_000,
        _ => return refuse(text, "has an unknown unit; use k for thousands or M for millions"),
    };
    quantity.times(factor, "operations")
}

fn without_per_second(unit: &str) -> &str {
    match unit.rsplit_once('/') {
        Some((unit, per)) if ["s", "S", "sec", "second"].contains(&per.trim()) => unit.trim_end(),
        _ => unit,
    }
}

/// A time, from `100ms`, `1.5 s` or `0`.
pub fn parse_duration(text: &str) -> Result<Duration, UnitError> {
    let quantity = Quantity::split(text, "100ms or 5s")?;
    let unit = quantity.unit.to_lowercase();
    match TIME_UNITS.iter().find(|(names, _)| names.contains(&unit.as_str())) {
        Some((_, factor)) => quantity.times(*factor, "nanoseconds").map(Duration::from_nanos),
        None if unit.is_empty() && quantity.digits == 0 => Ok(Duration::ZERO),
        None => refuse(text, "needs one of the units us, ms, s, min and h, as in \"5s\""),
    }
}

/// Core numbers in rising order, from a list such as `0-3,8`.
pub fn parse_cores(text: &str) -> Result<Vec<usize>, UnitError> {
    let mut cores = BTreeSet::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        match (first.trim().parse::<usize>(), last.trim().parse()) {
            (Ok(first), Ok(last)) if first <= last && last <= MAX_CORE => cores.extend(first..=last),
            _ => return refuse(text, format!("is not a list of cores from 0 to {MAX_CORE}, such as 0-3,8")),
        }
    }
    Ok(cores.into_iter().collect())
}

/// The exact size, in the largest unit that divides it.
pub fn format_size(bytes: u64) -> String {
    match BYTE_UNITS.iter().find(|(_, factor)| bytes >= *factor && bytes.is_multiple_of(*factor)) {
        Some((name, factor)) => format!("{}{name}", bytes / factor),
        None => "0B".into(),
    }
}

pub fn format_bandwidth(bytes_per_second: u64) -> String {
    format!("{}/s", format_size(bytes_per_second))
}

/// The exact time, in the largest unit that divides it.
pub fn format_duration(time: Duration) -> String {
    let nanos = u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
    match TIME_UNITS.iter().find(|(_, factor)| nanos >= *factor && nanos.is_multiple_of(*factor)) {
        Some((names, factor)) => format!("{}{}", nanos / factor, names[0]),
        None => "0s".into(),
    }
}
