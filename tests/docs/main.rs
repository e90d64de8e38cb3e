//! The README, the manual and the programs' help, held to the code. docs/contributing.md gives the rules.

mod examples;
mod help;
mod limits;
mod links;
mod mistakes;
mod scripts;
mod tree;

use anyhow::Result;
use forebay_harness as harness;

/// Says that a block is not run. Its first command names it.
fn skip(page: &tree::Page, block: &str, reason: &str) {
    let first = block.lines().find(|line| !line.starts_with('#')).unwrap_or_default();
    let words: Vec<_> = first.split_whitespace().take_while(|word| *word != "#").take(3).collect();
    harness::skip(&format!("the example `{} …` in {}, since {reason}", words.join(" "), page.name()));
}

/// Fails with every fault among `results`, and also if fewer than `least` things were looked at.
#[track_caller]
fn report(results: impl IntoIterator<Item = Result<()>>, least: usize) {
    let results: Vec<_> = results.into_iter().collect();
    let faults: Vec<_> =
        results.iter().filter_map(|result| result.as_ref().err()).map(|it| format!("{it:#}")).collect();
    assert!(faults.is_empty(), "\n{}\n", faults.join("\n"));
    assert!(results.len() >= least, "only {} were found to check", results.len());
}
