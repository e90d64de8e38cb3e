//! The ciphers, through their public interface.

mod crash;
mod damage;
mod decryptor;
mod faults;
mod lifecycle;
mod rig;
mod threads;
mod xts;
