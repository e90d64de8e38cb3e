//! Turns errors into exceptions, and signals into the end of a wait.

use pyo3::exceptions::{PyException, PyFileNotFoundError, PyIndexError, PyKeyError, PyValueError};
use pyo3::prelude::*;

pyo3::create_exception!(
    forebay,
    Error,
    PyException,
    "The service, a volume or the data in it has failed a call."
);
pyo3::create_exception!(forebay._native, NoGpuError, Error, "No GPU can be used.");

pub fn from_client(error: forebay_gpu_client::Error) -> PyErr {
    use forebay_gpu_client::Error::*;
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    let text = causes.map(ToString::to_string).collect::<Vec<_>>().join(": ");
    match error {
        InvalidArgument(_) => PyValueError::new_err(text),
        NoGpu(_) => NoGpuError::new_err(text),
        Io { status, .. } if status.kind() == forebay_gpu_client::Status::KEY_DOES_NOT_EXIST => {
            PyFileNotFoundError::new_err(text)
        }
        BadIndex { .. } => PyIndexError::new_err(text),
        _ => Error::new_err(text),
    }
}

pub fn from_catalogue(error: forebay_catalogue::Error) -> PyErr {
    use forebay_catalogue::Error::*;
    let text = error.to_string();
    match error {
        _ if error.is_of_contents() => {
            Error::new_err(format!("{text}; erase_volume=True starts anew, and loses that"))
        }
        BadName(..) | Invalid(_) => PyValueError::new_err(text),
        Missing(_) | NotPinned(_) => PyKeyError::new_err(text),
        NotFound(..) => PyFileNotFoundError::new_err(text),
        Source(_, cause) => std::io::Error::new(cause.kind(), text).into(),
        _ => Error::new_err(text),
    }
}

/// Runs `wait` without the GIL. Its argument says whether to go on, which it does until a signal's handler raises.
pub fn interruptibly<T: Send>(
    py: Python,
    wait: impl FnOnce(&mut dyn FnMut() -> bool) -> PyResult<T> + Send,
) -> PyResult<T> {
    let mut signals = Ok(());
    let result = py.detach(|| {
        wait(&mut || {
            signals = Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()));
            signals.is_ok()
        })
    });
    signals.and(result)
}
