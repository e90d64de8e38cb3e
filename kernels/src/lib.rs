//! The device header, the built-in kernels and their CPU build.
