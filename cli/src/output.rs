//! Writing to a terminal or a pipe.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Text from elsewhere, with anything that a terminal would act on spelled out.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().collect() } else { String::from(c) })
        .collect()
}

pub fn print(text: &str) -> Result<()> {
    Ok(io::stdout().write_all(text.as_bytes())?)
}

pub fn print_lines(lines: impl IntoIterator<Item = String>) -> Result<()> {
    print(&lines.into_iter().map(|line| printable(&line) + "\n").collect::<String>())
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(&(serde_json::to_string_pretty(value)? + "\n"))
}

/// The lines of a table with aligned columns, after an empty one. A table without rows has none.
pub fn table<const N: usize>(heads: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let rows: Vec<_> = [heads.map(String::from)].into_iter().chain(rows).collect();
    if rows.len() == 1 {
        return Vec::new();
    }
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        cells.trim_end().into()
    };
    [String::new()].into_iter().chain(rows.iter().map(line)).collect()
}

/// A bar on standard error for work of `total_bytes`, if known. It shows only on a terminal.
pub fn progress(doing: &'static str, total_bytes: Option<u64>) -> ProgressBar {
    let template = match total_bytes {
        Some(_) => "{msg} {wide_bar} {binary_bytes} of {binary_total_bytes}, {eta} left",
        None => "{msg} {binary_bytes}",
    };
    styled(total_bytes.map_or_else(ProgressBar::no_length, ProgressBar::new), doing, template)
}

/// Likewise for work that takes `time`. Its position is in milliseconds.
pub fn timer(doing: &'static str, time: Duration) -> ProgressBar {
    styled(ProgressBar::new(time.as_millis() as u64), doing, "{msg} {wide_bar} {elapsed}")
}

/// Shows that work of unknown length goes on, for as long as it does.
pub fn waiting<T>(doing: &'static str, work: impl FnOnce() -> T) -> T {
    let spinner = styled(ProgressBar::new_spinner(), doing, "{msg} {spinner} {elapsed}");
    spinner.enable_steady_tick(Duration::from_millis(200));
    let result = work();
    spinner.finish_and_clear();
    result
}

fn styled(bar: ProgressBar, doing: &'static str, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are our own");
    bar.with_style(style).with_message(doing).with_finish(ProgressFinish::AndClear)
}
