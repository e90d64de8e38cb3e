//! Encrypted volumes over any block device.
