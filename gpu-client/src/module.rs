//! Compiled kernels, and launching them.

use std::ops::RangeInclusive;

use zerocopy::{Immutable, IntoBytes};

use crate::Error;
use crate::engine::{Kernels, Shape, Stream};

// limit: kernel.block-threads
const BLOCK_THREADS: RangeInclusive<u32> = 1..=1024;

/// A kernel's argument: a number, an address, or a `#[repr(C)]` structure of such.
pub trait Argument {
    fn bytes(&self) -> &[u8];
}

impl<T: IntoBytes + Immutable> Argument for T {
    fn bytes(&self) -> &[u8] {
        self.as_bytes()
    }
}

pub struct Module {
    pub(crate) kernels: Box<dyn Kernels>,
    pub(crate) names: Vec<String>,
}

impl Module {
    /// Runs a kernel and waits for it.
    ///
    /// # Safety
    /// The arguments must be those that the kernel declares, and it must touch only memory that it may.
    pub unsafe fn launch(&self, name: &str, shape: Shape, args: &[&dyn Argument]) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.start(name, shape, args, None) }
    }

    /// Given a stream, a GPU does not wait.
    ///
    /// # Safety
    /// As for [`Self::launch`], until the kernel has run.
    pub(crate) unsafe fn start(
        &self,
        name: &str,
        shape: Shape,
        args: &[&dyn Argument],
        stream: Option<Stream>,
    ) -> Result<(), Error> {
        let Some(index) = self.names.iter().position(|known| known == name) else {
            return Err(Error::InvalidArgument(format!(
                "no kernel {name:?} was compiled, only {:?}",
                self.names
            )));
        };
        let threads = shape.block.iter().fold(1u32, |threads, side| threads.saturating_mul(*side));
        if shape.grid.contains(&0) || !BLOCK_THREADS.contains(&threads) {
            return Err(Error::InvalidArgument(format!(
                "a launch needs a block or more, of 1 to 1,024 threads, not {shape:?}"
            )));
        }
        let mut pointers: Vec<_> = args.iter().map(|arg| arg.bytes().as_ptr().cast_mut().cast()).collect();
        // SAFETY: the caller's promise.
        unsafe { self.kernels.launch(index, shape, &mut pointers, stream) }
    }
}
