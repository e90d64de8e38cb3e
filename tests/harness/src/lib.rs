//! What the tests of real processes share: a service in a temporary folder, and the ways to reach it.
//! `service_process.py` is its counterpart for Python.

#![forbid(unsafe_code)]

pub mod host;
pub mod prefix;
mod process;
mod service;
pub mod shared_cache;

pub use forebay_doubles::skip;
pub use process::{Outcome, binary, eventually};
pub use service::{Service, document, volume};
