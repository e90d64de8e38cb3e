//! What the paths' targets say of their write caches, which tells after a crash whether unflushed writes are
//! still there. Any thread may ask.

use std::sync::Arc;

use forebay_volume::{Cache, CacheProbe};

use super::RemoteNamespace;
use super::device::Core;
use super::path::Role;

impl Core {
    /// Writes may have taken any path, so it is known only while all are up and agree.
    fn cache(&self) -> Cache {
        let paths = self.paths();
        let routes = paths.iter().filter(|path| matches!(path.role, Role::Listed | Role::Discovered));
        let caches = routes.map(|path| path.association().map_or(Cache::Unknown, |it| *it.cache.lock()));
        caches.reduce(|one, other| if one == other { one } else { Cache::Unknown }).unwrap_or_default()
    }
}

impl RemoteNamespace {
    pub fn cache_probe(&self) -> CacheProbe {
        let core = Arc::downgrade(&self.remote.core);
        Arc::new(move || core.upgrade().map_or(Cache::Unknown, |core| core.cache()))
    }

    /// Has the next flush also cover what an earlier process left in the targets' caches.
    pub fn inherit_unflushed(&self) {
        self.remote.core.strays.add();
    }
}
