//! The published files of a volume, by name.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use forebay_calls::{Call, FileInfo, Key, Reply, check_name};

use crate::calls::{call, unexpected};
use crate::hold::Hold;
use crate::{Disk, Error, Object};

/// How often something is tried that other writers can overtake.
pub(crate) const ATTEMPTS: usize = 16;
/// The first page of a listing is short, since most are.
const FIRST_PAGE_BYTES: usize = 8 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct File {
    pub name: String,
    pub size_bytes: u64,
    /// No earlier or later file of the same name has it.
    pub key: Key,
}

impl File {
    pub fn object(&self) -> Object {
        Object { key: self.key, version: 0, size_bytes: self.size_bytes }
    }
}

/// What a volume held at one moment. It keeps no file from being removed.
#[derive(Clone, Debug, PartialEq)]
pub struct Catalogue {
    volume: String,
    files: BTreeMap<String, File>,
}

impl Catalogue {
    /// A blank volume has an empty one.
    pub fn read(disk: &dyn Disk) -> Result<Self, Error> {
        Self::read_under(disk, None)
    }

    /// Only the file or the folder of this name, which must be there.
    pub fn read_part(disk: &dyn Disk, name: &str) -> Result<Self, Error> {
        Self::read_under(disk, Some(name.trim_end_matches('/')))
    }

    /// The file of this name, or else the first in that folder. It takes one call, however large the folder is.
    pub fn first(disk: &dyn Disk, name: &str) -> Result<File, Error> {
        let missing = || Error::NotFound(disk.name().into(), name.into());
        check_name(name).map_err(|_| missing())?;
        let list = Call::List { name: name.into(), after: String::new() };
        let Reply::Files { files, .. } = call(disk, &list, 0)? else { return Err(unexpected()) };
        let FileInfo { name, key, size_bytes } = files.into_iter().next().ok_or_else(missing)?;
        Ok(File { name, size_bytes, key })
    }

    /// A long listing takes several calls. It is of one moment if no name changes meanwhile, or if it repeats.
    pub(crate) fn read_under(disk: &dyn Disk, name: Option<&str>) -> Result<Self, Error> {
        if let Some(name) = name.filter(|name| check_name(name).is_err()) {
            return Err(Error::NotFound(disk.name().into(), name.into()));
        }
        let mut before = None;
        for _ in 0..ATTEMPTS {
            let (listed, is_steady) = Self::list(disk, name.unwrap_or_default())?;
            if is_steady || before.as_ref() == Some(&listed) {
                return Ok(listed);
            }
            before = Some(listed);
        }
        // All of a busy volume may never stand still. Each file of such a listing was there at some time.
        match name {
            Some(name) => Err(Error::Replaced(disk.name().into(), name.into())),
            None => Ok(before.expect("it has been listed")),
        }
    }

    fn list(disk: &dyn Disk, name: &str) -> Result<(Self, bool), Error> {
        let mut all = Self { volume: disk.name().into(), files: BTreeMap::new() };
        let mut generations = Vec::new();
        loop {
            let after = all.files.keys().next_back().cloned().unwrap_or_default();
            let room = if generations.is_empty() { FIRST_PAGE_BYTES } else { usize::MAX };
            let Reply::Files { files, has_more, generation } =
                call(disk, &Call::List { name: name.into(), after }, room)?
            else {
                return Err(unexpected());
            };
            generations.push(generation);
            for FileInfo { name, key, size_bytes } in files {
                // Names become paths when files are fetched.
                check_name(&name).map_err(|_| unexpected())?;
                all.files.insert(name.clone(), File { name, size_bytes, key });
            }
            if !has_more {
                return Ok((all, generations[0] == generation));
            }
        }
    }

    /// In the order of their names.
    pub fn files(&self) -> impl Iterator<Item = &File> {
        self.files.values()
    }

    pub fn get(&self, name: &str) -> Option<&File> {
        self.files.get(name)
    }

    /// The file of this name, or all that lie in the folder of this name.
    pub fn find(&self, name: &str) -> Result<Vec<&File>, Error> {
        let name = name.trim_end_matches('/');
        // '0' is the character after '/'.
        let within = self.files.range(format!("{name}/")..format!("{name}0")).map(|(_, file)| file);
        let found: Vec<_> = self.files.get(name).into_iter().chain(within).collect();
        if found.is_empty() { Err(Error::NotFound(self.volume.clone(), name.into())) } else { Ok(found) }
    }

    /// Fails unless these files are still there.
    pub fn confirm<'a>(&self, files: impl IntoIterator<Item = &'a File>) -> Result<(), Error> {
        match files.into_iter().find(|file| self.files.get(&file.name) != Some(file)) {
            Some(file) => Err(Error::Replaced(self.volume.clone(), file.name.clone())),
            None => Ok(()),
        }
    }
}

/// Files that keep their bytes for as long as this lives, also if their names are replaced or removed. Only a service
/// that has the volume `read_only` cannot promise that, and a read there fails once the file is gone.
pub struct OpenFiles {
    files: Vec<File>,
    hold: Hold,
}

impl OpenFiles {
    /// The file of this name, or all that lie in the folder of this name at one moment.
    pub fn open(disk: Arc<dyn Disk>, name: &str) -> Result<Self, Error> {
        until_steady(|| {
            let mut open = Self::none(disk.clone());
            open.add(Catalogue::read_part(&*disk, name)?.files.into_values().collect())?;
            Ok(open)
        })
    }

    pub(crate) fn none(disk: Arc<dyn Disk>) -> Self {
        Self { files: Vec::new(), hold: Hold::new(disk) }
    }

    pub(crate) fn add(&mut self, files: Vec<File>) -> Result<(), Error> {
        let keys: Vec<_> = files.iter().map(|file| file.key).collect();
        if let Some(gone) = files.get(self.hold.add(&keys, true)?.len()) {
            return Err(Error::Replaced(self.hold.disk.name().into(), gone.name.clone()));
        }
        self.files.extend(files);
        Ok(())
    }
}

impl Deref for OpenFiles {
    type Target = [File];

    fn deref(&self) -> &[File] {
        &self.files
    }
}

/// Opens again what has been replaced between its listing and its hold.
pub(crate) fn until_steady<T>(mut open: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    for _ in 1..ATTEMPTS {
        match open() {
            Err(Error::Replaced(..)) => {}
            outcome => return outcome,
        }
    }
    open()
}
