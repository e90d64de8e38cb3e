//! Host memory that kernels can reach, for each launch's arguments and results. It is recycled, because
//! unpinning waits for running kernels.

use std::sync::Arc;

use forebay_host_shim::Mapping;
use parking_lot::Mutex;

use crate::Error;
use crate::engine::Engine;

const SLAB_BYTES: usize = 1 << 20;

pub(super) struct Pages {
    engine: Arc<dyn Engine>,
    stock: Mutex<Stock>,
}

#[derive(Default)]
struct Stock {
    slabs: Vec<Mapping>,
    /// The host's and the kernels' address of each free page, by the logarithm of its size.
    free: [Vec<(usize, u64)>; 32],
}

/// Aligned to 64 bytes, with whatever its last user left in it.
pub(super) struct Page {
    pages: Arc<Pages>,
    class: usize,
    host: usize,
    pub address: u64,
}

impl Pages {
    pub fn new(engine: &Arc<dyn Engine>) -> Arc<Self> {
        Arc::new(Self { engine: engine.clone(), stock: Mutex::default() })
    }

    /// `len_bytes` is at most 1 GiB.
    pub fn take(self: &Arc<Self>, len_bytes: usize) -> Result<Page, Error> {
        let size = len_bytes.max(64).next_power_of_two();
        let (class, mut stock) = (size.ilog2() as usize, self.stock.lock());
        if stock.free[class].is_empty() {
            let slab = Mapping::new(size.max(SLAB_BYTES) as u64)
                .map_err(|error| Error::Lanes { action: "allocate host memory", cause: error.to_string() })?;
            // SAFETY: it is unpinned before it is dropped.
            let address = unsafe { self.engine.pin(slab.memory())? };
            let (host, starts) = (slab.memory().as_ptr().expose_provenance(), 0..slab.memory().len());
            stock.free[class].extend(starts.step_by(size).map(|at| (host + at, address + at as u64)));
            stock.slabs.push(slab);
        }
        let (host, address) = stock.free[class].pop().expect("just filled");
        Ok(Page { pages: self.clone(), class, host, address })
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        for slab in &self.stock.get_mut().slabs {
            // SAFETY: it was pinned, and each launch holds its page until it is past.
            unsafe { self.engine.unpin(slab.memory()) };
        }
    }
}

impl Page {
    pub fn at<T>(&self, offset: usize) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.host + offset)
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        self.pages.stock.lock().free[self.class].push((self.host, self.address));
    }
}
