//! Closing an attachment, which Ctrl-C must not have to wait for; and the exit status if that fails unheard.

use std::sync::Arc;
use std::time::{Duration, Instant};

use forebay_gpu_client::Launcher;
use pyo3::prelude::*;

use crate::errors::{Error, from_client, interruptibly};
use crate::worker::{Abandoned, GRACE, Worker};

/// How long a flush may take after Ctrl-C.
const HURRIED_FLUSH: Duration = Duration::from_secs(2);
/// What Python itself exits with if it cannot flush its standard output.
const UNFLUSHED_STATUS: i32 = 120;

/// Waits for the calls, flushes, detaches, and gives the first failure. Whatever happens, the attachment ends.
pub fn close(py: Python, launcher: Arc<Launcher>, abandoned: &Abandoned, hurried: bool) -> PyResult<()> {
    let began = Instant::now();
    let waited = interruptibly(py, |keep_waiting| {
        Ok(launcher.wait_unless_interrupted(|| keep_waiting() && !(hurried && began.elapsed() > GRACE)))
    });
    if !matches!(waited, Ok(true)) {
        py.detach(|| launcher.interrupt(None));
    }
    // A change that was interrupted gets a moment to free its drafts, which otherwise wait for the attachment to end.
    let settled = abandoned.wait_for(py, GRACE);
    let hurried = hurried || waited.is_err() || settled.is_err();
    let flushed = flush(py, &launcher, if hurried { HURRIED_FLUSH } else { Duration::MAX });
    py.detach(|| launcher.client().abort());
    let finished = interruptibly(py, |keep_waiting| {
        launcher.wait(keep_waiting);
        launcher.check_all().map_err(from_client)
    });
    // Detaching waits for the commands that are left in the service.
    let is_clean = !hurried && matches!((&settled, &flushed, &finished), (Ok(true), Ok(()), Ok(())));
    let patience = if is_clean { Duration::MAX } else { GRACE };
    let detached =
        Worker::start(move |_| drop(launcher)).and_then(|mut worker| worker.wait_for(py, patience));

    // Each later exception shows the one before as its cause.
    let errors = [finished.err(), flushed.err(), waited.err(), settled.err(), detached.err()];
    let chain = |earlier: PyErr, later: PyErr| {
        later.set_cause(py, Some(earlier));
        later
    };
    errors.into_iter().flatten().reduce(chain).map_or(Ok(()), Err)
}

fn flush(py: Python, launcher: &Launcher, patience: Duration) -> PyResult<()> {
    let client = launcher.client().clone();
    let mut worker = Worker::start(move |_| client.close_idle())?;
    let late = || Error::new_err("writes may be lost, since Ctrl-C has left no time for their flush");
    worker.wait_for(py, patience)?.ok_or_else(late)?.map_err(from_client)
}

/// For a failure that no code can catch: one in a finalizer.
#[pyfunction]
pub fn fail_at_exit() {
    extern "C" fn exit() {
        std::process::exit(UNFLUSHED_STATUS);
    }
    // SAFETY: the GIL is held, and the function uses nothing of Python's. It is refused only if 32 are registered.
    unsafe { pyo3::ffi::Py_AtExit(Some(exit)) };
}
