//! A GPU, through the CUDA driver and NVRTC. Both are loaded at run time, so one binary runs with or without them.

mod device;
mod engine;
mod event;
mod module;
mod nvrtc;

pub(super) use device::Gpu;
pub use nvrtc::{compile_cubin, load_nvrtc_from};
