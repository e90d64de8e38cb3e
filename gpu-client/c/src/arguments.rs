//! Checks the pointers and strings that C passes in.

use std::ffi::{CStr, c_char};

use crate::failure::{Failure, invalid};

pub(crate) fn given<T>(name: &str, value: Option<T>) -> Result<T, Failure> {
    value.ok_or_else(|| invalid(format!("`{name}` is NULL")))
}

/// # Safety
/// `text` is null, or a terminated string that outlives the result.
pub(crate) unsafe fn text<'a>(name: &str, text: *const c_char) -> Result<Option<&'a str>, Failure> {
    // SAFETY: the caller's promise.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    text.map(|text| text.to_str().map_err(|_| invalid(format!("`{name}` is not UTF-8")))).transpose()
}

/// # Safety
/// As for [`text`].
pub(crate) unsafe fn required<'a>(name: &str, pointer: *const c_char) -> Result<&'a str, Failure> {
    // SAFETY: the caller's promise.
    given(name, unsafe { text(name, pointer)? })
}

/// # Safety
/// Unless it is null or `count` is zero, `start` points to so many items that outlive the result.
pub(crate) unsafe fn items<'a, T>(name: &str, start: *const T, count: usize) -> Result<&'a [T], Failure> {
    if count == 0 {
        return Ok(&[]);
    }
    // SAFETY: the caller's promise.
    given(name, (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start, count) }))
}
