//! Reads a DLPack capsule. It stays unconsumed, and so holds the tensor's memory for as long as it lives.

use std::ffi::c_void;

use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

/// `DLTensor`, with which a `DLManagedTensor` starts.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`, of version 1.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

const READ_ONLY_OR_COPIED: u64 = 0b11;

/// The address, the shape, the strides in elements, the type's code, its bytes, and whether it can be written.
type Description = (u64, Vec<i64>, Option<Vec<i64>>, u8, u32, bool);

#[pyfunction]
pub fn describe_capsule(capsule: &Bound<PyCapsule>) -> PyResult<Description> {
    // SAFETY: the capsule's name promises the structure, and every version starts with its number.
    let (tensor, flags) = unsafe {
        if capsule.is_valid_checked(Some(c"dltensor_versioned")) {
            let managed = capsule.pointer_checked(Some(c"dltensor_versioned"))?;
            if managed.cast::<u32>().read() != 1 {
                return Err(PyBufferError::new_err("only version 1 of DLPack is known"));
            }
            let managed = managed.cast::<Versioned>().as_ref();
            (&managed.tensor, managed.flags)
        } else {
            (capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref(), 0)
        }
    };
    let bits = u32::from(tensor.bits) * u32::from(tensor.lanes);
    if !bits.is_multiple_of(8) {
        return Err(PyValueError::new_err("the tensor's elements are not whole bytes; view it as bytes"));
    }
    // SAFETY: DLPack gives each of the two arrays a number for every dimension.
    let numbers =
        |array: *const i64| (0..tensor.ndim as isize).map(|at| unsafe { *array.offset(at) }).collect();
    let strides = (!tensor.strides.is_null()).then(|| numbers(tensor.strides));
    let address = tensor.data as u64 + tensor.byte_offset;
    Ok((address, numbers(tensor.shape), strides, tensor.code, bits / 8, flags & READ_ONLY_OR_COPIED == 0))
}
