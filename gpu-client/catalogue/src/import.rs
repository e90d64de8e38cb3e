//! Copies a file or a folder of this machine into a change.

use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::format::check_name;
use crate::{Change, Error};

const CHUNK_BYTES: u64 = 16 << 20;
/// More than any table holds.
// limit: import.files
const MAX_FILES: usize = 200_000;

/// What was found at a path. Symbolic links are followed, as a model cache is made of them.
pub struct Import {
    name: String,
    is_folder: bool,
    files: Vec<(String, PathBuf, u64)>,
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
        let mut import = Self { name: name.clone(), is_folder: path.is_dir(), files: Vec::new() };
        import.visit(path, name, &mut Vec::new())?;
        match import.files.is_empty() {
            true => Err(Error::Source(path.into(), io::Error::other("the folder holds no file"))),
            false => Ok(import),
        }
    }

    fn visit(&mut self, path: &Path, name: String, parents: &mut Vec<(u64, u64)>) -> Result<(), Error> {
        let unreadable = |cause| Error::Source(path.into(), cause);
        let refuse = |why: &str| Err(unreadable(io::Error::other(why)));
        let found = fs::metadata(path).map_err(unreadable)?;
        check_name(&name)?;
        if found.is_file() && self.files.len() == MAX_FILES {
            return refuse(&format!(
                "it is one more than the limit of {MAX_FILES} files in a folder that is stored"
            ));
        } else if found.is_file() {
            self.files.push((name, path.into(), found.len()));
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
        self.files.len()
    }

    pub fn size_bytes(&self) -> u64 {
        self.files.iter().fold(0, |sum, (.., size_bytes)| sum.saturating_add(*size_bytes))
    }

    /// A folder replaces the whole folder of its name. `progress` hears of the bytes of each step, and can
    /// stop the copy.
    pub fn write(
        mut self,
        change: &mut Change,
        mut progress: impl FnMut(u64) -> io::Result<()>,
    ) -> Result<(), Error> {
        if self.is_folder && change.next.within(&self.name).next().is_some() {
            change.remove(&self.name)?;
        }
        // The largest are the hardest to place.
        self.files.sort_by_key(|(.., size_bytes)| std::cmp::Reverse(*size_bytes));
        let placed =
            self.files.iter().map(|(name, path, size_bytes)| Ok((change.add(name, *size_bytes)?, path)));
        let mut chunk = Vec::new();
        for (file, path) in placed.collect::<Result<Vec<_>, Error>>()? {
            let unreadable = |cause| Error::Source(path.clone(), cause);
            let source = fs::File::open(path).map_err(unreadable)?;
            let mut done = 0;
            loop {
                chunk.clear();
                let len = (&source).take(CHUNK_BYTES).read_to_end(&mut chunk).map_err(unreadable)? as u64;
                if len != (file.size_bytes - done).min(CHUNK_BYTES) {
                    return Err(unreadable(io::Error::other("its size has changed meanwhile")));
                } else if len == 0 {
                    break;
                }
                change.check()?;
                change.disk.write(file.offset + done, &chunk)?;
                done += len;
                progress(len)?;
            }
        }
        Ok(())
    }
}

fn last_part(path: &Path) -> Result<String, Error> {
    let part = path.file_name().unwrap_or_default();
    let not_text = || Error::BadName(part.to_string_lossy().into(), "it is not UTF-8");
    part.to_str().map(String::from).ok_or_else(not_text)
}
