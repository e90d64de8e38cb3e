//! The README, the manual and the programs' help, held to the code. docs/contributing.md gives the rules.

mod examples;
mod help;
mod limits;
mod links;
mod tree;

/// Fails with every fault among `results`, and also if fewer than `least` things were looked at.
#[track_caller]
fn report(results: impl IntoIterator<Item = Result<(), String>>, least: usize) {
    let results: Vec<_> = results.into_iter().collect();
    let faults: Vec<_> = results.iter().filter_map(|result| result.clone().err()).collect();
    assert!(faults.is_empty(), "\n{}\n", faults.join("\n"));
    assert!(results.len() >= least, "only {} were found to check", results.len());
}
