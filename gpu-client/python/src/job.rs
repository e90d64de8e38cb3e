//! One launch, as Python asks about it.

use std::sync::Arc;

use forebay_gpu_client as gpu;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::{from_client, interruptibly};
use crate::owned::Owned;

enum State {
    OnStream(Owned<Arc<gpu::Job>>),
    /// CPU lanes have run it.
    Finished(Mutex<Result<(), gpu::Error>>),
}

#[pyclass(frozen)]
pub struct Job(State);

impl Job {
    pub fn on_stream(job: gpu::Job) -> Self {
        Self(State::OnStream(Owned::new("client", Arc::new(job))))
    }

    pub fn finished(result: Result<(), gpu::Error>) -> Self {
        Self(State::Finished(result.into()))
    }

    fn launch(&self) -> PyResult<Option<Arc<gpu::Job>>> {
        match &self.0 {
            State::OnStream(job) => job.with(|job| Some(job.clone())),
            State::Finished(_) => Ok(None),
        }
    }
}

#[pymethods]
impl Job {
    fn is_done(&self) -> PyResult<bool> {
        Ok(self.launch()?.is_none_or(|job| job.is_done()))
    }

    fn wait(&self, py: Python) -> PyResult<()> {
        let Some(job) = self.launch()? else { return Ok(()) };
        interruptibly(py, move |keep_waiting| Ok(job.wait(keep_waiting))).map(drop)
    }

    /// Waits, and reports a failure once.
    fn result(&self, py: Python) -> PyResult<()> {
        match &self.0 {
            State::OnStream(job) => {
                let job = job.with(|job| job.clone())?;
                let finish = |keep_waiting: &mut dyn FnMut() -> bool| match job.wait(keep_waiting) {
                    true => job.result().map(drop).map_err(from_client),
                    false => Ok(()),
                };
                interruptibly(py, finish)
            }
            State::Finished(result) => std::mem::replace(&mut *result.lock(), Ok(())).map_err(from_client),
        }
    }

    /// Stops it, for a caller that raises an exception of its own.
    fn abandon(&self, py: Python) -> PyResult<()> {
        if let Some(job) = self.launch()? {
            py.detach(move || job.abandon());
        }
        Ok(())
    }
}
