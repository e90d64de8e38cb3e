//! A value that one process has opened, and only that process may use or end.

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::Error;

pub struct Owned<T> {
    what: &'static str,
    process: u32,
    value: Mutex<Option<T>>,
}

impl<T> Owned<T> {
    pub fn new(what: &'static str, value: T) -> Self {
        Self { what, process: std::process::id(), value: Mutex::new(Some(value)) }
    }

    fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// `action` must not wait for the GIL.
    pub fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> PyResult<R> {
        if self.is_inherited() {
            return Err(Error::new_err(format!(
                "the {} was made before a fork; attach in this process",
                self.what
            )));
        }
        self.value
            .lock()
            .as_mut()
            .map(action)
            .ok_or_else(|| Error::new_err(format!("the {} is closed", self.what)))
    }

    pub fn take(&self) -> Option<T> {
        if self.is_inherited() { None } else { self.value.lock().take() }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // A child shares the sockets and the rings, so ending them would end them for its parent.
        if self.is_inherited() {
            std::mem::forget(self.value.get_mut().take());
        }
    }
}
