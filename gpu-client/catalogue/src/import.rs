//! Copies a file or a folder of this machine into a change.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::change::checked;
use crate::read_ahead::read_ahead;
use crate::{Change, Error, NameFault};

// limit: import.files
const MAX_FILES: usize = 200_000;

/// A file of this machine, under each of its names.
struct Source {
    names: Vec<String>,
    path: PathBuf,
    size_bytes: u64,
}

/// What was found at a path. Symbolic links are followed, as a model cache is made of them. Names that lead to one file
/// share one object.
pub struct Import {
    name: String,
    is_folder: bool,
    sources: Vec<Source>,
    /// The place in `sources` of each device and inode.
    known: HashMap<(u64, u64), usize>,
    file_count: usize,
}

impl Import {
    /// Without a `name`, it takes the last part of the path.
    pub fn scan(path: &Path, name: Option<&str>) -> Result<Self, Error> {
        let whole = || path.canonicalize().map_err(|cause| Error::Source(path.into(), cause));
        let name = match name {
            Some(name) => name.trim_end_matches('/').into(),
            None if path.file_name().is_some() => last_part(path)?,
            None => last_part(&whole()?)?,
        };
        let mut import = Self {
            name: name.clone(),
            is_folder: path.is_dir(),
            sources: Vec::new(),
            known: HashMap::new(),
            file_count: 0,
        };
        import.visit(path, name, &mut Vec::new())?;
        match import.sources.is_empty() {
            true => Err(Error::Source(path.into(), io::Error::other("the folder holds no file"))),
            false => Ok(import),
        }
    }

    fn visit(&mut self, path: &Path, name: String, parents: &mut Vec<(u64, u64)>) -> Result<(), Error> {
        let unreadable = |cause| Error::Source(path.into(), cause);
        let refuse = |why: &str| Err(unreadable(io::Error::other(why)));
        let found = fs::metadata(path).map_err(unreadable)?;
        checked(&name)?;
        if found.is_file() && self.file_count == MAX_FILES {
            return refuse(&format!(
                "it is one more than the limit of {MAX_FILES} files in a folder that is stored"
            ));
        } else if found.is_file() {
            let index = *self.known.entry((found.dev(), found.ino())).or_insert_with(|| {
                self.sources.push(Source { names: Vec::new(), path: path.into(), size_bytes: found.len() });
                self.sources.len() - 1
            });
            self.sources[index].names.push(name);
            self.file_count += 1;
            return Ok(());
        } else if !found.is_dir() {
            return refuse("it is neither a regular file nor a folder");
        } else if parents.contains(&(found.dev(), found.ino())) {
            return refuse("it is a link to a folder that holds it");
        }
        parents.push((found.dev(), found.ino()));
        for entry in fs::read_dir(path).map_err(unreadable)? {
            let path = entry.map_err(unreadable)?.path();
            self.visit(&path, format!("{name}/{}", last_part(&path)?), parents)?;
        }
        parents.pop();
        Ok(())
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn file_count(&self) -> usize {
        self.file_count
    }

    /// What there is to copy.
    pub fn size_bytes(&self) -> u64 {
        self.sources.iter().fold(0, |sum, source| sum.saturating_add(source.size_bytes))
    }

    /// A folder replaces the whole folder of its name. `progress` hears of the bytes of each step, and can
    /// stop the copy.
    pub fn write(
        self,
        change: &mut Change,
        mut progress: impl FnMut(u64) -> io::Result<()>,
    ) -> Result<(), Error> {
        if self.is_folder {
            change.vacate(&self.name)?;
        }
        let drafts = change.create(&Vec::from_iter(self.sources.iter().map(|source| source.size_bytes)))?;
        for (source, draft) in self.sources.iter().zip(&drafts) {
            source.names.iter().try_for_each(|name| change.link(name, *draft))?;
        }
        let files = self.sources.iter().map(|source| &*source.path).zip(drafts);
        read_ahead(files, |parts| {
            change.disk.write_objects(parts)?;
            Ok(progress(parts.iter().map(|(_, _, bytes)| bytes.len() as u64).sum())?)
        })
    }
}

fn last_part(path: &Path) -> Result<String, Error> {
    let part = path.file_name().unwrap_or_default();
    let not_text = || Error::BadName(part.to_string_lossy().into(), NameFault::NotText);
    part.to_str().map(String::from).ok_or_else(not_text)
}
