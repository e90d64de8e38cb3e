//! Lets the environment choose a simulation's seeds.

use std::ops::Range;

/// The seeds that `variable` names, if it is set: `17` for one, or `0..1000`.
pub fn chosen_by(variable: &str) -> Option<Range<u64>> {
    let text = std::env::var_os(variable)?;
    let seeds = text.to_str().and_then(parse);
    Some(
        seeds
            .unwrap_or_else(|| panic!("{variable} is {text:?}; give a seed, or FIRST..END with one or more")),
    )
}

fn parse(text: &str) -> Option<Range<u64>> {
    match text.split_once("..") {
        Some((first, end)) => Some(first.parse().ok()?..end.parse().ok()?).filter(|seeds| !seeds.is_empty()),
        None => text.parse().ok().and_then(|seed: u64| Some(seed..seed.checked_add(1)?)),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_choice_that_would_run_nothing_is_refused() {
        assert_eq!(["17", "3..9"].map(super::parse), [Some(17..18), Some(3..9)]);
        assert_eq!(["", "9..9", "9..", "x"].map(super::parse), [const { None }; 4]);
    }
}
