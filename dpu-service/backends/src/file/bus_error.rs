//! Copies from a file's mapping that survive SIGBUS, which is what a read gets once somebody has cut the
//! file short. The handler puts zeros in the mapping's place, so that the copy ends, and sets a flag.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering, compiler_fence, fence};
use std::{io, mem};

/// Set for good once a mapping no longer shows its file.
#[derive(Default)]
pub(super) struct Flag(AtomicBool);

impl Flag {
    pub fn is_set(&self) -> bool {
        // Relaxed: `copy` fences where the order matters.
        self.0.load(Ordering::Relaxed)
    }
}

type Source = (NonNull<[u8]>, *const Flag);

thread_local! {
    /// The mapping that this thread is copying from. It needs no setting up, so the handler may read it.
    static COPYING: Cell<Option<Source>> = const { Cell::new(None) };
}

static EARLIER: OnceLock<Result<libc::sigaction, i32>> = OnceLock::new();

pub(super) fn install() -> io::Result<()> {
    // SAFETY: all zeros are a valid `sigaction`, and the handler makes only calls that are safe in one.
    let earlier = EARLIER.get_or_init(|| unsafe {
        let (mut ours, mut earlier): (libc::sigaction, libc::sigaction) = mem::zeroed();
        ours.sa_sigaction = (handle as *const ()).expose_provenance();
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        match libc::sigaction(libc::SIGBUS, &ours, &mut earlier) {
            0 => Ok(earlier),
            _ => Err(io::Error::last_os_error().raw_os_error().unwrap_or(0)),
        }
    });
    earlier.map(drop).map_err(io::Error::from_raw_os_error)
}

/// Fills `buf` from `offset` in `mapping`, and says whether those were the file's bytes. It misses a cut
/// within the last page.
///
/// # Safety
/// [`install`] must have succeeded. The range must lie within `mapping`, which the caller must own, never
/// write to, and always pair with the same `flag`.
#[inline]
pub(super) unsafe fn copy(mapping: NonNull<[u8]>, offset: usize, buf: &mut [u8], flag: &Flag) -> bool {
    COPYING.set(Some((mapping, flag)));
    // The handler runs on this thread, so only the compiler could move the copy out of its sight.
    compiler_fence(Ordering::SeqCst);
    // SAFETY: the caller's promise.
    unsafe { mapping.cast::<u8>().add(offset).as_ptr().copy_to_nonoverlapping(buf.as_mut_ptr(), buf.len()) };
    // The page that a cut goes through reads as zeros beyond it, with no signal. The last page gives one.
    fence(Ordering::Acquire);
    // SAFETY: within the mapping.
    unsafe { mapping.cast::<u8>().add(mapping.len() - 1).read_volatile() };
    compiler_fence(Ordering::SeqCst);
    COPYING.set(None);
    // Pairs with the fence in `handle`: had we read another thread's zeros, we see its flag.
    fence(Ordering::Acquire);
    !flag.is_set()
}

extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    // SAFETY: the kernel gives a valid `info`. `copy` borrows the flag, and its caller owns the mapping, for
    // as long as `COPYING` names them.
    unsafe {
        if let Some((mapping, flag)) = COPYING.get()
            && (*info).si_addr().addr().wrapping_sub(mapping.addr().get()) < mapping.len()
        {
            (*flag).0.store(true, Ordering::Relaxed);
            fence(Ordering::SeqCst);
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED | libc::MAP_NORESERVE;
            if libc::mmap(mapping.as_ptr().cast(), mapping.len(), libc::PROT_READ, flags, -1, 0)
                != libc::MAP_FAILED
            {
                return;
            }
        }
        // Not ours: it goes to whoever had the signal before.
        match EARLIER.get() {
            Some(Ok(earlier)) => _ = libc::sigaction(signal, earlier, ptr::null_mut()),
            _ => _ = libc::signal(signal, libc::SIG_DFL),
        }
        libc::raise(signal);
    }
}
