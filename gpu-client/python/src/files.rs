//! A change to a volume's catalogue of files.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use forebay_catalogue::{self as catalogue, Import};
use forebay_gpu_client as gpu;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::attachment::{Attachment, OnSignal, Volume};
use crate::errors::from_catalogue;
use crate::job::Job;
use crate::owned::Owned;
use crate::worker::{GRACE, POLL, Worker};

/// One thread uses it.
#[pyclass(frozen)]
pub struct Change {
    change: Arc<Owned<catalogue::Change>>,
    host: Py<Attachment>,
    writes: Mutex<Vec<Arc<gpu::Job>>>,
}

#[pymethods]
impl Change {
    #[new]
    fn new(py: Python, host: Py<Attachment>, volume: &Volume, erase_volume: bool) -> PyResult<Self> {
        let disk = host.get().disk(volume)?;
        let begin =
            move |is_wanted: &dyn Fn() -> bool| catalogue::Change::begin(disk, erase_volume, is_wanted);
        let change = host.get().run(py, OnSignal::Leave, begin)?.map_err(from_catalogue)?;
        Ok(Self { change: Arc::new(Owned::new("change", change)), host, writes: Mutex::default() })
    }

    /// Gives the file's offset.
    fn add(&self, name: &str, size_bytes: u64) -> PyResult<u64> {
        Ok(self.change.with(|change| change.add(name, size_bytes))?.map_err(from_catalogue)?.offset)
    }

    fn put(&self, py: Python, path: PathBuf, name: Option<String>) -> PyResult<()> {
        let change = self.change.clone();
        let put = move |is_wanted: &dyn Fn() -> bool| {
            let progress = |_| if is_wanted() { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) };
            change.with(|change| Import::scan(&path, name.as_deref())?.write(change, progress))
        };
        self.host.get().run(py, OnSignal::Interrupt, put)??.map_err(from_catalogue)
    }

    fn remove(&self, name: &str) -> PyResult<()> {
        self.change.with(|change| change.remove(name))?.map_err(from_catalogue)
    }

    fn check(&self, py: Python) -> PyResult<()> {
        let change = self.change.clone();
        let check = move |_: &dyn Fn() -> bool| change.with(|change| change.check());
        self.host.get().run(py, OnSignal::Leave, check)??.map_err(from_catalogue)
    }

    /// Keeps our turn as the writer for as long as the job runs, even once the change has been discarded.
    fn outlast(&self, job: &Job) -> PyResult<()> {
        let mut writes = self.writes.lock();
        writes.retain(|job| !job.is_done());
        writes.extend(job.launch()?);
        Ok(())
    }

    fn commit(&self, py: Python) -> PyResult<()> {
        self.writes.lock().clear();
        let change = self.change.clone();
        let commit = move |_: &dyn Fn() -> bool| change.take().map_or(Ok(()), catalogue::Change::commit);
        self.host.get().run(py, OnSignal::Leave, commit)?.map_err(from_catalogue)
    }

    /// Our turn ends once the service has finished our writes, for the next writer will reuse their space. That
    /// may be after this has returned.
    fn discard(&self, py: Python) -> PyResult<()> {
        let change = self.change.clone();
        let writes = std::mem::take(&mut *self.writes.lock());
        let calls_have_ended = self.host.get().abandoned.watch();
        let mut worker = Worker::start(move |_| {
            while !calls_have_ended() {
                std::thread::sleep(POLL);
            }
            for job in writes {
                job.wait(|| true);
            }
            drop(change.take());
        })?;
        let ended = worker.wait_for(py, GRACE);
        self.host.get().abandoned.add(worker);
        ended.map(drop)
    }
}
