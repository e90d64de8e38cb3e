//! Fetching files and folders from a volume's store. `forebay-catalogue` itself stores and removes them.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use forebay_catalogue::File;

use crate::destination::{TEMPORARY_PREFIX, sync_folder, write_file};
use crate::error::{Error, Result, unwritable};
use crate::raw::Fetch;

impl Fetch<'_> {
    /// Fetches `files`, which are open under `name`, to `path`, or else to the last part of `name`.
    pub fn files(&self, name: &str, files: &[File], path: Option<&Path>) -> Result<()> {
        let last_part = name.rsplit('/').next().unwrap_or(name);
        let path = path.unwrap_or(last_part.as_ref());
        if files[0].name != name {
            return self.folder(name, files, path);
        }
        let path = if path != "-" && path.is_dir() { &path.join(last_part) } else { path };
        write_file(path, |sink| self.file(&files[0], sink))
    }

    fn file(&self, file: &File, sink: &mut dyn io::Write) -> Result<()> {
        let read = |offset, chunk: &mut [u8]| self.disk.read_object(file.object(), offset, chunk);
        self.copy(file.size_bytes, read, sink, file.name.as_ref())
    }

    /// The folder appears whole, under its name, or not at all.
    fn folder(&self, name: &str, files: &[File], path: &Path) -> Result<()> {
        let is_vacant = fs::read_dir(path).map_or(!path.exists(), |mut entries| entries.next().is_none());
        if path == "-" {
            return Err(Error::FolderToStream(name.into()));
        } else if !is_vacant {
            return Err(Error::Exists(path.into()));
        }
        let unwritable = unwritable(path);
        let target = std::path::absolute(path).map_err(unwritable)?;
        let parent = target.parent().ok_or(unwritable(io::ErrorKind::InvalidInput.into()))?;
        let mut private = tempfile::Builder::new();
        private.prefix(TEMPORARY_PREFIX).permissions(fs::Permissions::from_mode(0o700));
        let temporary = private.tempdir_in(parent).map_err(unwritable)?;
        let mut folders = BTreeSet::new();
        for file in files {
            let place = temporary.path().join(&file.name[name.len() + 1..]);
            fs::create_dir_all(place.parent().expect("it lies in the temporary folder"))
                .map_err(unwritable)?;
            folders.extend(place.ancestors().skip(1).take_while(|it| *it != parent).map(Path::to_owned));
            let mut sink = fs::File::create_new(place).map_err(unwritable)?;
            self.file(file, &mut sink)?;
            sink.sync_all().map_err(unwritable)?;
        }
        folders.iter().try_for_each(|folder| sync_folder(folder)).map_err(unwritable)?;
        fs::rename(temporary.path(), &target).map_err(unwritable)?;
        sync_folder(parent).map_err(unwritable)
    }
}
