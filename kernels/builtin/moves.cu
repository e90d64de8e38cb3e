// The ready-made kernels that are ordered on a stream: rows, by position or by index, and lists of extents.
//
// The first `lanes` lanes of a warp each move one part at a time, and all its lanes help to copy. They do so together in
// rounds, or for many long parts in turns. Before each round or turn, a lane looks at its stream's latch, which a launch
// that fails trips for all that follow.
#ifndef __CUDACC_RTC__
#include <cassert>
#endif

#include "forebay.cuh"

namespace moves {

using namespace forebay;
using namespace forebay::detail;

// The most that a warp moves in a round: the longest staged command, and one slot of the bounce pool.
constexpr u32 ROUND_BYTES = 128 << 10;
// Not an NVMe status.
constexpr Status BAD_INDEX = 0x8001;

// What a kernel trips a latch with. A clear one is zero, and the host has a value of its own.
constexpr u64 FAILED = 1;

struct Launch {
  Client* client;
  // In host memory: zero, or a status below the position of the index that caused it. The next word is zero, or
  // what the latch held that stopped the launch.
  u64* failure;
  // Null, or the word in which a `Deal` counts. It is zero before and after the launch.
  u64* claims;
  // Either latch stops the launch, which then trips the first. Its own failure also trips `alarm`.
  u64 *latch, *other_latch, *alarm;
  u8* bounce;    // on a direct path, the slots and then a lock word for each
  u32 bounce_slots, bounce_region, opcode, nsid, lanes, summed, takes_turns, checks_indices;
};

// What offsets count in: an object or, with a key of no length, the volume.
struct Target {
  Key key;
  u32 version;
};

// Row i of the memory is row indices[i] of the table, or without indices row i.
struct Rows {
  u64 offset, stride, row_bytes, table_rows, count, parts_per_row;
  u8* data;
  const void* indices;
  u32 index_bytes, region;
  // For a scatter: a hash table, by row, of the last position that names it plus one. It is at most half full.
  u32* last;
  u64 buckets;
  Target target;
};

// Region 0 is memory that is not registered.
struct Part {
  u64 offset;
  u8* data;
  u32 len, region;
  // Only on a staged path: unless `run_bytes` is zero, the part is runs of so many bytes, with gaps in the memory or, for
  // columns.cuh, in the volume. `len` spans them in the volume. Runs and that stride are whole lines.
  u32 run_bytes, volume_stride;
  union {
    u64 memory_stride;
    u64 sum;
  };
  Target target;
};

__device__ inline u32 lane_in_warp() { return thread_in_block() % warp_width(); }

__device__ inline u32 warps_in_grid() { return gridDim.x * ((block_size() + warp_width() - 1) / warp_width()); }

__device__ inline bool is_taker(const Launch& launch) { return lane_in_warp() < launch.lanes; }

__device__ inline u32 taker_in_grid(const Launch& launch) { return warp_in_grid() * launch.lanes + lane_in_warp(); }

// Deals the parts out to the lanes that move them. Each of those keeps to its reactor while that has slots. Reactors differ
// in speed or lose their cores, so after its first part a lane claims one at a time. Without a word to count the claims in,
// all get equal shares.
//
// Reads advance through their range together. Writes go through many ranges, a few neighbours at a time, since all would
// otherwise wait for the same fresh huge page of RAM, or for the same new region of GCM.
struct Deal {
  // The word counts the claims, and above them the lanes that have left.
  static constexpr u64 LEAVER = 1ull << 48;
  const Launch& launch;
  u32 takers, neighbours, ranges;
  u64 range_parts, claim;

  __device__ Deal(const Launch& launch, u64 count, u32 neighbours)
      : launch(launch), takers(warps_in_grid() * launch.lanes), neighbours(neighbours),
        ranges(launch.opcode == READ ? 1 : takers / neighbours),
        range_parts((count + ranges * neighbours - 1) / (ranges * neighbours) * neighbours),
        claim(is_taker(launch) ? taker_in_grid(launch) : ~0ull) {}

  __device__ bool is_over() const { return claim >= ranges * range_parts; }

  // The number of this lane's part, which may lie beyond the last.
  __device__ u64 part() const {
    if (ranges == 1 || is_over()) return claim;
    u64 run = claim / neighbours;
    return run % ranges * range_parts + run / ranges * neighbours + claim % neighbours;
  }

  __device__ void advance() {
    if (!is_over()) claim = takers + (launch.claims ? fetch_add(launch.claims, 1) % LEAVER : claim);
  }

  __device__ void give_up() { claim = ~0ull; }

  // Each lane calls it once, at its end. The last taker clears the word.
  __device__ void leave() const {
    if (launch.claims && is_taker(launch) && fetch_add(launch.claims, LEAVER) / LEAVER == takers - 1) store_relaxed(launch.claims, 0ull);
  }
};

// A negative index becomes a huge one.
__device__ inline u64 row_at(const Rows& rows, u64 position) {
  if (!rows.indices) return position;
  return rows.index_bytes == 4 ? (long long)((const int*)rows.indices)[position] : ((const long long*)rows.indices)[position];
}

// SplitMix64's output for the step `word`.
__device__ inline u64 weight(u64 word) {
  u64 bits = (word + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

__device__ inline void raise_to(u32* word, u32 value) {
#ifdef __CUDACC__
  atomicMax(word, value);
#else
  for (u32 seen = load_relaxed(word); seen < value;) seen = atomicCAS(word, seen, value);
#endif
}

__device__ inline bool is_named_again(const Rows& rows, u64 position, u64 row) {
  for (u64 probe = weight(row);; probe++) {
    u32 entry = rows.last[probe & (rows.buckets - 1)];
    if (!entry || row_at(rows, entry - 1) == row) return entry > position + 1;
  }
}

__device__ inline u64 reason_to_stop(const Launch& launch) {
  u64 own = load_relaxed(launch.latch), other = load_relaxed(launch.other_latch);
  return own ? own : other;
}

__device__ inline void stop(const Launch& launch, u64 reason) {
  store_relaxed(launch.failure + 1, reason);
  store_relaxed(launch.latch, reason);
}

__device__ inline void fail(const Launch& launch, u64 failure) {
  store_relaxed(launch.failure, failure);
  store_relaxed(launch.latch, FAILED);
  store_relaxed(launch.alarm, FAILED);
}

// Trips the latch if one of the indices from `first` on, at each `step`, is out of range.
__device__ inline void check_indices(const Launch& launch, const Rows& rows, u64 first, u64 step) {
  // Behind a failure, the indices may be what that has left.
  if (reason_to_stop(launch)) return;
  u64 bad = rows.count;
  for (u64 at = first; at < rows.count; at += step) bad = row_at(rows, at) < rows.table_rows ? bad : least(bad, at);
  if (bad < rows.count) fail(launch, bad << 16 | BAD_INDEX);
}

// Each warp checks them all, which for a few is quicker than a kernel before this one.
__device__ inline void check_few_indices(const Launch& launch, const Group& group, const Rows& rows) {
  if (!launch.checks_indices) return;
  check_indices(launch, rows, rank_in(group.mask, group), count_bits(group.mask));
  group.sync();
}

// `failure` is zero, WITHDRAWN, or what `Launch::failure` takes.
__device__ inline void report(const Launch& launch, u64 failure) {
  if (failure == WITHDRAWN) {
    // Another lane of the group may have been the one to see the reason.
    if (u64 reason = reason_to_stop(launch)) stop(launch, reason);
  } else if (failure) {
    fail(launch, failure);
  }
}

struct Owner : NoOwner {
  const Launch& launch;
  const Part& part;

  __device__ void finish(Command& command) const {
    if (part.target.key.len) add_key(command, part.target.key, part.target.version);
  }

  // `buffer` is where the command's bytes would lie if the memory had no gaps. A part with gaps starts on a block.
  template <bool FROM_STAGING> __device__ void stage(const Rings& rings, const Group& group, const InFlight& flight, u8* buffer) const {
    group.sync();
    for (u32 lanes = group.ballot(buffer != nullptr); lanes; lanes &= lanes - 1) {
      u32 lane = lowest_bit(lanes), run_bytes = part.run_bytes ? part.run_bytes : ~0u, start = u32((u64)buffer - (u64)part.data);
      u8* staging = rings.staging + u64(group.from(lane, u32(slot_index(rings, flight)))) * STAGING_PER_SLOT;
#pragma unroll 1
      for (u32 done = 0, len; (len = group.from(lane, least(flight.len - done, run_bytes - (start + done) % run_bytes))); done += len) {
        u64 place = (u64)part.data + (start + done) / run_bytes * part.memory_stride + (start + done) % run_bytes;
        copy<FROM_STAGING>(group, (u8*)group.from(lane, place), staging + done, len);
      }
    }
    group.sync();
  }
#ifndef __CUDACC__
  // The caller of CPU lanes may go on before their last commands have completed. On a GPU the stream holds it back.
  bool has_withdrawn() const { return reason_to_stop(launch) != 0; }
#endif
};

// Whoever holds a slot waits only for the service, and under its deadline.
__device__ inline u32 take_bounce_slot(const Launch& launch, u32* locks) {
  for (u32 slot = warp_in_grid() % launch.bounce_slots;; slot = (slot + 1) % launch.bounce_slots) {
    // Pairs with release_bits in `move`: the slot's last user has finished copying.
    if (!acquire_bits(locks + slot, 1)) return slot;
    nap(2000);
  }
}

template <bool FROM_POOL> __device__ inline void bounce(const Group& group, bool mine, const Part& part, u8* place) {
  group.sync();
  for (u32 lanes = group.ballot(mine); lanes; lanes &= lanes - 1) {
    u32 lane = lowest_bit(lanes);
    copy<FROM_POOL>(group, (u8*)group.from(lane, (u64)part.data), (u8*)group.from(lane, (u64)place), group.from(lane, part.len));
  }
  group.sync();
}

// One round. A staged path copies to and from any memory, so only a direct one needs the pool.
__device__ inline Status move(const Launch& launch, const Group& group, const Part& part) {
  Owner owner{{}, launch, part};
  bool bounces = launch.bounce && part.len && !part.region, any = group.ballot(bounces);
  u32 *locks = nullptr, slot = 0, region = launch.bounce ? part.region : 1;
  u8* place = part.data;
  if (any) {
    locks = (u32*)(launch.bounce + u64(launch.bounce_slots) * ROUND_BYTES);
    slot = group.from(lowest_bit(group.mask), leads(group) ? take_bounce_slot(launch, locks) : 0);
    if (bounces) {
      place = launch.bounce + u64(slot) * ROUND_BYTES + lane_in_warp() * (ROUND_BYTES / launch.lanes & ~4095u);
      region = launch.bounce_region;
    }
    bounce<false>(group, bounces && launch.opcode == WRITE, part, place);
  }
  Job job = plan(launch.client, u8(launch.opcode), launch.nsid, part.offset, place, part.len, 0, region, part.target.key.len);
  Status status = run(launch.client, group, job, owner);
  if (any) {
    if (bounces && launch.opcode == READ && status == OK && owner.has_withdrawn()) status = WITHDRAWN;
    bounce<true>(group, bounces && launch.opcode == READ && status == OK, part, place);
    if (leads(group)) release_bits(locks + slot, 1);
  }
  return part.len ? status : OK;
}

// The same for a read on a staged path, whose `owner` takes the data from staging.
template <class Deliverer> __device__ inline Status read_staged(const Launch& launch, const Group& group, const Part& part, Deliverer owner) {
  Job job = plan(launch.client, READ, launch.nsid, part.offset, part.data, part.len, 0, 1, part.target.key.len);
  Status status = run(launch.client, group, job, owner);
  return part.len ? status : OK;
}

// Calls `round` with the number of this lane's part, or with `count` if it has none, until one fails.
template <class Round> __device__ inline void in_rounds(const Launch& launch, const Group& group, u64 count, Round round) {
  Deal deal(launch, count, launch.lanes);
  for (; group.ballot(!deal.is_over()); deal.advance()) {
    u64 failure = group.ballot(reason_to_stop(launch) != 0) ? WITHDRAWN : round(least(deal.part(), count));
    report(launch, failure);
    if (group.ballot(failure != 0)) break;
  }
  deal.leave();
}

// The next of `lanes` after `turn`, round and round.
__device__ inline u32 next_turn(u32 lanes, u32 turn) {
  u32 later = lanes & ~low_bits(turn + 1);
  return lowest_bit(later ? later : lanes);
}

// Each lane keeps a command in flight. Once that has completed, the lane gets a turn, in which it takes the data and starts
// its next. So the warp copies while the service works for its other lanes, and few warps fill the link. No part bounces. A
// lane that finds no slots gives its turn up and moves to the next queue, so no warp waits for slots while it could free some.
template <class PartOf> __device__ inline void in_turns(const Launch& launch, const Group& group, u64 count, PartOf part_of) {
  Rings rings(launch.client);
  Deal deal(launch, count, 1);
  u32 home = home_queue(rings, taker_in_grid(launch)), queue = home;
  bool is_first = true;
  Job job = refuse(OK);
  InFlight flight{};
  Part part{};
  Owner owner{{}, launch, part};
  Watchdog watch = Watchdog::start();
  for (u32 turn = 31; group.ballot(flight.slots || job.pending || !deal.is_over());) {
    Status outcome = OK;
    u32 completed = group.ballot(has_completed(rings, flight, outcome));
    u32 due = completed ? completed : group.ballot(!flight.slots && (job.pending || !deal.is_over()));
    if (due) turn = next_turn(due, turn);
    bool is_mine = due && group.lane == turn;
    if (completed) {
      if (is_mine) job.status = outcome, watch = Watchdog::start();
      finish_commands(rings, group, is_mine, flight, job.status, owner);
    }
    u64 failure = 0;
    if (is_mine && job.status == OK && !job.pending) {
      if (!is_first) deal.advance();
      is_first = false;
      u64 number = deal.part();
      part = number < count ? part_of(number, failure) : Part{};
      u32 region = launch.bounce ? part.region : 1;
      if (part.len) job = plan(launch.client, u8(launch.opcode), launch.nsid, part.offset, part.data, part.len, 0, region, part.target.key.len);
    }
    if (is_mine && job.pending && job.status == OK && reason_to_stop(launch)) failure = WITHDRAWN;
    bool is_waiting = !due;
    if (group.ballot(is_mine && job.pending && job.status == OK && !failure)) {
      u32 chosen = group.from(turn, queue), wanted = is_mine ? slots_wanted(rings, job) : 0;
      InFlight started{};
      is_waiting = !take_slots(rings, group, chosen, 0, wanted, group.ballot(is_mine && watch.is_starving()), started);
      if (!is_waiting) start_commands(rings, group, chosen, job, started, owner);
      if (is_mine && is_waiting) queue = (queue + 1) % rings.queue_count;
      if (is_mine && !is_waiting) flight = started, watch = Watchdog::start();
    }
    if (is_waiting && !completed) {
      enforce_deadline(rings, group, flight, job.status, watch);
      if (is_mine) job.status = watch.check(rings.client, home, true);
      if (group.lane == turn) watch.pause();
    }
    if (!failure) failure = job.status;
    report(launch, failure);
    // The other lanes' commands still run to their end.
    if (group.ballot(failure != 0)) job = refuse(OK), deal.give_up();
  }
  deal.leave();
}

__device__ inline Part part_of_rows(const Rows& rows, u64 number, u64& failure) {
  u64 position = number / rows.parts_per_row;
  if (position >= rows.count) return Part{};
  u64 row = row_at(rows, position), start = rows.offset + row * rows.stride, from = start, to = start + rows.row_bytes;
  // The parts of a long row meet on block boundaries.
  if (rows.parts_per_row > 1) {
    u64 edge = start / 4096 * 4096 + number % rows.parts_per_row * ROUND_BYTES;
    from = edge < start ? start : least(edge, to);
    to = least(edge + ROUND_BYTES, to);
  }
  // Another stream may have changed the index since it was checked.
  if (row >= rows.table_rows) failure = position << 16 | BAD_INDEX;
  if (row >= rows.table_rows || (rows.last && is_named_again(rows, position, row))) return Part{};
  return Part{from, rows.data + position * rows.row_bytes + (from - start), u32(to - from), rows.region, 0, 0, {0}, rows.target};
}

// Weighs each 32-bit word by its place in the volume, so the sums of parts add up however a range is cut.
__device__ inline u64 checksum(const Group& group, u64 offset, const u8* data, u32 len) {
  u32 rank = rank_in(group.mask, group), stride = count_bits(group.mask), words = (offset | (u64)data) % 4 ? 0 : len / 4;
  u64 mine = 0, total = 0;
#pragma unroll 8
  for (u32 at = rank; at < words; at += stride) mine += ((const u32*)data)[at] * weight(offset / 4 + at);
#pragma unroll 1
  for (u32 at = 4 * words + rank; at < len; at += stride) mine += (u64(data[at]) << (offset + at) % 4 * 8) * weight((offset + at) / 4);
  for (u32 lanes = group.mask; lanes; lanes &= lanes - 1) total += group.from(lowest_bit(lanes), mine);
  return total;
}

}  // namespace moves

// Runs before forebay_rows, so that a call with a bad one among many indices moves nothing. It also empties a scatter's table.
extern "C" __global__ void forebay_check_rows(moves::Launch launch, moves::Rows rows) {
  using namespace moves;
  u64 first = u64(blockIdx.x) * blockDim.x + threadIdx.x, threads = u64(gridDim.x) * blockDim.x;
  for (u64 at = first; at < rows.buckets; at += threads) rows.last[at] = 0;
  check_indices(launch, rows, first, threads);
}

// Runs between those two for a scatter, so that only the last source of each row is written.
extern "C" __global__ void forebay_rank_rows(moves::Rows rows) {
  using namespace moves;
  for (u64 at = u64(blockIdx.x) * blockDim.x + threadIdx.x; at < rows.count; at += u64(gridDim.x) * blockDim.x) {
    u64 row = row_at(rows, at);
    for (u64 probe = weight(row);; probe++) {
      u32* bucket = rows.last + (probe & (rows.buckets - 1));
      u32 entry = atomicCAS(bucket, 0u, u32(at + 1));
      if (entry && row_at(rows, entry - 1) != row) continue;
      if (entry) raise_to(bucket, u32(at + 1));
      break;
    }
  }
}

// Follows each captured launch. Once its client is closed, CUDA's own error is the only way to report a failure.
extern "C" __global__ void forebay_end_replay(moves::Launch launch, const forebay::u64* orphaned) {
  using namespace moves;
  if (load_relaxed(orphaned) && reason_to_stop(launch)) assert(!"Forebay: a CUDA graph was replayed after its client was closed");
}

extern "C" __global__ void __launch_bounds__(512, 1) forebay_rows(moves::Launch launch, moves::Rows rows) {
  using namespace moves;
  Group group(launch.client);
  check_few_indices(launch, group, rows);
  u64 count = rows.count * rows.parts_per_row;
  auto part_of = [&](u64 number, u64& failure) { return part_of_rows(rows, number, failure); };
  if (launch.takes_turns) return in_turns(launch, group, count, part_of);
  in_rounds(launch, group, count, [&](u64 number) {
    u64 failure = 0;
    Part part = part_of(number, failure);
    Status status = move(launch, group, part);
    return failure ? failure : status;
  });
}

extern "C" __global__ void __launch_bounds__(512, 1) forebay_list(moves::Launch launch, moves::Part* parts, forebay::u64 count) {
  using namespace moves;
  Group group(launch.client);
  if (launch.takes_turns) return in_turns(launch, group, count, [&](u64 number, u64&) { return parts[number]; });
  in_rounds(launch, group, count, [&](u64 number) {
    Part part = number < count ? parts[number] : Part{};
    Status status = move(launch, group, part);
    group.sync();
    for (u32 lanes = group.ballot(launch.summed && part.len && status == OK); lanes; lanes &= lanes - 1) {
      u32 lane = lowest_bit(lanes);
      u64 sum = checksum(group, group.from(lane, part.offset), (u8*)group.from(lane, (u64)part.data), group.from(lane, part.len));
      if (lane == group.lane) parts[number].sum = sum;
    }
    return u64(status);
  });
}
