//! The local back ends that are open. Slices of one file or drive share it, because each would be refused
//! the other's lock.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use forebay_backends::OpenMode;
use forebay_document::PciAddress;

use super::store::StoreKey;
use super::{Problem, Store};
use crate::service::blocking;
use crate::support::locks::Locks;

#[derive(Default)]
pub(super) struct Stores {
    open: Mutex<Vec<Weak<Store>>>,
    /// Lets one at a time open each file or drive.
    opening: Locks,
}

impl Stores {
    /// `size_to_create` is asked if the file is missing. Unless it gives a size, that is an error.
    pub async fn file(
        &self,
        path: &Path,
        access: OpenMode,
        size_to_create: impl FnOnce() -> Result<Option<u64>, Problem>,
    ) -> Result<Arc<Store>, Problem> {
        let given = path.to_owned();
        let resolved = blocking(move || resolve(&given)).await;
        let _by_name = self.opening.lock(&format!("{resolved:?}")).await;
        let key = match blocking(move || StoreKey::of_path(&resolved)).await {
            Ok(key) => key,
            Err(error) => {
                let is_missing = error.kind() == ErrorKind::NotFound && !access.is_read_only();
                let create_bytes = if is_missing { size_to_create()? } else { None };
                return Ok(self.add(Store::file(path, access, create_bytes).await?));
            }
        };
        let _by_key = self.opening.lock(&format!("{key:?}")).await;
        match self.find(|store| store.is_file(key, access)) {
            Some(store) => store.grow(store.size_bytes()).await.map(|()| store),
            None => Ok(self.add(Store::file(path, access, None).await?)),
        }
    }

    pub async fn drive(&self, pci: PciAddress, nsid: u32, reactors: usize) -> Result<Arc<Store>, Problem> {
        let key = StoreKey::Drive { pci, nsid };
        let _by_key = self.opening.lock(&format!("{key:?}")).await;
        match self.find(|store| store.key == key) {
            Some(store) => Ok(store),
            None => Ok(self.add(Store::drive(pci, nsid, reactors).await?)),
        }
    }

    fn find(&self, is_it: impl Fn(&Store) -> bool) -> Option<Arc<Store>> {
        self.open
            .lock()
            .expect("nothing panics under it")
            .iter()
            .filter_map(Weak::upgrade)
            .find(|store| is_it(store))
    }

    fn add(&self, store: Arc<Store>) -> Arc<Store> {
        let mut open = self.open.lock().expect("nothing panics under it");
        open.retain(|store| store.strong_count() > 0);
        open.push(Arc::downgrade(&store));
        store
    }
}

/// One spelling for all paths through the same folder, whether or not the file exists. This blocks.
fn resolve(path: &Path) -> PathBuf {
    let folder = path.parent().and_then(|folder| folder.canonicalize().ok());
    folder.zip(path.file_name()).map_or_else(|| path.into(), |(folder, name)| folder.join(name))
}
