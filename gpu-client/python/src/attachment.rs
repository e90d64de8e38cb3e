//! One attachment with its launcher. Whatever can take time runs without the GIL.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use forebay_catalogue::Catalogue;
use forebay_gpu_client as gpu;
use forebay_gpu_client::{
    Buffer, DataPath, Direction, Extent, Indices, Lanes, Launcher, Stream, Table, Work,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use zerocopy::FromBytes;

use crate::errors::{from_catalogue, from_client, interruptibly};
use crate::owned::Owned;

#[pyclass(frozen)]
pub struct Volume(gpu::Volume);

#[pymethods]
impl Volume {
    /// The name, the size, the block size and whether it is read-only.
    fn describe(&self) -> (&str, u64, u32, bool) {
        (self.0.name(), self.0.size_bytes(), self.0.block_size(), self.0.is_read_only())
    }
}

#[pyclass(frozen)]
pub struct Registration(Owned<Arc<Buffer>>);

#[pymethods]
impl Registration {
    /// Launches that use it keep it for as long as they need it.
    fn close(&self, py: Python) {
        py.detach(|| drop(self.0.take()));
    }
}

#[pyclass(frozen)]
pub struct Job(Owned<Arc<gpu::Job>>);

#[pymethods]
impl Job {
    fn is_done(&self) -> PyResult<bool> {
        self.0.with(|job| job.is_done())
    }

    fn wait(&self, py: Python) -> PyResult<()> {
        let job = self.0.with(|job| job.clone())?;
        interruptibly(py, move |keep_waiting| Ok(job.wait(keep_waiting))).map(drop)
    }

    /// Waits, reports a failure once, and gives the checksums.
    fn result(&self, py: Python) -> PyResult<Vec<u64>> {
        self.wait(py)?;
        self.0.with(|job| job.result())?.map_err(from_client)
    }
}

/// What the two kinds of launch have in common.
#[derive(FromPyObject)]
struct Call(usize, Py<Volume>, bool, Vec<Py<Registration>>, Py<PyAny>);

#[pyclass(frozen)]
pub struct Attachment(Owned<Arc<Launcher>>);

impl Attachment {
    fn launcher(&self) -> PyResult<Arc<Launcher>> {
        self.0.with(|launcher| launcher.clone())
    }

    fn detached<T: Send>(
        &self,
        py: Python,
        call: impl FnOnce(&Launcher) -> Result<T, gpu::Error> + Send,
    ) -> PyResult<T> {
        let launcher = self.launcher()?;
        py.detach(move || call(&launcher)).map_err(from_client)
    }

    fn launch(
        &self,
        py: Python,
        Call(stream, volume, write, registrations, keep): Call,
        work: Work,
    ) -> PyResult<Job> {
        // One that was closed meanwhile leaves its memory to the pool.
        let buffers: Vec<_> =
            registrations.iter().filter_map(|it| it.get().0.with(|buffer| buffer.clone()).ok()).collect();
        let direction = if write { Direction::Write } else { Direction::Read };
        let job = self.detached(py, |launcher| {
            let (named, keep) =
                (buffers.iter().map(|buffer| &**buffer).collect::<Vec<_>>(), (buffers.clone(), keep));
            // SAFETY: the package passes a stream of this GPU, and the tensors that own the memory as `keep`.
            unsafe {
                launcher.launch(Stream::from_raw(stream), &volume.get().0, direction, work, &named, keep)
            }
        })?;
        Ok(Job(Owned::new("client", Arc::new(job))))
    }

    pub fn disk(&self, volume: &Volume) -> PyResult<Arc<gpu::HostVolume>> {
        gpu::HostVolume::new(self.launcher()?, volume.0.clone()).map(Arc::new).map_err(from_client)
    }
}

#[derive(FromPyObject)]
struct Choices {
    direct: Option<bool>,
    nic: Option<String>,
    queues: u32,
    depth: u32,
    deadline: f64,
    tls: Option<(PathBuf, PathBuf, PathBuf)>,
}

#[pymethods]
impl Attachment {
    #[staticmethod]
    fn open(py: Python, control: &str, tenant: &str, choices: Choices, gpu: Option<u32>) -> PyResult<Self> {
        let deadline = Duration::try_from_secs_f64(choices.deadline)
            .map_err(|_| PyValueError::new_err("the deadline must be from 0.1 to 86,400 seconds"))?;
        let mut options = gpu::Options::default().lanes(gpu.map_or(Lanes::Cpu, Lanes::Gpu));
        options = options.queues(choices.queues).depth(choices.depth).deadline(deadline);
        if let Some(direct) = choices.direct {
            options = options.path(if direct { DataPath::Direct } else { DataPath::Staged });
        }
        if let Some((cert, key, ca)) = &choices.tls {
            options = options.tls(cert, key, ca);
        }
        if let Some(nic) = &choices.nic {
            options = options.nic(nic);
        }
        let launcher = py.detach(|| Launcher::new(&gpu::Client::attach(control, tenant, options)?));
        Ok(Self(Owned::new("client", Arc::new(launcher.map_err(from_client)?))))
    }

    /// The path, and why it is staged.
    fn path(&self) -> PyResult<(String, Option<String>)> {
        let launcher = self.launcher()?;
        Ok((launcher.client().data_path().to_string(), launcher.client().staged_reason().map(String::from)))
    }

    fn volumes(&self, py: Python) -> PyResult<Vec<Volume>> {
        Ok(self.detached(py, |launcher| launcher.client().volumes())?.into_iter().map(Volume).collect())
    }

    fn volume(&self, py: Python, name: &str) -> PyResult<Volume> {
        self.detached(py, |launcher| launcher.client().volume(name)).map(Volume)
    }

    fn register(&self, py: Python, address: u64, len_bytes: usize) -> PyResult<Registration> {
        // SAFETY: the package closes the registration before the memory is freed, and launches keep both.
        let buffer =
            self.detached(py, |launcher| unsafe { launcher.client().register(address, len_bytes) })?;
        Ok(Registration(Owned::new("registration", Arc::new(buffer))))
    }

    /// `table` is an offset, a count of rows, their size and their stride; `indices` an address, a count and a size.
    fn rows(
        &self,
        py: Python,
        call: Call,
        table: (u64, u64, u64, u64),
        indices: Option<(u64, u64, u32)>,
        address: u64,
    ) -> PyResult<Job> {
        let (offset, rows, row_bytes, stride) = table;
        let indices = indices.map(
            |(at, count, size)| if size == 4 { Indices::I32(at, count) } else { Indices::I64(at, count) },
        );
        self.launch(
            py,
            call,
            Work::Rows { table: Table { offset, rows, row_bytes, stride }, indices, address },
        )
    }

    /// `extents` holds an offset, an address and a length for each, as native 64-bit numbers.
    fn extents(&self, py: Python, call: Call, extents: &[u8], summed: bool) -> PyResult<Job> {
        let extent = |bytes: &[u8; 24]| {
            let [offset, address, len_bytes] = <[u64; 3]>::read_from_bytes(bytes).expect("of that size");
            Extent { offset, address, len_bytes }
        };
        let extents: Vec<_> = extents.as_chunks().0.iter().map(extent).collect();
        self.launch(py, call, Work::List { extents: &extents, summed })
    }

    fn flush(&self, py: Python, volume: &Volume) -> PyResult<()> {
        self.detached(py, |launcher| launcher.client().flush(&volume.0))
    }

    /// The name, offset, size and id of each file.
    fn files(&self, py: Python, volume: &Volume) -> PyResult<Vec<(String, u64, u64, u64)>> {
        let disk = self.disk(volume)?;
        let catalogue = py.detach(move || Catalogue::read(&*disk)).map_err(from_catalogue)?;
        Ok(catalogue.files().map(|file| (file.name.clone(), file.offset, file.size_bytes, file.id)).collect())
    }

    fn is_capturing(&self, py: Python, stream: usize) -> PyResult<bool> {
        // SAFETY: the package passes a stream of this GPU.
        self.detached(py, |launcher| launcher.is_capturing(unsafe { Stream::from_raw(stream) }))
    }

    fn check(&self, py: Python) -> PyResult<()> {
        self.detached(py, Launcher::check)
    }

    fn synchronize(&self, py: Python) -> PyResult<()> {
        let launcher = self.launcher()?;
        interruptibly(py, move |keep_waiting| launcher.synchronize(keep_waiting).map_err(from_client))
            .map(drop)
    }

    /// Ends what is still running, and keeps the replays of graphs from doing anything.
    fn close(&self, py: Python) {
        py.detach(|| self.0.take().inspect(|launcher| launcher.client().abort()).map(drop));
    }
}
