//! Atomics that loom follows, but that have the size of real ones and are valid as zeros, so that they can
//! lie in mapped memory. Each holds the number of one of loom's, from its first use on.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
pub use std::sync::atomic::Ordering;
use std::sync::atomic::{self as real, Ordering::Relaxed};

use loom::sync::atomic::AtomicU64 as Word;

use crate::check::is_caller_weakened;

/// loom takes the making of an atomic for a write, so all are made before a model starts a thread.
const WORDS: usize = 24;

thread_local! {
    // All of a model's threads run on this one.
    static POOL: RefCell<Vec<Rc<Word>>> = const { RefCell::new(Vec::new()) };
    static USED: Cell<u8> = const { Cell::new(0) };
}

pub fn start_execution() {
    POOL.set((0..WORDS).map(|_| Rc::default()).collect());
    USED.set(0);
}

fn word(number: &real::AtomicU8) -> Rc<Word> {
    if number.load(Relaxed) == 0 {
        USED.set(USED.get() + 1);
        number.store(USED.get(), Relaxed);
    }
    POOL.with_borrow(|pool| pool[usize::from(number.load(Relaxed)) - 1].clone())
}

#[track_caller]
fn actual(order: Ordering) -> Ordering {
    if order != Relaxed && is_caller_weakened() { Relaxed } else { order }
}

#[track_caller]
pub fn fence(order: Ordering) {
    if actual(order) != Relaxed {
        loom::sync::atomic::fence(order);
    }
}

/// Weakened, one that is relaxed already becomes a load and a store.
#[track_caller]
fn change(
    number: &real::AtomicU8,
    value: u64,
    order: Ordering,
    operation: fn(&Word, u64, Ordering) -> u64,
) -> u64 {
    let word = word(number);
    if order == Relaxed && is_caller_weakened() {
        let copy = Word::new(word.load(Relaxed));
        let old = operation(&copy, value, Relaxed);
        word.store(copy.into_inner(), Relaxed);
        return old;
    }
    operation(&word, value, actual(order))
}

/// Only a load if the bits are set already. loom could put a write of the old value after a later store,
/// which no processor does, and a lock would then stay taken.
fn set_bits(word: &Word, bits: u64, order: Ordering) -> u64 {
    let (Ok(old) | Err(old)) =
        word.fetch_update(order, Relaxed, |old| (old & bits != bits).then_some(old | bits));
    old
}

macro_rules! changes {
    ($value:ty, $narrow:expr, $($operation:ident),*) => {$(
        #[track_caller]
        pub fn $operation(&self, value: $value, order: Ordering) -> $value {
            $narrow(change(&self.0, value.into(), order, Word::$operation))
        }
    )*};
}

macro_rules! atomic {
    ($name:ident, $value:ty, $align:literal, $narrow:expr) => {
        #[derive(Default)]
        #[repr(C, align($align))]
        pub struct $name(real::AtomicU8);

        #[allow(dead_code, reason = "each file uses some")]
        impl $name {
            pub fn new(value: $value) -> Self {
                let this = Self::default();
                this.store(value, Relaxed);
                this
            }

            /// # Safety
            /// As for the real one. The memory starts as zeros, and is used only through this type.
            pub unsafe fn from_ptr<'a>(pointer: *mut $value) -> &'a Self {
                // SAFETY: the caller's promise.
                unsafe { &*pointer.cast() }
            }

            #[track_caller]
            pub fn load(&self, order: Ordering) -> $value {
                $narrow(word(&self.0).load(actual(order)))
            }

            #[track_caller]
            pub fn store(&self, value: $value, order: Ordering) {
                word(&self.0).store(value.into(), actual(order));
            }

            changes!($value, $narrow, swap, fetch_and, fetch_add, fetch_sub);

            #[track_caller]
            pub fn fetch_or(&self, value: $value, order: Ordering) -> $value {
                $narrow(change(&self.0, value.into(), order, set_bits))
            }
        }

        impl From<$value> for $name {
            fn from(value: $value) -> Self {
                Self::new(value)
            }
        }
    };
}

atomic!(AtomicBool, bool, 1, |word| word != 0);
atomic!(AtomicU32, u32, 4, |word| word as u32);
atomic!(AtomicU64, u64, 8, |word| word);
