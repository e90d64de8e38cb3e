//! Ready-made kernels, ordered on the caller's streams. Any thread may launch them.
//!
//! A launch returns at once. It holds what it was given until a later call finds that its kernel has run,
//! or that the graph which captured it is gone. On CPU lanes the kernel has run when the launch returns.
//! A launch that fails stops those behind it on its stream, until the failure has been reported.

mod call;
mod job;
mod latch;
mod list;
mod pending;
mod replays;
mod scratch;
mod spread;
mod work;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use forebay_kernels::moves::{self, Part, ROUND_BYTES};
use parking_lot::Mutex;

pub use job::Job;
use job::{Launch, Origin, PARTS, Shared};
use latch::{Latches, Sequence};
use replays::Replays;
use scratch::{MemoryKind, Scratch, ScratchPool};
use spread::{CPU_LANES, Load, Method, Spread};
pub use work::{Direction, Extent, Indices, Table, Work};
use work::{Plan, Regions};

use crate::{Argument, Buffer, Client, DataPath, Error, Module, Shape, Stream, Volume};

/// The kernel that moves the rows can check so many indices itself.
const FEW_INDICES: u64 = 1024;

/// Launches a client's ready-made kernels. Dropping it waits for them, and prints on standard error the failures
/// that it has not reported. A replay that fails after that raises a device-side assertion.
pub struct Launcher {
    pending: Mutex<Vec<Arc<Launch>>>,
    latches: Latches,
    pool: Arc<ScratchPool>,
    /// Words in which lanes count their claims. They are zero while they are in the pool.
    claims: Arc<ScratchPool>,
    /// For scatters.
    tables: Arc<ScratchPool>,
    /// How many calls to stores are running. Relaxed: it only spreads them over the queues.
    calls: AtomicU32,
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
        let words = ScratchPool::new(client.engine(), MemoryKind::Device);
        let replays = Replays::new(words.take(64)?);
        let claims = ScratchPool::new(client.engine(), MemoryKind::Device);
        // Its memory is allocated now, and not by a launch.
        claims.take(8)?;
        let launcher = Self {
            pending: Mutex::default(),
            latches: Latches::new(words),
            claims,
            pool: ScratchPool::new(client.engine(), MemoryKind::Host),
            tables: ScratchPool::new(client.engine(), MemoryKind::Device),
            calls: 0.into(),
            shared: Arc::new(Shared { bounce, most_warps, module, replays, client: client.clone() }),
        };
        launcher.keep_orphans(Vec::new());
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
        let client = self.client();
        let regions = Regions::new(client, buffers)?;
        let summed = matches!(work, Work::List { summed: true, .. });
        let plan = work.plan(volume, direction, client.data_path(), &regions)?;
        let load = Load::of(&plan);
        let Plan { mut rows, parts, counts } = plan;
        let origin = match self.is_capturing(stream)? {
            true => Origin::Graph { _capture: self.shared.replays.captures.clone() },
            false => Origin::Call(self.latches.enter(Sequence::of(stream, client.gpu().is_some()))?),
        };
        let table = rows.as_mut().map(|rows| self.give_table(rows, &origin)).transpose()?;
        let scratch = self.pool.take(PARTS + size_of_val(parts.as_slice()))?;
        // SAFETY: the memory is aligned, ours and long enough.
        unsafe {
            scratch.at::<[u64; 2]>(0).write([0; 2]);
            scratch.at::<Part>(PARTS).copy_from(parts.as_ptr(), parts.len());
        }
        let count = load.count;
        let is_captured = matches!(origin, Origin::Graph { .. });
        let spread @ Spread { shape, lanes, method } =
            self.spread(load, direction, summed, stream, is_captured);
        // Instances of one graph may run at once, and could not share the word.
        let claims = (count > spread.takers() && !is_captured).then(|| self.claims.take(8)).transpose()?;
        let indexed = rows.filter(|rows| rows.indices != 0);
        let checked_before = indexed.filter(|rows| rows.count > FEW_INDICES || rows.buckets > 0);
        let head = moves::Launch {
            claims: claims.as_ref().map_or(0, |word| word.address),
            checks_indices: (indexed.is_some() && checked_before.is_none()).into(),
            lanes,
            summed: summed.into(),
            takes_turns: (method == Method::Turns).into(),
            ..self.head(volume, direction, &origin, &scratch)
        };
        client.0.rings.wake_service(count);
        let module = self.shared.module.as_ref().unwrap_or(client.builtin());
        // SAFETY: each kernel gets its arguments below, and the caller vouches for the memory.
        let enqueue =
            |name, shape, args: &[&dyn Argument]| unsafe { module.start(name, shape, args, Some(stream)) };
        let enqueue_all = || {
            if let Some(rows) = &checked_before {
                enqueue("forebay_check_rows", self.index_shape(rows.count), &[&head, rows])?;
                if rows.buckets > 0 {
                    enqueue("forebay_rank_rows", self.index_shape(rows.count), &[rows])?;
                }
            }
            let list = if rows.is_some() { 0 } else { scratch.address + PARTS as u64 };
            match (method, &rows) {
                (Method::Teams, _) => {
                    enqueue("forebay_teams", shape, &[&head, &rows.unwrap_or_default(), &list, &count])?
                }
                (Method::Columns, _) => enqueue("forebay_columns", shape, &[&head, &list, &count])?,
                (_, Some(rows)) => enqueue("forebay_rows", shape, &[&head, rows])?,
                (_, None) => enqueue("forebay_list", shape, &[&head, &list, &count])?,
            }
            if is_captured {
                enqueue("forebay_end_replay", Shape::new(1, 1), &[&head, &self.shared.replays.orphaned()])?;
            }
            Ok(())
        };
        let enqueued: Result<(), Error> = enqueue_all();
        let mut launch = Launch {
            volume: volume.name().into(),
            origin,
            scratch,
            table_rows: rows.map_or(0, |rows| rows.table_rows),
            counts: if summed { counts } else { Vec::new() },
            event: None,
            watched: enqueued.is_ok().into(),
            gpu_faulted: false.into(),
            is_reported: false.into(),
            _keep: Box::new((keep, table, claims)),
            shared: self.shared.clone(),
        };
        // Without an event, waiting is the only way to know that the memory is free to go.
        launch.event = client.engine().record_event(stream).inspect_err(|_| client.engine().quiesce())?;
        let launch = Arc::new(launch);
        self.pending.lock().push(launch.clone());
        enqueued.map(|()| Job(launch))
    }

    /// Finds the memory in which a scatter notes the last source of each row.
    fn give_table(&self, rows: &mut moves::Rows, origin: &Origin) -> Result<Option<Arc<Scratch>>, Error> {
        let len_bytes = 4 * rows.buckets as usize;
        let table = match origin {
            _ if len_bytes == 0 => return Ok(None),
            Origin::Call(caller) => caller.table(&self.tables, len_bytes)?,
            Origin::Graph { .. } => Arc::new(self.tables.take(len_bytes)?),
        };
        rows.last = table.address;
        Ok(Some(table))
    }

    fn head(
        &self,
        volume: &Volume,
        direction: Direction,
        origin: &Origin,
        scratch: &Scratch,
    ) -> moves::Launch {
        let Shared { bounce, most_warps, replays, client, .. } = &*self.shared;
        let (latch, other_latch, alarm) = match origin {
            Origin::Call(caller) => (caller.latch.word.address, replays.latch(), replays.alarm()),
            Origin::Graph { .. } => (replays.latch(), replays.alarm(), replays.latch()),
        };
        moves::Launch {
            client: client.address(),
            failure: scratch.address,
            claims: 0,
            latch,
            other_latch,
            alarm,
            bounce: bounce.as_ref().map_or(0, Buffer::address),
            bounce_slots: *most_warps,
            bounce_region: bounce.as_ref().map_or(0, |pool| pool.data_pointer(0).region),
            opcode: if direction == Direction::Write { 1 } else { 2 },
            nsid: volume.nsid(),
            lanes: 1,
            summed: 0,
            takes_turns: 0,
            checks_indices: 0,
        }
    }

    /// Whether work on this stream goes into a graph.
    pub fn is_capturing(&self, stream: Stream) -> Result<bool, Error> {
        self.client().engine().is_capturing(stream)
    }
}
