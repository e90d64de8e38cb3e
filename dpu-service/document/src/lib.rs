//! The TOML document that configures a service: its model, reader, rules and export. No I/O.
//!
//! [`parse`] gives a [`Document`] whose paths are absolute and whose rules hold. Its `Display` is the
//! export, which parses back to an equal document from any folder. Whoever finds a fault later, such as
//! a wrong key, names the field in a [`Fault`] and has [`Lines`] find its line.

mod access;
mod address;
mod booking;
mod changes;
mod error;
mod export;
mod model;
mod read;
mod rules;
mod scheduling;
mod security;
mod table;
mod text;
pub mod units;

use std::path::Path;

pub use access::{Access, client_name};
pub use address::{Backend, Endpoint, PciAddress, RemotePath, Secret, Transport, check_nqn};
pub use changes::{Action, Change};
pub use error::{Error, Fault, Lines};
pub use model::{AnaState, Cipher, Document, Fabric, Limit, Target, Tenant, Volume};
pub use rules::describe_overlap;
pub use scheduling::{Caps, Class, Pool, Rates, Terms};
pub use security::{FabricKeys, Host};

// limit: document.document-bytes
pub const MAX_DOCUMENT_BYTES: usize = 4 << 20;
// limit: document.listeners
pub const MAX_LISTENERS: usize = 64;
// limit: document.pools
pub const MAX_POOLS: usize = 4096;
// limit: document.tenants
pub const MAX_TENANTS: usize = 4096;
// limit: document.volumes
pub const MAX_VOLUMES: usize = 4096;
/// For each of `hosts`, `uids`, `clients`, `readers`, `admins` and `viewers`.
// limit: document.list-len
pub const MAX_LIST_LEN: usize = 1024;
// limit: document.paths
pub const MAX_PATHS: usize = 16;
// limit: document.nsid
pub const MAX_NSID: u32 = 4096;
// limit: document.name-bytes
pub const MAX_NAME_BYTES: usize = 64;
// limit: document.string-bytes
pub const MAX_STRING_BYTES: usize = 4096;
/// For each of a volume's `size` and `offset`.
// limit: document.volume-bytes
pub const MAX_VOLUME_BYTES: u64 = 1 << 60;

/// Reads a document as it was saved. Relative paths in it start at `folder`, which is absolute. If that
/// is empty, they are refused.
pub fn parse(bytes: &[u8], folder: &Path) -> Result<(Document, Lines), Error> {
    let text = text::decode(bytes)?;
    let tree = text::parse_toml(&text)?;
    let lines = Lines::index(&text, &tree);
    let document = read::document(&tree, folder).and_then(|document| document.check().map(|()| document));
    match document {
        Ok(document) => Ok((document, lines)),
        Err(fault) => Err(lines.locate(fault)),
    }
}
