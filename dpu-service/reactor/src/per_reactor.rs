//! Values of which each reactor keeps its own.

use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::{Handle, Reactor};

/// Lets a shared object own one thread-bound `T` on each reactor that uses it.
///
/// Dropping the key drops the values, each on its own reactor. A `T` that holds its key's owner makes
/// a cycle, which [`Self::clear`] breaks.
pub struct PerReactor<T> {
    key: u64,
    holders: Mutex<Vec<Handle>>,
    value: PhantomData<fn() -> T>,
}

impl<T> Default for PerReactor<T> {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self { key: NEXT.fetch_add(1, Ordering::Relaxed), holders: Mutex::default(), value: PhantomData }
    }
}

impl<T: 'static> PerReactor<T> {
    /// This reactor's value, if it has one.
    pub fn get(&self, reactor: &Reactor) -> Option<Rc<T>> {
        reactor.locals().get(&self.key).cloned()?.downcast().ok()
    }

    /// This reactor's value, made on first use. This is a map look-up: keep the result on hot paths.
    pub fn get_or_init(&self, reactor: &Reactor, init: impl FnOnce() -> Rc<T>) -> Rc<T> {
        self.get(reactor).unwrap_or_else(|| {
            let value = init();
            reactor.locals().insert(self.key, value.clone());
            self.holders.lock().push(reactor.handle().clone());
            value
        })
    }

    /// Takes the value out of every reactor, runs `finish` on it there, and waits for them all.
    pub fn clear<F: Future<Output = ()> + 'static>(
        &self,
        finish: impl FnOnce(Rc<T>) -> F + Clone + Send + 'static,
    ) -> impl Future<Output = ()> + Send + 'static {
        let key = self.key;
        let holders = std::mem::take(&mut *self.holders.lock());
        let take = move |reactor: Reactor| {
            let value = reactor.locals().remove(&key).and_then(|value| value.downcast().ok());
            async move {
                if let Some(value) = value {
                    finish(value).await;
                }
            }
        };
        let calls: Vec<_> = holders.iter().map(|holder| holder.call(take.clone())).collect();
        async move {
            for call in calls {
                call.await;
            }
        }
    }
}

impl<T> Drop for PerReactor<T> {
    fn drop(&mut self) {
        let key = self.key;
        for holder in self.holders.get_mut() {
            holder.send(move |reactor| {
                // The value's destructor may use the map, so the borrow ends first.
                let value = reactor.locals().remove(&key);
                drop(value);
            });
        }
    }
}
