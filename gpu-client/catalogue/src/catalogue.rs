//! The published files of a volume, by name.

use std::collections::BTreeMap;

use crate::{Disk, Error, File, format};

#[derive(Clone, Debug)]
pub struct Catalogue {
    pub(crate) volume: String,
    pub(crate) files: BTreeMap<String, File>,
}

impl Catalogue {
    /// A blank volume has an empty one.
    pub fn read(disk: &dyn Disk) -> Result<Self, Error> {
        Ok(Self::of(disk, format::load(disk)?.map(|(_, files)| files).unwrap_or_default()))
    }

    pub(crate) fn of(disk: &dyn Disk, files: Vec<File>) -> Self {
        let files = files.into_iter().map(|file| (file.name.clone(), file)).collect();
        Self { volume: disk.name().into(), files }
    }

    /// In the order of their names.
    pub fn files(&self) -> impl Iterator<Item = &File> {
        self.files.values()
    }

    /// The file of this name, or all that lie in the folder of this name.
    pub fn find(&self, name: &str) -> Result<Vec<&File>, Error> {
        let name = name.trim_end_matches('/');
        let found: Vec<_> = self.files.get(name).into_iter().chain(self.within(name)).collect();
        if found.is_empty() { Err(Error::NotFound(self.volume.clone(), name.into())) } else { Ok(found) }
    }

    /// Fails unless these files are still there. What was read from them before this catalogue is then theirs.
    pub fn confirm<'a>(&self, files: impl IntoIterator<Item = &'a File>) -> Result<(), Error> {
        match files.into_iter().find(|file| self.files.get(&file.name) != Some(file)) {
            Some(file) => Err(Error::Replaced(self.volume.clone(), file.name.clone())),
            None => Ok(()),
        }
    }

    pub(crate) fn within(&self, folder: &str) -> impl Iterator<Item = &File> + use<'_> {
        // '0' is the character after '/'.
        self.files.range(format!("{folder}/")..format!("{folder}0")).map(|(_, file)| file)
    }
}
