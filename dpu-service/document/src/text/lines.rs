//! On which line each field of a document stands, so that a fault that is found later can name it.

use std::collections::HashMap;

use toml::de::{DeTable, DeValue};

use crate::bounds::{MAX_LIST_LEN, MAX_NAME_BYTES};
use crate::fault::{Fault, child};

/// Why a document is refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{message}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct Error {
    /// Counted from 1. A fault of the whole document has none.
    pub line: Option<usize>,
    pub message: String,
}

/// The line of each field of one document.
#[derive(Clone, Debug, Default)]
pub struct Lines(HashMap<String, usize>);

impl Lines {
    pub(crate) fn index(text: &str, tree: &DeTable) -> Self {
        let breaks: Vec<usize> = text.match_indices('\n').map(|(at, _)| at).collect();
        let mut lines = Self::default();
        lines.add_table("", tree, &|offset| breaks.partition_point(|at| *at < offset) + 1);
        lines
    }

    fn add_table(&mut self, path: &str, table: &DeTable, line_at: &dyn Fn(usize) -> usize) {
        for (key, value) in table {
            self.add(child(path, key.get_ref()), key.span().start, value.get_ref(), line_at);
        }
    }

    fn add(&mut self, path: String, offset: usize, value: &DeValue, line_at: &dyn Fn(usize) -> usize) {
        // No field lies this deep, and paths that grow without bound would multiply the memory used.
        if path.len() > 3 * MAX_NAME_BYTES {
            return;
        }
        match value {
            DeValue::Table(table) => self.add_table(&path, table, line_at),
            DeValue::Array(items) => {
                for (index, item) in items.iter().enumerate().take(MAX_LIST_LEN) {
                    self.add(format!("{path}[{index}]"), item.span().start, item.get_ref(), line_at);
                }
            }
            _ => {}
        }
        self.0.insert(path, line_at(offset));
    }

    pub fn of_volume(&self, name: &str) -> Option<usize> {
        self.0.get(&child("volumes", name)).copied()
    }

    /// Gives a fault the line of its field or, if that was not written, of the table that lacks it.
    pub fn locate(&self, fault: Fault) -> Error {
        let mut path = fault.field.as_str();
        let line = loop {
            match (self.0.get(path), path.rfind(['.', '['])) {
                (None, Some(end)) => path = &path[..end],
                (line, _) => break line.copied(),
            }
        };
        Error { line, message: fault.to_string() }
    }
}
