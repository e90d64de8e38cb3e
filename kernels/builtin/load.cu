// The load that `forebay bench` and `forebay demo` generate.
//
// A span of a volume is cut into units of one I/O each, and a table holds a checksum for every unit.
// Writes record the checksum of what they send; reads record it, or check every byte against it.
#include "forebay.cuh"

namespace load {

using forebay::u32;
using forebay::u64;
using namespace forebay::detail;

enum Action : u32 { CHECK, RECORD, WRITE };

// Eight buckets to each doubling of the latency in nanoseconds.
constexpr u32 BUCKETS = 512;

struct Plan {
  u64 first_unit, units, unit_bytes;
  u64 duration_ns;  // 0 visits each unit once; otherwise units are picked at random for this long
  u64 seed;
  u32 nsid, action;
};

struct Tally {
  u64 operations, mismatches, waited_ns;
  u32 failure, reserved;
  u64 latencies[BUCKETS];
};

struct alignas(16) Pair {
  u64 first, second;
};

__device__ inline u64 mix(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}

// A whole warp does this and the next, for one unit.
__device__ inline void fill(const Group& warp, Pair* data, u32 pairs, u64 seed) {
#pragma unroll 8
  for (u32 at = warp.lane; at < pairs; at += warp_width()) {
    u64 word = (seed + at) * 0x9e3779b97f4a7c15ull;
    data[at] = Pair{word, word ^ word >> 29};
  }
}

// Each lane takes Fletcher's sums, which notice moved words as well as changed ones.
__device__ inline u64 checksum(const Group& warp, const Pair* data, u32 pairs) {
  u64 sum = warp.lane, sum_of_sums = 0;
#pragma unroll 8
  for (u32 at = warp.lane; at < pairs; at += warp_width()) {
    Pair pair = data[at];
    sum_of_sums += sum += pair.first;
    sum_of_sums += sum += pair.second;
  }
  u64 total = mix(mix(sum) + sum_of_sums);
  for (u32 step = warp_width() / 2; step; step /= 2) total += warp.from(warp.lane ^ step, total);
  return total;
}

__device__ inline u32 bucket(u64 ns) {
  u32 top = 63 - __clzll(ns | 8);
  return 8 * top + u32(ns >> (top - 3) & 7);
}

}  // namespace load

// The workers are the first `active` lanes of each warp. Each has a buffer of one unit; the other lanes
// only help. Blocks are whole warps.
extern "C" __global__ void __launch_bounds__(512, 1)
    forebay_load(forebay::Client* client, load::Plan plan, forebay::u32 workers, forebay::u32 active,
                 forebay::u8* buffers, forebay::u64* checksums, load::Tally* tally) {
  using namespace load;
  Group warp(client);
  u32 pairs = u32(plan.unit_bytes / 16);
  u64 first_worker = u64(warp_in_grid()) * active, worker = first_worker + warp.lane;
  // Part of a warp would fill and check only part of each unit.
  if (warp.mask != low_bits(warp_width())) return void(atomicCAS(&tally->failure, forebay::OK, forebay::INVALID_FIELD));
  if (first_worker >= workers) return;
  auto buffer_of = [&](u32 lane) { return (Pair*)(buffers + (first_worker + lane) * plan.unit_bytes); };
  u64 started = forebay::now_ns(), operations = 0, mismatches = 0, waited_ns = 0;
  forebay::Status status = forebay::OK;
  for (u64 round = 0;; round += workers) {
    bool is_over = plan.duration_ns ? forebay::now_ns() - started >= plan.duration_ns : round >= plan.units;
    if (warp.ballot(is_over || status != forebay::OK || mismatches)) break;
    u64 index = plan.duration_ns ? mix(mix(plan.seed) + round + worker) % plan.units : round + worker;
    u64 unit = plan.first_unit + index, offset = unit * plan.unit_bytes;
    u64 len = warp.lane < active && worker < workers && index < plan.units ? plan.unit_bytes : 0;
    for (u32 lanes = warp.ballot(len && plan.action == WRITE); lanes; lanes &= lanes - 1) {
      u32 lane = lowest_bit(lanes);
      fill(warp, buffer_of(lane), pairs, mix(plan.seed + mix(warp.from(lane, unit))));
    }
    warp.sync();

    u64 before = forebay::now_ns();
    status = plan.action == WRITE ? forebay::write(client, plan.nsid, offset, buffer_of(warp.lane), len)
                                  : forebay::read(client, plan.nsid, offset, buffer_of(warp.lane), len);
    u64 latency = forebay::now_ns() - before, sum = 0;
    bool moved = len && status == forebay::OK;
    warp.sync();
    for (u32 lanes = warp.ballot(moved); lanes; lanes &= lanes - 1) {
      u64 of_lane = checksum(warp, buffer_of(lowest_bit(lanes)), pairs);
      if (lowest_bit(lanes) == warp.lane) sum = of_lane;
    }
    if (moved) {
      atomicAdd(&tally->latencies[bucket(latency)], 1ull);
      waited_ns += latency;
      operations++;
      if (plan.action == CHECK) mismatches += sum != checksums[unit];
      else checksums[unit] = sum;
    }
    warp.sync();
  }
  atomicAdd(&tally->operations, operations);
  atomicAdd(&tally->mismatches, mismatches);
  atomicAdd(&tally->waited_ns, waited_ns);
  if (status != forebay::OK) atomicCAS(&tally->failure, forebay::OK, status);
}
