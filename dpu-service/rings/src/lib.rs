//! The front end for queues that kernels fill.
