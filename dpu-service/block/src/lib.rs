//! The block device interface and its buffers.
