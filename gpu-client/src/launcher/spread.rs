//! How many warps a launch gets, and how they share its parts.

use forebay_kernels::moves::{ROUND_BYTES, TEAM_WARPS};

use super::Launcher;
use super::work::{Direction, Plan};
use crate::{DataPath, Shape, Stream};

/// Few large blocks leave most multiprocessors wholly free, which a matrix product needs them to be.
/// This is the kernels' launch bound, at which one block takes all registers of its multiprocessor.
const WARPS_IN_BLOCK: u64 = 16;
pub(super) const CPU_LANES: u32 = 32;

/// A warp that copies has 4 KiB in flight. So many fill a PCIe 5 link, also while some wait for the service.
const WARPS_IN_TURNS: u64 = 96;
/// A stream other than the default one is there to run beside other kernels, whose memory traffic a full link slows.
const WARPS_BESIDE_OTHER_WORK: u64 = 18;
/// On one of a higher priority, somebody waits for the transfer.
const URGENT_WARPS: u64 = 32;
/// With shorter parts, so few warps would spend their time on starting commands.
const LEAST_BYTES_IN_TURNS: u64 = 32 << 10;
const LEAST_LANES_IN_TURNS: u64 = 4;

/// Teams take at most as many multiprocessors as any other launch.
const MOST_TEAMS: u64 = 64;
const LEAST_BYTES_IN_TEAMS: u64 = 8 << 10;

/// What matters here of a launch's parts.
#[derive(Default)]
pub(super) struct Load {
    pub count: u64,
    longest_bytes: u64,
    mean_bytes: u64,
    is_registered: bool,
    has_runs: bool,
    has_columns: bool,
}

impl Load {
    pub fn of(Plan { rows, parts, .. }: &Plan) -> Self {
        if let Some(rows) = rows {
            return Self {
                count: rows.count * rows.parts_per_row,
                longest_bytes: rows.row_bytes,
                mean_bytes: rows.row_bytes / rows.parts_per_row.max(1),
                is_registered: rows.region != 0,
                ..Self::default()
            };
        }
        let mut load = Self { count: parts.len() as u64, is_registered: true, ..Self::default() };
        let mut total_bytes = 0;
        for part in parts {
            total_bytes += u64::from(part.len);
            load.longest_bytes = load.longest_bytes.max(part.len.into());
            load.is_registered &= part.region != 0;
            load.has_runs |= part.run_bytes != 0;
            load.has_columns |= part.volume_stride > part.run_bytes;
        }
        Self { mean_bytes: total_bytes / load.count.max(1), ..load }
    }
}

/// How warps move parts. The kernels describe each.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    Rounds,
    Turns,
    Columns,
    Teams,
}

pub(super) struct Spread {
    pub shape: Shape,
    /// How many lanes of a warp move parts.
    pub lanes: u32,
    pub method: Method,
}

impl Spread {
    fn over(warps: u64, lanes: u64, method: Method) -> Self {
        let in_block = if method == Method::Turns {
            warps.div_ceil(warps.div_ceil(WARPS_IN_BLOCK))
        } else {
            warps.min(WARPS_IN_BLOCK)
        };
        let shape = Shape::new(warps.div_ceil(in_block) as u32, 32 * in_block as u32);
        Self { shape, lanes: lanes as u32, method }
    }

    /// How many lanes of the grid move parts.
    pub fn takers(&self) -> u64 {
        (self.shape.grid[0] * self.shape.block[0].div_ceil(32) * self.lanes).into()
    }
}

impl Launcher {
    pub(super) fn spread(
        &self,
        load: Load,
        direction: Direction,
        summed: bool,
        stream: Stream,
        is_captured: bool,
    ) -> Spread {
        let Load { count, longest_bytes, mean_bytes, is_registered, has_runs, has_columns } = load;
        let most_warps = u64::from(self.shared.most_warps);
        let is_gpu = self.client().gpu().is_some();
        if !is_gpu && self.shared.module.is_none() {
            let threads = count.clamp(1, most_warps.min(self.commands_in_flight(longest_bytes)));
            let method = if has_columns { Method::Columns } else { Method::Rounds };
            return Spread { shape: Shape::new(threads as u32, 1), lanes: 1, method };
        }
        if has_columns {
            return Spread::over(count.min(most_warps), 1, Method::Columns);
        }
        let is_staged = self.client().data_path() == DataPath::Staged;
        if is_gpu
            && is_staged
            && direction == Direction::Read
            && !(summed || has_runs)
            && mean_bytes >= LEAST_BYTES_IN_TEAMS
            && (1..=MOST_TEAMS.min(most_warps)).contains(&count)
        {
            return Spread::over(count * TEAM_WARPS, 1, Method::Teams);
        }
        if (is_staged || is_registered)
            && !summed
            && mean_bytes >= LEAST_BYTES_IN_TURNS
            && let warps = most_warps.min(self.warps_in_turns(stream, is_captured))
            && count >= warps * LEAST_LANES_IN_TURNS
        {
            // Staging should stay in the caches of the service's cores.
            let warp_bytes = if is_staged { 256 << 10 } else { 1 << 20 };
            let lanes = (warp_bytes / mean_bytes).clamp(LEAST_LANES_IN_TURNS, count / warps);
            let fitting = (self.commands_in_flight(longest_bytes) / warps).max(1);
            return Spread::over(warps, lanes.min(fitting), Method::Turns);
        }
        let fitting = ROUND_BYTES / longest_bytes.clamp(1, ROUND_BYTES).next_multiple_of(4096);
        let lanes = count.div_ceil(most_warps).clamp(1, fitting);
        Spread::over(count.div_ceil(lanes).clamp(1, most_warps), lanes, Method::Rounds)
    }

    fn warps_in_turns(&self, stream: Stream, is_captured: bool) -> u64 {
        if stream.is_legacy() {
            WARPS_IN_TURNS
        } else if !is_captured && self.client().engine().is_urgent(stream) {
            URGENT_WARPS
        } else {
            WARPS_BESIDE_OTHER_WORK
        }
    }

    /// The shape for a pass over `count` indices.
    pub(super) fn index_shape(&self, count: u64) -> Shape {
        match self.client().gpu() {
            Some(_) => Shape::new(count.div_ceil(1024).min(256) as u32, 256),
            None => Shape::new(1, 1),
        }
    }

    /// How many commands of this length the rings hold. Any further lane would only poll for slots.
    fn commands_in_flight(&self, len_bytes: u64) -> u64 {
        let client = self.client();
        let slots = match client.data_path() {
            DataPath::Staged => len_bytes.min(ROUND_BYTES).div_ceil(4096).next_power_of_two(),
            DataPath::Direct => 1,
        };
        u64::from(client.queues()) * (u64::from(client.depth()) / slots).max(1)
    }
}
