//! Ready-made kernels, ordered on the caller's streams. Any thread may launch them.
//!
//! A launch returns at once. It holds what it was given until a later call finds that its kernel has run,
//! or that the graph which captured it is gone. On CPU lanes the kernel has run when the launch returns.

mod job;
mod pages;
mod work;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use forebay_kernels::moves::{self, Part, ROUND_BYTES};
use parking_lot::Mutex;

pub use job::Job;
use job::{Launch, PARTS, wait_until};
use pages::Pages;
use work::Regions;
pub use work::{Direction, Extent, Indices, Table, Work};

use crate::{Argument, Buffer, Client, DataPath, Error, Module, Shape, Volume};

/// Few large blocks leave most multiprocessors wholly free, which a matrix product needs them to be.
const WARPS_IN_BLOCK: u64 = 8;
const CPU_LANES: u32 = 32;

/// Launches in graphs that have outlived their launcher.
static ORPHANS: Mutex<Vec<Arc<Launch>>> = Mutex::new(Vec::new());

/// A CUDA stream. The default is the legacy default stream. CPU lanes ignore it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream(usize);

impl Stream {
    /// # Safety
    /// `handle` must be a `CUstream` or `cudaStream_t` of the client's GPU whenever this is passed to a call.
    pub unsafe fn from_raw(handle: usize) -> Self {
        Self(handle)
    }

    pub(crate) fn raw<T>(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// What every kernel uses.
struct Shared {
    bounce: Option<Buffer>,
    /// Enough to keep all slots of the rings busy. The pool has a slot for each.
    most_warps: u32,
    /// Stands in for the built-in kernels.
    module: Option<Module>,
    client: Client,
}

/// Launches a client's ready-made kernels. Dropping it waits for them.
pub struct Launcher {
    pending: Mutex<Vec<Arc<Launch>>>,
    pages: Arc<Pages>,
    shared: Arc<Shared>,
}

impl Launcher {
    /// On a direct path this takes one of the client's buffers, as the pool through which memory that is not
    /// registered bounces.
    pub fn new(client: &Client) -> Result<Self, Error> {
        Self::with_module(client, None)
    }

    /// Lets the project's tests bring a build of the kernels that forms warps. It is not a stable interface.
    #[doc(hidden)]
    pub fn with_module(client: &Client, module: Option<Module>) -> Result<Self, Error> {
        let most_warps = match client.gpu() {
            Some(_) => (client.queues() * client.depth().div_ceil(32)).min(256),
            None if module.is_some() => 2,
            None => CPU_LANES,
        };
        let pool = || client.alloc(most_warps as usize * (ROUND_BYTES as usize + 4));
        let bounce = (client.data_path() == DataPath::Direct).then(pool).transpose()?;
        let shared = Arc::new(Shared { bounce, most_warps, module, client: client.clone() });
        let launcher = Self { pending: Mutex::default(), pages: Pages::new(client.engine()), shared };
        launcher.tend_orphans(Vec::new());
        Ok(launcher)
    }

    pub fn client(&self) -> &Client {
        &self.shared.client
    }

    /// Puts `work` on a stream, which may be capturing. Memory within one of `buffers` goes direct where the
    /// path does. `keep` is dropped once no kernel can run any more. A call that is refused moves nothing.
    ///
    /// # Safety
    /// Until `keep` is dropped, `buffers` must exist, and kernels must be able to use the memory that `work` names.
    pub unsafe fn launch(
        &self,
        stream: Stream,
        volume: &Volume,
        direction: Direction,
        work: Work,
        buffers: &[&Buffer],
        keep: impl Send + Sync + 'static,
    ) -> Result<Job, Error> {
        let (shared, client) = (&self.shared, self.client());
        let (regions, replays) = (Regions::new(client, buffers)?, self.is_capturing(stream)?);
        let (rows, (parts, counts), summed) = match work {
            Work::Rows { table, indices, address } => {
                (Some(work::rows(volume, table, indices, address, &regions)?), Default::default(), false)
            }
            Work::List { extents, summed } => (None, work::parts(volume, extents, &regions)?, summed),
        };
        let page = self.pages.take(PARTS + size_of_val(parts.as_slice()))?;
        // SAFETY: the page is aligned, ours and long enough.
        unsafe {
            page.at::<[u64; 2]>(0).write([0; 2]);
            page.at::<Part>(PARTS).copy_from(parts.as_ptr(), parts.len());
        }
        let (count, longest) = match &rows {
            Some(rows) => (rows.count * rows.parts_per_row, rows.row_bytes),
            None => (parts.len() as u64, parts.iter().map(|part| part.len.into()).max().unwrap_or(0)),
        };
        let (shape, lanes) = self.spread(count, longest);
        let head = moves::Launch {
            client: client.address(),
            failure: page.address,
            bounce: shared.bounce.as_ref().map_or(0, Buffer::address),
            bounce_slots: shared.most_warps,
            bounce_region: shared.bounce.as_ref().map_or(0, |pool| pool.data_pointer(0).region),
            opcode: if direction == Direction::Write { 1 } else { 2 },
            nsid: volume.nsid(),
            lanes,
            summed: summed.into(),
        };
        let module = shared.module.as_ref().unwrap_or(client.builtin());
        // SAFETY: each kernel gets its arguments below, and the caller vouches for the memory.
        let enqueue =
            |name, shape, args: &[&dyn Argument]| unsafe { module.start(name, shape, args, Some(stream)) };
        let enqueued = match &rows {
            Some(rows) => {
                let blocks = rows.count.div_ceil(1024).min(256) as u32;
                let checkers =
                    if client.gpu().is_some() { Shape::new(blocks, 256) } else { Shape::new(1, 1) };
                let check = || {
                    if replays {
                        enqueue(
                            "forebay_check_rows",
                            Shape::new(1, 1),
                            &[&head, &moves::Rows { count: 0, ..*rows }],
                        )?;
                    }
                    enqueue("forebay_check_rows", checkers, &[&head, rows])
                };
                let checked = match rows.indices != 0 && rows.count > 0 {
                    true => check(),
                    false => Ok(()),
                };
                checked.and_then(|()| enqueue("forebay_rows", shape, &[&head, rows]))
            }
            None => enqueue("forebay_list", shape, &[&head, &(page.address + PARTS as u64), &count]),
        };
        let mut launch = Launch {
            volume: volume.name().into(),
            stream,
            page,
            table_rows: rows.map_or(0, |rows| rows.table_rows),
            counts: if summed { counts } else { Vec::new() },
            mark: None,
            watched: enqueued.is_ok().into(),
            _keep: Box::new(keep),
            shared: shared.clone(),
        };
        // Without a mark, waiting is the only way to know that the memory is free to go.
        launch.mark = client.engine().mark(stream).inspect_err(|_| client.engine().quiesce())?;
        let launch = Arc::new(launch);
        self.pending.lock().push(launch.clone());
        enqueued.map(|()| Job(launch))
    }

    /// The shape for `count` parts, and how many of them a warp takes in a round.
    fn spread(&self, count: u64, longest_bytes: u64) -> (Shape, u32) {
        let most_warps = u64::from(self.shared.most_warps);
        if self.client().gpu().is_none() && self.shared.module.is_none() {
            return (Shape::new(count.clamp(1, most_warps) as u32, 1), 1);
        }
        let fitting = ROUND_BYTES / longest_bytes.clamp(1, ROUND_BYTES).next_multiple_of(4096);
        let lanes = count.div_ceil(most_warps).clamp(1, fitting);
        let warps = count.div_ceil(lanes).clamp(1, most_warps);
        let in_block = warps.min(WARPS_IN_BLOCK);
        (Shape::new(warps.div_ceil(in_block) as u32, 32 * in_block as u32), lanes as u32)
    }

    /// Whether work on this stream goes into a graph.
    pub fn is_capturing(&self, stream: Stream) -> Result<bool, Error> {
        self.client().engine().is_capturing(stream)
    }

    /// Reports, once, the earliest failure of the launches and replays that have run. It never waits.
    pub fn check(&self) -> Result<(), Error> {
        let (mut busy, mut failed) = (Vec::new(), None);
        let mut retire = |launch: &mut Arc<Launch>| {
            if failed.is_some() || launch.watched.load(Ordering::Relaxed) {
                return false;
            }
            // On a stream, what follows a running kernel has not run.
            let (replays, blocked) = (launch.is_graph(), busy.contains(&launch.stream));
            let past = (replays || !blocked) && launch.is_past();
            if !past && !replays && !blocked {
                busy.push(launch.stream);
            }
            if past || (replays && launch.has_failed()) {
                failed = launch.take_failure().err();
            }
            past
        };
        let retired: Vec<_> = self.pending.lock().extract_if(.., &mut retire).collect();
        // What they keep may take its time to go, so that happens outside the lock.
        drop(retired);
        failed.map_or(Ok(()), Err)
    }

    /// Waits for the launches so far, and says so, unless `keep_waiting` says no first. Then it checks. While
    /// a graph holds one, it waits for the whole GPU, since only that covers the replays.
    pub fn synchronize(&self, keep_waiting: impl FnMut() -> bool) -> Result<bool, Error> {
        let (graphs, mut running): (Vec<_>, Vec<_>) =
            self.pending.lock().iter().cloned().partition(|launch| launch.is_graph());
        let all_past = || {
            while running.pop_if(|launch| launch.is_past()).is_some() {}
            running.is_empty()
        };
        if !wait_until(all_past, keep_waiting) {
            return Ok(false);
        }
        if graphs.iter().any(|launch| !launch.is_past()) {
            self.client().engine().quiesce();
        }
        self.check().map(|()| true)
    }

    fn tend_orphans(&self, more: Vec<Arc<Launch>>) {
        // A forked child has no GPU, and must leave its parent's attachments alone.
        if self.client().gpu().is_some() {
            let mut orphans = ORPHANS.lock();
            orphans.extend(more);
            let gone: Vec<_> = orphans.extract_if(.., |launch| launch.is_past()).collect();
            drop(orphans);
            drop(gone);
        }
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        let pending = std::mem::take(self.pending.get_mut());
        wait_until(|| pending.iter().all(|launch| launch.is_graph() || launch.is_past()), || true);
        self.tend_orphans(pending);
    }
}
