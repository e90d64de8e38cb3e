//! Encrypted volumes over any block device. `docs/security.md` has the threat model, and
//! `docs/formats.md` the formats.

mod aws_lc;
mod error;
mod gcm;
mod join;
mod key;
mod xts;

pub use error::CipherError;
pub use gcm::{Contents, Gcm, GcmInfo, GcmOptions, Role, Scrubbed, Writer};
pub use key::{Key, KeyError};
pub use xts::Xts;
