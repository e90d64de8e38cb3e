//! The real binaries, as separate processes, in temporary folders and on loopback.

mod apply;
mod ciphers;
mod grpc;
mod harness;
mod lifecycle;
