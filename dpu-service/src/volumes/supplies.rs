//! What a volume needs from others, who may be slow: its key, and its remote back end.

use std::sync::Arc;

use forebay_cipher::{GcmOptions, Role};
use forebay_document::{Backend, Cipher, Volume};
use forebay_stack::Encryption;

use super::{Problem, Store, remote};
use crate::Service;
use crate::live::snapshot::Live;
use crate::secrets::cache::Keys;
use crate::state::usage::{end_of, format_of};

pub(crate) struct Supplies {
    /// Its GCM options are a reader's, until the volume has been checked.
    pub encryption: Encryption,
    pub(super) remote: Option<Arc<Store>>,
}

impl Supplies {
    /// `spec` is what the volume `name` is to become; `live` has what it is now, if anything. The future may
    /// be dropped at any time.
    pub async fn gather(
        service: &Service,
        live: &Live,
        keys: &Keys,
        name: &str,
        spec: &Volume,
    ) -> Result<Self, Problem> {
        // Mistakes come first, so that a key that is late does not hide them.
        remote::options(&spec.fabric)?;
        if let Some(size_bytes) = spec.size_bytes {
            format_of(&spec.cipher).stored_bytes(size_bytes)?;
        }
        let encryption = match &spec.cipher {
            Cipher::None => Encryption::None,
            Cipher::Xts { key, sector_size } => {
                Encryption::Xts { key: keys.get(key).await?, sector_size: *sector_size }
            }
            Cipher::Gcm { key, cache_bytes } => {
                let mut options = GcmOptions::new(Role::Reader);
                options.cache_bytes = cache_bytes.unwrap_or(options.cache_bytes);
                Encryption::Gcm { key: keys.get(key).await?, options }
            }
        };
        let remote = match (&spec.backend, connection_to_keep(live, name, spec)) {
            (Backend::Remote(_), Some(store)) => Some(store),
            (Backend::Remote(paths), None) => Some(remote::connect(service, keys, paths, spec).await?),
            _ => None,
        };
        Ok(Self { encryption, remote })
    }

    pub async fn discard(self, service: &Service) {
        if let Some(store) = self.remote {
            // Nothing was written, so nothing can be lost.
            let _ = store.release(service).await;
        }
    }
}

/// A namespace that looks too small may have grown, which a new connection is sure to see.
fn connection_to_keep(live: &Live, name: &str, spec: &Volume) -> Option<Arc<Store>> {
    let store = live.volumes.get(name)?.store()?;
    let old = &live.state.document.volumes[name];
    let is_alike =
        old.backend == spec.backend && old.fabric == spec.fabric && old.offset_bytes == spec.offset_bytes;
    let is_large_enough = end_of(spec).is_none_or(|end| end <= store.size_bytes());
    (is_alike && is_large_enough).then_some(store)
}
