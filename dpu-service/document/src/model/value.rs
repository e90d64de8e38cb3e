//! The checks that all strings, lists and paths of a document share.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Deserializer, de};

use crate::bounds::MAX_STRING_BYTES;
use crate::fault::Fault;

const MAX_PATH_BYTES: usize = MAX_STRING_BYTES - "file:".len();

/// Where a document's relative paths start, and where its commands run.
#[derive(Clone, Copy)]
pub struct Folders<'a> {
    pub document: &'a Path,
    pub exec: &'a Path,
}

/// A value that is written as a string, and read with its `FromStr`.
pub struct Parsed<T>(pub T);

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map(Self).map_err(de::Error::custom)
    }
}

pub fn parsed_list<'de, T: FromStr<Err: Display>, D: Deserializer<'de>>(list: D) -> Result<Vec<T>, D::Error> {
    Ok(Vec::deserialize(list)?.into_iter().map(|Parsed(item)| item).collect())
}

/// Whether text is free of control characters and of bytes that could not be decoded.
fn is_plain(text: &str) -> bool {
    !text.contains(|c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER)
}

/// Gives a string without the space around it.
pub fn check_string(text: &str) -> Result<&str, Fault> {
    let text = text.trim();
    if text.len() > MAX_STRING_BYTES {
        Err(Fault::here(format!("is longer than the limit of {MAX_STRING_BYTES} bytes")))
    } else if !is_plain(text) {
        Err(Fault::here("holds a control character or bytes that are not UTF-8; save the file as UTF-8"))
    } else {
        Ok(text)
    }
}

pub fn check_len(len: usize, max_len: usize) -> Result<(), Fault> {
    if len > max_len {
        return Err(Fault::here(format!("has {len} entries, and the limit is {max_len}")));
    }
    Ok(())
}

/// Refuses a list that is too long or has a repeat.
pub fn check_list<T: PartialEq>(items: &[T], max_len: usize) -> Result<(), Fault> {
    check_len(items.len(), max_len)?;
    match (0..items.len()).find(|index| items[..*index].contains(&items[*index])) {
        Some(index) => Err(Fault::here("is listed twice").in_entry(index)),
        None => Ok(()),
    }
}

/// Makes a path absolute. `..` stays, because only the file system knows where it leads.
pub fn resolve_path(path: &Path, folder: &Path) -> Result<PathBuf, Fault> {
    let written = path.as_os_str().as_encoded_bytes();
    if written.is_empty() {
        return Err(Fault::here("the path is missing"));
    }
    if written.starts_with(b"~/") {
        return Err(Fault::here("~ is not expanded; write the whole path"));
    }
    let whole: PathBuf = folder.join(path).components().collect();
    if whole.is_relative() {
        return Err(Fault::here("the path must be absolute, since there is no folder for it to start at"));
    }
    check_path_len(&whole, MAX_PATH_BYTES)?;
    // The export must be readable again, so the folder is held to the rules for strings.
    if !whole.to_str().is_some_and(|text| is_plain(text) && text.trim_end() == text) {
        let rule = "must be UTF-8, without control characters or a space at its end";
        return Err(Fault::here(format!("{whole:?} {rule}")));
    }
    Ok(whole)
}

pub fn check_path_len(path: &Path, max_bytes: usize) -> Result<(), Fault> {
    if path.as_os_str().len() > max_bytes {
        let message = format!("written out in full, the path is longer than the limit of {max_bytes} bytes");
        return Err(Fault::here(message));
    }
    Ok(())
}
