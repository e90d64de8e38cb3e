//! The flags and the parsers of values that several commands share.

mod confirmation;
mod control;
mod lanes;

use std::time::Duration;

use anyhow::{Result, ensure};
pub use confirmation::Confirmation;
pub use control::ControlFlags;
use forebay_units::{parse_duration, parse_size};
pub use lanes::{LaneFlags, link_parser};

/// The end of a command's help. The names in `command` are those of the quick start.
pub fn example(command: &str, page: &str) -> String {
    format!("Example: forebay {command}\n\nSee {page}.")
}

pub fn parse_io_size(text: &str) -> Result<u64> {
    let bytes = parse_size(text)?;
    let is_valid = bytes.is_multiple_of(512) && (512..=1 << 20).contains(&bytes);
    ensure!(is_valid, "it must be a multiple of 512 up to 1MiB");
    Ok(bytes)
}

pub fn parse_run_time(text: &str) -> Result<Duration> {
    let time = parse_duration(text)?;
    // limit: load.time
    let allowed = Duration::from_millis(1)..=Duration::from_secs(3600);
    ensure!(allowed.contains(&time), "it must be from 1ms to an hour");
    Ok(time)
}
