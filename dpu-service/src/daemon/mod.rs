//! The process: its command line, the wiring of its parts, and its life from the start to the last flush.

pub(crate) mod document;
mod listeners;
pub(crate) mod options;
pub(crate) mod process;
mod service;
mod systemd;
