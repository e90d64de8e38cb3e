//! Attachments, buffers and kernels for applications.
