//! A volume, as its tenant sees it.

use forebay_host_shim::Namespace;

/// Kernels name a volume by its [`Self::nsid`].
#[derive(Clone, Debug)]
pub struct Volume(pub(crate) Namespace);

impl Volume {
    pub fn name(&self) -> &str {
        &self.0.volume
    }

    pub fn nsid(&self) -> u32 {
        self.0.nsid
    }

    pub fn size_bytes(&self) -> u64 {
        self.0.size_bytes
    }

    pub fn block_size(&self) -> u32 {
        self.0.block_size
    }

    pub fn is_read_only(&self) -> bool {
        self.0.read_only
    }

    /// Whether the operator has marked its contents as expendable.
    pub fn is_scratch(&self) -> bool {
        self.0.scratch
    }
}
