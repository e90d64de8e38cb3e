//! The ciphers, through their public interface.

mod crash;
mod decryptor;
mod rig;
mod threads;
