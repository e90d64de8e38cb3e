//! What clients ask of a store through their rings, and what it answers.
//!
//! An object's bytes move in reads and writes that carry its [`Key`]. Everything else is a [`Call`], which travels in
//! the payload of one command and gets a [`Reply`] or an [`Error`] there. `docs/formats.md` has the encoding.

#![forbid(unsafe_code)]

mod call;
mod error;
mod key;
mod name;

pub use call::{
    Call, FileInfo, Group, Kind, MAX_CALL_BYTES, MIN_REPLY_BYTES, Placement, Reply, Stat, Step, Usage,
};
pub use error::{Error, Limit};
pub use key::Key;
pub use name::{MAX_NAME_BYTES, NameFault, check_name};
