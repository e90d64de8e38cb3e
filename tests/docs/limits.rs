//! Generates the figures of docs/limits.md from the source, and fails if the page has others.
//!
//! In the source, a comment `limit: NAME` stands above the line that holds a limit. On the page, `<!--NAME-->`
//! follows the figure, which keeps the unit that it is written in. A range's bounds take the name in turn.

use std::collections::BTreeMap;
use std::fs;

use regex_lite::{Captures, Regex};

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

type Limits = BTreeMap<String, Vec<u64>>;

/// Works out the shifts, products and durations in a line of code.
fn values(code: &str) -> Vec<u64> {
    let mut values = Vec::new();
    let mut before = "";
    let words = code.split(|c: char| !c.is_alphanumeric() && !"_<*".contains(c));
    for word in words.filter(|word| !word.is_empty()) {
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

fn limits_in_source() -> Limits {
    let mark = Regex::new(r"(?m)^\s*(?://|#) limit: (\S+)\n(.*)").unwrap();
    let mut limits = Limits::new();
    for (path, source) in files() {
        for found in mark.captures_iter(&source) {
            let earlier = limits.insert(found[1].into(), values(&found[2]));
            assert!(earlier.is_none(), "{} marks {} again", path.display(), &found[1]);
        }
    }
    limits
}

fn with_commas(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", with_commas(number / 1000), number % 1000),
    }
}

fn generate(page: &str, limits: &Limits) -> String {
    let figure = Regex::new(r"[\d,]*\d( [A-Za-z]+)?<!--([^>]+)-->").unwrap();
    let mut uses = BTreeMap::<String, usize>::new();
    let mut next_value = |name: &str| {
        let values = limits.get(name).unwrap_or_else(|| panic!("no source line has `limit: {name}`"));
        let count = uses.entry(name.into()).or_default();
        *count += 1;
        values[(*count - 1) % values.len()]
    };
    let generated = figure.replace_all(page, |found: &Captures| {
        let unit = found.get(1).map_or("", |unit| unit.as_str());
        let names = &found[2];
        let scale = UNITS.iter().find(|(name, _)| *name == unit.trim()).map_or(1, |(_, scale)| *scale);
        let values: Vec<u64> = names.split(' ').map(&mut next_value).collect();
        assert!(values.iter().all(|value| *value == values[0]), "{names} differ, and need a figure each");
        assert!(
            values[0].is_multiple_of(scale),
            "{names} is {}, which needs a smaller unit than{unit}",
            values[0]
        );
        format!("{}{unit}<!--{names}-->", with_commas(values[0] / scale))
    });
    let unlisted: Vec<_> = limits.keys().filter(|name| !uses.contains_key(*name)).collect();
    assert!(unlisted.is_empty(), "docs/limits.md lacks {unlisted:?}");
    generated.into_owned()
}

#[test]
fn the_limits_are_those_of_the_code() {
    let path = root().join("docs/limits.md");
    let page = fs::read_to_string(&path).unwrap();
    let generated = generate(&page, &limits_in_source());
    if std::env::var_os("FOREBAY_WRITE_LIMITS").is_some() {
        return fs::write(path, generated).unwrap();
    }
    for (written, generated) in page.lines().zip(generated.lines()) {
        assert_eq!(written, generated, "FOREBAY_WRITE_LIMITS=1 makes this test update the page");
    }
}

#[test]
fn swapped_figures_are_put_right() {
    let limits = Limits::from([("size".into(), vec![4096, 2 << 30]), ("calls".into(), vec![1024])]);
    assert_eq!(
        generate("2 KiB<!--size--> to 4 GiB<!--size-->; 7<!--calls-->", &limits),
        "4 KiB<!--size--> to 2 GiB<!--size-->; 1,024<!--calls-->"
    );
}
