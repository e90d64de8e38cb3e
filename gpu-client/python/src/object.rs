//! Names the bytes of a file, a value or a draft.

use forebay_catalogue as catalogue;
use pyo3::prelude::*;

#[pyclass(frozen, from_py_object)]
#[derive(Clone, Copy)]
pub struct Object(pub catalogue::Object);

#[pymethods]
impl Object {
    #[getter]
    fn key(&self) -> &[u8] {
        self.0.key.as_bytes()
    }

    #[getter]
    fn size_bytes(&self) -> u64 {
        self.0.size_bytes
    }

    /// That of a file.
    #[new]
    fn new(key: &[u8], size_bytes: u64) -> PyResult<Self> {
        let key = catalogue::Key::new(key)
            .ok_or(pyo3::exceptions::PyValueError::new_err("a key has 1 to 16 bytes"))?;
        Ok(Self(catalogue::Object { key, version: 0, size_bytes }))
    }
}
