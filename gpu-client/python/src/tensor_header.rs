//! The JSON header of a safetensors file, read and written by the format's own library.

use std::collections::HashMap;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use safetensors::tensor::{Metadata, TensorInfo};

/// A tensor's key, type and shape, and the start and end of its bytes, counted from the header's end.
type Entry = (String, String, Vec<usize>, usize, usize);

fn invalid(error: impl ToString) -> PyErr {
    PyValueError::new_err(error.to_string())
}

/// The tensors in the order of their bytes, which they cover exactly.
#[pyfunction]
pub fn parse_tensor_header(text: &[u8]) -> PyResult<Vec<Entry>> {
    let header: Metadata = serde_json::from_slice(text).map_err(invalid)?;
    let describe = |key: String| {
        let info = header.info(&key)?;
        Some((key, info.dtype.to_string(), info.shape.clone(), info.data_offsets.0, info.data_offsets.1))
    };
    Ok(header.offset_keys().into_iter().filter_map(describe).collect())
}

#[pyfunction]
pub fn format_tensor_header(
    entries: Vec<Entry>,
    metadata: Option<HashMap<String, String>>,
) -> PyResult<String> {
    let mut tensors = Vec::new();
    for (key, code, shape, start, end) in entries {
        let dtype = serde_json::from_value(code.into()).map_err(invalid)?;
        tensors.push((key, TensorInfo { dtype, shape, data_offsets: (start, end) }));
    }
    serde_json::to_string(&Metadata::new(metadata, tensors).map_err(invalid)?).map_err(invalid)
}
