//! Hints to the CPU's cache.

/// How far off the read is that a hint announces.
#[derive(Clone, Copy)]
pub enum Lead {
    /// Other commands come first, so load only what takes longest: addresses, and the first bytes.
    Later,
    Next,
}

/// Starts loading the block at `address`, which need not be valid.
#[inline]
pub fn prefetch_block(address: *const u8, lead: Lead) {
    match lead {
        Lead::Later => prefetch_lines::<2>(address),
        Lead::Next => prefetch_lines::<24>(address),
    }
}

/// The same for a block that is about to be overwritten.
#[inline]
pub fn prefetch_destination(address: *const u8) {
    prefetch_lines::<16>(address);
}

/// The CPU's own prefetcher follows on, up to the page's end. Asking for all of a block would stall the
/// core until lines arrive.
#[inline(always)]
fn prefetch_lines<const COUNT: usize>(address: *const u8) {
    (0..COUNT).for_each(|line| prefetch_line(address.wrapping_add(64 * line)));
}

/// Starts loading the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch_line<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults and changes no memory.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T1);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}
