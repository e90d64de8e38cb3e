//! The layout of the rings that kernels share with the service.
