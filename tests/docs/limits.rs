//! Holds the rows of docs/limits.md to the source. A row ends in `<!-- FILE WORD WORD; FILE WORD -->`, where
//! FILE is the end of a path. The numbers that follow each WORD in its line there must be in the row.

use std::fs;

use crate::report;
use crate::tree::{files, root};

/// Sizes are in bytes, and times in milliseconds.
const UNITS: [(&str, u64); 10] = [
    ("KiB", 1 << 10),
    ("MiB", 1 << 20),
    ("GiB", 1 << 30),
    ("TiB", 1 << 40),
    ("EiB", 1 << 60),
    ("MB", 1_000_000),
    ("TB", 1_000_000_000_000),
    ("ms", 1),
    ("s", 1000),
    ("h", 3_600_000),
];

fn words(text: &str) -> Vec<&str> {
    text.split(|c: char| !c.is_alphanumeric() && !"_<*".contains(c)).filter(|word| !word.is_empty()).collect()
}

fn stated(row: &str) -> Vec<u64> {
    let row = row.replace(',', "") + " end";
    let figure = |pair: &[&str]| {
        let unit = UNITS.iter().find(|(name, _)| *name == pair[1]).map_or(1, |(_, unit)| *unit);
        Some(pair[0].parse::<u64>().ok()? * unit)
    };
    words(&row).windows(2).filter_map(figure).collect()
}

/// Works out the shifts, products and durations of some code.
fn values(code: &str) -> Vec<u64> {
    let (mut values, mut before) = (Vec::new(), "");
    for word in words(code) {
        let number = match word.strip_prefix("0x") {
            Some(hex) => u64::from_str_radix(hex, 16),
            None => word.replace('_', "").parse(),
        };
        match (number, before, values.last_mut()) {
            (Err(_), ..) => {}
            (Ok(number), "<<", Some(last)) => *last <<= number,
            (Ok(number), "*", Some(last)) => *last *= number,
            (Ok(number), "from_secs", _) => values.push(number * 1000),
            (Ok(number), ..) => values.push(number),
        }
        before = word;
    }
    values
}

/// Those of the constant `word` or, if there is none, those after it in the first line of code that has any.
fn defined(source: &str, word: &str) -> Option<Vec<u64>> {
    if let Some((_, rest)) = source.split_once(&format!("const {word}:")) {
        return Some(values(rest.split_once('=')?.1.split_once(';')?.0)).filter(|values| !values.is_empty());
    }
    let code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    code.filter_map(|line| Some(values(&line[line.find(word)?..]))).find(|values| !values.is_empty())
}

#[test]
fn the_limits_are_those_of_the_code() {
    let (files, page) = (files(), fs::read_to_string(root().join("docs/limits.md")).unwrap());
    let mut results = Vec::new();
    for (row, sources) in page.lines().filter_map(|line| line.strip_prefix('|')?.split_once("<!--")) {
        for source in sources.split_once("-->").unwrap().0.split(';') {
            let (file, names) = source.trim().split_once(' ').unwrap();
            let found: Vec<_> = files.iter().filter(|(path, _)| path.ends_with(file)).collect();
            for name in names.split(' ') {
                results.push(
                    match found.iter().filter_map(|(_, text)| defined(text, name)).collect::<Vec<_>>()[..] {
                        [ref values] if values.iter().all(|value| stated(row).contains(value)) => Ok(()),
                        ref values => Err(format!("{row}: {name} in {file} is {values:?}")),
                    },
                );
            }
        }
    }
    report(results, 100);
}
