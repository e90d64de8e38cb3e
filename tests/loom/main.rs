//! loom models of the service's own source files, which `build.rs` points at [`atomic`] and [`lock`].

/// One of the service's files as a module, with `extra` items that may see its private ones.
macro_rules! service_file {
    ($name:ident $(, $extra:item)*) => {
        #[allow(dead_code, unused_imports, reason = "a model uses a part of it")]
        pub mod $name {
            include!(concat!(env!("OUT_DIR"), "/", stringify!($name), ".rs"));
            $($extra)*
        }
    };
}

mod atomic;
mod check;
mod inbox;
mod lock;
mod quota;
mod ring;
mod slots;

// What the files expect at the root of their crates.
use forebay_cipher::CipherError;
use forebay_reactor::Reactor;
use forebay_rings::{Link, LinkOp, Place};
use quota::{Backlog, Cost, Limits, limits, meter, share, terms};
