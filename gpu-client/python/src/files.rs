//! A change to a volume's catalogue of files.

use std::io;
use std::path::PathBuf;

use forebay_catalogue::{self as catalogue, Import};
use pyo3::prelude::*;

use crate::attachment::{Attachment, Volume};
use crate::errors::{from_catalogue, interruptibly};
use crate::owned::Owned;

/// One thread uses it.
#[pyclass(frozen)]
pub struct Change(Owned<catalogue::Change>);

impl Change {
    fn detached<T: Send>(
        &self,
        py: Python,
        call: impl FnOnce(&mut catalogue::Change) -> Result<T, catalogue::Error> + Send,
    ) -> PyResult<T> {
        py.detach(|| self.0.with(call))?.map_err(from_catalogue)
    }
}

#[pymethods]
impl Change {
    #[new]
    fn new(py: Python, host: &Attachment, volume: &Volume, erase_volume: bool) -> PyResult<Self> {
        let disk = host.disk(volume)?;
        let begin = |keep_waiting: &mut dyn FnMut() -> bool| {
            catalogue::Change::begin(disk, erase_volume, keep_waiting)
        };
        let change = interruptibly(py, |keep_waiting| begin(keep_waiting).map_err(from_catalogue))?;
        Ok(Self(Owned::new("change", change)))
    }

    /// Gives the file's offset.
    fn add(&self, py: Python, name: &str, size_bytes: u64) -> PyResult<u64> {
        self.detached(py, |change| change.add(name, size_bytes)).map(|file| file.offset)
    }

    fn put(&self, py: Python, path: PathBuf, name: Option<&str>) -> PyResult<()> {
        interruptibly(py, |go_on| {
            let progress = |_| if go_on() { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) };
            self.0.with(|change| Import::scan(&path, name)?.write(change, progress))?.map_err(from_catalogue)
        })
    }

    fn remove(&self, py: Python, name: &str) -> PyResult<()> {
        self.detached(py, |change| change.remove(name))
    }

    fn check(&self, py: Python) -> PyResult<()> {
        self.detached(py, |change| change.check())
    }

    fn close(&self, py: Python, commit: bool) -> PyResult<()> {
        py.detach(|| self.0.take().filter(|_| commit).map_or(Ok(()), catalogue::Change::commit))
            .map_err(from_catalogue)
    }
}
