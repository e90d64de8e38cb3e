//! What a volume needs from others, who may be slow: its key, and its remote back end.

use std::sync::Arc;

use forebay_cipher::Key;
use forebay_document::{Backend, Volume};

use super::{Problem, Store, cipher, remote};
use crate::Service;
use crate::keys::Keys;
use crate::live::Live;

pub(crate) struct Supplies {
    pub key: Option<Arc<Key>>,
    /// A new connection, which [`super::Batch::adopt`] must be given so that it gets closed.
    pub(super) remote: Option<Arc<Store>>,
}

impl Supplies {
    /// `spec` is what the volume `name` is to become; `live` has what it is now, if anything.
    pub async fn gather(
        service: &Service,
        live: &Live,
        keys: &Keys,
        name: &str,
        spec: &Volume,
    ) -> Result<Self, Problem> {
        // Mistakes come first, so that a key that is late does not hide them.
        remote::options(&spec.fabric)?;
        cipher::check_size(spec)?;
        let key = match spec.cipher.key() {
            Some(secret) => Some(keys.get(secret).await?),
            None => None,
        };
        let remote = match &spec.backend {
            Backend::Remote(paths) if !can_stay_connected(live, name, spec) => {
                Some(remote::connect(service, keys, paths, &spec.fabric).await?)
            }
            _ => None,
        };
        Ok(Self { key, remote })
    }

    pub async fn discard(self, service: &Service) {
        if let Some(store) = self.remote {
            // Nothing was written, so nothing can be lost.
            let _ = store.close(service).await;
        }
    }
}

/// A namespace that looks too small may have grown, which a new connection is sure to see.
fn can_stay_connected(live: &Live, name: &str, spec: &Volume) -> bool {
    let Some(placement) = live.volumes.get(name).and_then(|slot| slot.placement()) else { return false };
    let old = &live.state.document.volumes[name];
    (&old.backend, &old.fabric) == (&spec.backend, &spec.fabric)
        && cipher::end_of(spec).is_none_or(|end| end <= placement.store.size_bytes())
}
