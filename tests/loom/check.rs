//! Runs a model as it is, and then with each of its orderings weakened in turn, to show that it can fail.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::panic::{self, Location};
use std::sync::Once;

/// A file and a line.
type Site = (&'static str, u32);

const PREEMPTIONS: usize = 2;

thread_local! {
    static SITES: RefCell<BTreeSet<Site>> = const { RefCell::new(BTreeSet::new()) };
    static WEAKENED: Cell<Option<Site>> = const { Cell::new(None) };
}

pub fn is_weakened(site: Site) -> bool {
    SITES.with_borrow_mut(|sites| sites.insert(site));
    WEAKENED.get() == Some(site)
}

/// The same for the line of the service that has called an atomic or a lock.
#[track_caller]
pub fn is_caller_weakened() -> bool {
    is_weakened((Location::caller().file(), Location::caller().line()))
}

/// Memory that is not atomic. Two uses that nothing orders fail the model, unless both are reads.
#[derive(Default)]
pub struct Plain(loom::cell::UnsafeCell<u64>);

// SAFETY: a model's threads take turns on one real thread.
unsafe impl Sync for Plain {}

impl Plain {
    pub fn read(&self) -> u64 {
        // SAFETY: as above.
        self.0.with(|value| unsafe { *value })
    }

    pub fn write(&self, new: u64) {
        // SAFETY: as above.
        self.0.with_mut(|value| unsafe { *value = new });
    }
}

/// Runs each of `threads` on `shared` at once, and gives it back when all have ended.
pub fn race<T: 'static, const N: usize>(shared: T, threads: [fn(&T); N]) -> T {
    let shared = std::rc::Rc::new(shared);
    let start = |work: fn(&T)| {
        let shared = shared.clone();
        loom::thread::spawn(move || work(&shared))
    };
    threads.map(start).into_iter().for_each(|thread| thread.join().unwrap());
    std::rc::Rc::into_inner(shared).unwrap()
}

fn explore(model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(PREEMPTIONS);
    builder.check(move || {
        crate::sync::atomic::start_execution();
        model();
    });
}

/// The model must hold. For each time that `files` names one, a weakening in it must make the model fail.
pub fn holds_and_needs(files: &[&str], model: fn()) {
    static QUIET: Once = Once::new();
    QUIET.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if WEAKENED.get().is_none() {
                report(panic)
            }
        }));
    });
    explore(model);
    let mut missing = files.to_vec();
    for site in SITES.take() {
        let Some(index) = missing.iter().position(|file| site.0.ends_with(file)) else { continue };
        let name = missing[index];
        // On a thread of its own, since a failure leaves loom's state behind.
        let weakened = std::thread::spawn(move || {
            WEAKENED.set(Some(site));
            explore(model);
        });
        if weakened.join().is_err() {
            println!("it fails if {name}:{} is weakened", site.1);
            missing.remove(index);
        }
    }
    assert!(missing.is_empty(), "the model holds though orderings in {missing:?} are weakened");
}
