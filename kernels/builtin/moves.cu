// What the ready-made kernels share, which are ordered on a stream: their arguments, the stream's latch, and how one part
// moves. A launch that fails trips the latch for all that follow. The kernels are in the files that follow this one.
#ifndef __CUDACC_RTC__
#include <cassert>
#endif

#include "forebay.cuh"

namespace moves {

using namespace forebay;
using namespace forebay::detail;

// The most that a warp moves in a round: the longest staged command, and one slot of the bounce pool.
constexpr u32 ROUND_BYTES = 128 << 10;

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

// SplitMix64's output for the step `word`.
__device__ inline u64 weight(u64 word) {
  u64 bits = (word + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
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

}  // namespace moves

// Follows each captured launch. Once its client is closed, CUDA's own error is the only way to report a failure.
extern "C" __global__ void forebay_end_replay(moves::Launch launch, const forebay::u64* orphaned) {
  using namespace moves;
  if (load_relaxed(orphaned) && reason_to_stop(launch)) assert(!"Forebay: a CUDA graph was replayed after its client was closed");
}
