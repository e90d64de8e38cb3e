//! A type-erased future whose memory is recycled, so that an I/O costs no heap allocation.

use std::alloc::{self, Layout};
use std::cell::RefCell;
use std::pin::Pin;
use std::ptr::NonNull;
use std::task::{Context, Poll};

const ALIGN: usize = 64;
/// Bounds what a burst leaves cached on a thread, per size class.
const CACHED_BYTES: usize = 16 << 20;

/// Free allocations of this thread, indexed by the logarithm of their size.
struct FreeLists([Vec<NonNull<u8>>; 32]);

thread_local! {
    static FREE: RefCell<FreeLists> = const { RefCell::new(FreeLists([const { Vec::new() }; 32])) };
}

fn layout(class: usize) -> Layout {
    Layout::from_size_align(1 << class, ALIGN).expect("a future is smaller than 2 GiB")
}

impl Drop for FreeLists {
    fn drop(&mut self) {
        for (class, list) in self.0.iter().enumerate() {
            for memory in list {
                // SAFETY: the list holds only unused allocations made with this layout.
                unsafe { alloc::dealloc(memory.as_ptr(), layout(class)) };
            }
        }
    }
}

/// What `Pin<Box<dyn Future>>` is, without the allocator: the result of methods on data-path traits.
#[must_use = "an operation does nothing until it is awaited"]
pub struct Op<'a, T>(State<'a, T>);

enum State<'a, T> {
    Ready(Option<T>),
    Running { future: NonNull<dyn Future<Output = T> + 'a>, class: usize },
}

impl<'a, T> Op<'a, T> {
    /// An operation that has already finished.
    pub fn ready(value: T) -> Self {
        Self(State::Ready(Some(value)))
    }

    pub fn new<F: Future<Output = T> + 'a>(future: F) -> Self {
        const { assert!(align_of::<F>() <= ALIGN) };
        let class = const { size_of::<F>().next_power_of_two().ilog2() as usize }.max(6);
        let cached = FREE.try_with(|free| free.borrow_mut().0[class].pop()).ok().flatten();
        let memory = cached.unwrap_or_else(|| {
            // SAFETY: the layout's size is not zero.
            NonNull::new(unsafe { alloc::alloc(layout(class)) })
                .unwrap_or_else(|| alloc::handle_alloc_error(layout(class)))
        });
        let slot = memory.cast::<F>();
        // SAFETY: the allocation is unused, and large and aligned enough for an `F`.
        unsafe { slot.write(future) };
        Self(State::Running { future: slot, class })
    }
}

impl<T> Unpin for Op<'_, T> {}

impl<T> Future for Op<'_, T> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        match &mut self.get_mut().0 {
            State::Ready(value) => Poll::Ready(value.take().expect("polled after completion")),
            // SAFETY: we own the future, and it stays at this address until `drop`.
            State::Running { future, .. } => unsafe { Pin::new_unchecked(future.as_mut()) }.poll(cx),
        }
    }
}

impl<T> Drop for Op<'_, T> {
    fn drop(&mut self) {
        let State::Running { future, class } = self.0 else { return };
        // SAFETY: `new` initialised the future, and nothing uses it after this.
        unsafe { future.drop_in_place() };
        let memory = future.cast::<u8>();
        let cached = FREE.try_with(|free| {
            let list = &mut free.borrow_mut().0[class];
            (list.len() << class < CACHED_BYTES).then(|| list.push(memory))
        });
        if !matches!(cached, Ok(Some(()))) {
            // SAFETY: `new` made the allocation with this layout, and it is in no list.
            unsafe { alloc::dealloc(memory.as_ptr(), layout(class)) };
        }
    }
}
