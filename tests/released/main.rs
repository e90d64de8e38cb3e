//! What each release stored and offered, against the present code. docs/formats.md#two-promises says why, and
//! docs/contributing.md#releases how. A failure here is mended in the code, never in a release's folder.

mod interfaces;
mod stored;

use forebay_harness::{self as harness, prefix};

#[path = "0.1"]
mod v0_1 {
    mod program;
}

use std::path::PathBuf;

/// The folder of each release.
fn releases() -> Vec<PathBuf> {
    let entries = std::fs::read_dir(prefix::source("tests/released")).unwrap();
    let found: Vec<_> =
        entries.map(|entry| entry.unwrap().path()).filter(|path| path.join("stored").is_dir()).collect();
    assert!(!found.is_empty());
    found
}
