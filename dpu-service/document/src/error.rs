//! What is wrong with a document, and on which line.

use std::collections::HashMap;
use std::fmt;

use toml::de::{DeTable, DeValue};

/// A fault in one field, which is named by its path, such as `volumes.corpus.size` or `listeners[1]`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {message}")]
pub struct Fault {
    pub field: String,
    pub message: String,
}

impl Fault {
    pub fn new(field: impl Into<String>, message: impl fmt::Display) -> Self {
        Self { field: field.into(), message: message.to_string() }
    }

    /// A fault in a field of the volume `name`.
    pub fn in_volume(name: &str, field: &str, message: impl fmt::Display) -> Self {
        Self::new(child(&child("volumes", name), field), message)
    }

    /// A fault in entry `index` of a tenant's `hosts`, or in one of its fields.
    pub fn in_host(tenant: &str, index: usize, field: Option<&str>, message: impl fmt::Display) -> Self {
        let host = format!("{}.hosts[{index}]", child("tenants", tenant));
        Self::new(field.map_or(host.clone(), |field| child(&host, field)), message)
    }

    pub fn in_tenant(name: &str, field: &str, message: impl fmt::Display) -> Self {
        Self::new(child(&child("tenants", name), field), message)
    }
}

/// The path of `key` within `parent`. A key that TOML would quote is quoted, and so is safe to print.
pub(crate) fn child(parent: &str, key: &str) -> String {
    let bare =
        !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    let shown: String = key.chars().take(2 * crate::MAX_NAME_BYTES).collect();
    let dot = if parent.is_empty() { "" } else { "." };
    if bare { format!("{parent}{dot}{shown}") } else { format!("{parent}{dot}{shown:?}") }
}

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
        if path.len() > 3 * crate::MAX_NAME_BYTES {
            return;
        }
        match value {
            DeValue::Table(table) => self.add_table(&path, table, line_at),
            DeValue::Array(items) => {
                for (index, item) in items.iter().enumerate().take(crate::MAX_LIST_LEN) {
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
