//! Keeps a volume's store at hand for one turn of a reactor, since finding it writes words that all reactors share.

use std::cell::RefCell;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;

use forebay_reactor::Reactor;
use forebay_store::{Recent, Store};

/// Its clones are counted on this reactor alone.
#[derive(Clone)]
pub(crate) struct LocalStore(Rc<(Arc<Store>, Recent)>);

impl LocalStore {
    pub fn new(store: Arc<Store>) -> Self {
        Self(Rc::new((store, Recent::default())))
    }

    pub fn recent(&self) -> &Recent {
        &self.0.1
    }
}

impl Deref for LocalStore {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.0.0
    }
}

#[derive(Default)]
pub(crate) struct RecentStore(Rc<RefCell<Option<LocalStore>>>);

impl RecentStore {
    pub fn get(&self) -> Option<LocalStore> {
        self.0.borrow().clone().filter(|store| !store.is_retired())
    }

    pub fn keep(&self, reactor: &Reactor, store: LocalStore) {
        self.0.replace(Some(store.clone()));
        let kept = self.0.clone();
        reactor.spawn(async move {
            kept.take();
            store.recent().close();
        });
    }
}
