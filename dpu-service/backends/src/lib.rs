//! RAM, file and block device back ends.
