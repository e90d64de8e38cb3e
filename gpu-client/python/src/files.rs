//! Listing, opening and changing the files of a volume.

use std::io;
use std::path::PathBuf;

use forebay_catalogue::{self as catalogue, Catalogue, Error, File, Import};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::attachment::{Attachment, OnSignal, Volume};
use crate::errors::from_catalogue;
use crate::object::Object;
use crate::remote::Remote;

fn describe<'a>(files: impl IntoIterator<Item = &'a File>) -> Vec<(String, Object)> {
    files.into_iter().map(|file| (file.name.clone(), Object(file.object()))).collect()
}

/// All of them, or else the file or the folder of this name.
#[pyfunction]
#[pyo3(signature = (host, volume, name=None))]
pub fn list_files(
    py: Python,
    host: &Attachment,
    volume: &Volume,
    name: Option<String>,
) -> PyResult<Vec<(String, Object)>> {
    let disk = host.disk(volume)?;
    let read = move |_: &dyn Fn() -> bool| match name {
        Some(name) => Catalogue::read_part(&*disk, &name),
        None => Catalogue::read(&*disk),
    };
    Ok(describe(host.run(py, OnSignal::Leave, read)?.map_err(from_catalogue)?.files()))
}

/// The file of this name, or else the first in that folder.
#[pyfunction]
pub fn first_file(
    py: Python,
    host: &Attachment,
    volume: &Volume,
    name: String,
) -> PyResult<(String, Object)> {
    let disk = host.disk(volume)?;
    let file =
        host.run(py, OnSignal::Leave, move |_| Catalogue::first(&*disk, &name))?.map_err(from_catalogue)?;
    Ok((file.name.clone(), Object(file.object())))
}

#[pyfunction]
pub fn erase(py: Python, host: &Attachment, volume: &Volume) -> PyResult<()> {
    let disk = host.disk(volume)?;
    host.run(py, OnSignal::Leave, move |_| catalogue::erase(&*disk))?.map_err(from_catalogue)
}

#[pyclass(frozen)]
pub struct OpenFiles(Remote<catalogue::OpenFiles>);

#[pymethods]
impl OpenFiles {
    #[new]
    fn new(py: Python, host: Py<Attachment>, volume: &Volume, name: String) -> PyResult<Self> {
        Remote::open(py, host, volume, move |disk| catalogue::OpenFiles::open(disk, &name)).map(Self)
    }

    fn files(&self) -> PyResult<Vec<(String, Object)>> {
        Ok(describe(self.0.get()?.iter()))
    }

    fn close(&self, py: Python) -> PyResult<()> {
        self.0.close(py)
    }
}

/// One thread uses it. It is empty after its commit.
#[pyclass(frozen)]
pub struct Change(Remote<Mutex<Option<catalogue::Change>>>);

fn in_use<R>(
    change: &Mutex<Option<catalogue::Change>>,
    step: impl FnOnce(&mut catalogue::Change) -> Result<R, Error>,
) -> Result<R, Error> {
    step(change.lock().as_mut().expect("the package takes no step after the commit"))
}

#[pymethods]
impl Change {
    /// Without `erase_volume` it is only for renames and removals.
    #[new]
    fn new(py: Python, host: Py<Attachment>, volume: &Volume, erase_volume: Option<bool>) -> PyResult<Self> {
        let begin = move |disk| {
            let change = match erase_volume {
                Some(erase_volume) => catalogue::Change::begin(disk, erase_volume)?,
                None => catalogue::Change::of_names(disk),
            };
            Ok(Mutex::new(Some(change)))
        };
        Remote::open(py, host, volume, begin).map(Self)
    }

    fn add(&self, py: Python, name: String, size_bytes: u64) -> PyResult<Object> {
        self.0.call(py, move |change| in_use(change, |change| change.add(&name, size_bytes))).map(Object)
    }

    fn grow(&self, py: Python, draft: Object, size_bytes: u64) -> PyResult<Object> {
        self.0.call(py, move |change| in_use(change, |change| change.grow(draft.0, size_bytes))).map(Object)
    }

    fn put(&self, py: Python, path: PathBuf, name: Option<String>) -> PyResult<()> {
        self.0.run(py, OnSignal::Interrupt, move |change, is_wanted| {
            let progress = |_| if is_wanted() { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) };
            in_use(change, |change| Import::scan(&path, name.as_deref())?.write(change, progress))
        })
    }

    fn remove(&self, name: &str) -> PyResult<()> {
        in_use(&*self.0.get()?, |change| change.remove(name)).map_err(from_catalogue)
    }

    fn rename(&self, old: &str, new: &str) -> PyResult<()> {
        in_use(&*self.0.get()?, |change| change.rename(old, new)).map_err(from_catalogue)
    }

    fn commit(&self, py: Python) -> PyResult<()> {
        self.0.call(py, |change| change.lock().take().map_or(Ok(()), catalogue::Change::commit))
    }

    fn close(&self, py: Python) -> PyResult<()> {
        self.0.close(py)
    }
}
