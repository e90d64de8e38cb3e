//! The bounds on what one document may hold. The range of a numeric field stands beside its struct.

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
