// The load that `forebay bench` and `forebay demo` generate.
//
// A span of a volume is cut into units of one I/O each, and a table holds a checksum for every unit.
// Writes record the checksum of what they send; reads record it, or check every byte against it.
#include "forebay.cuh"

namespace load {

using forebay::u32;
using forebay::u64;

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

__device__ inline void fill(Pair* data, u64 pairs, u64 seed) {
  for (u64 at = 0; at < pairs; at++) {
    u64 word = (seed + at) * 0x9e3779b97f4a7c15ull;
    data[at] = Pair{word, word ^ word >> 29};
  }
}

// Fletcher's sums, which notice moved words as well as changed ones.
__device__ inline u64 checksum(const Pair* data, u64 pairs) {
  u64 sum = 0, sum_of_sums = 0;
#pragma unroll 16
  for (u64 at = 0; at < pairs; at++) {
    Pair pair = data[at];
    sum_of_sums += sum += pair.first;
    sum_of_sums += sum += pair.second;
  }
  return mix(sum) + sum_of_sums;
}

__device__ inline u32 bucket(u64 ns) {
  u32 top = 63 - __clzll(ns | 8);
  return 8 * top + u32(ns >> (top - 3) & 7);
}

}  // namespace load

// The workers are the first `active` lanes of each block. Each has a buffer of one unit; the other lanes
// only help to copy.
extern "C" __global__ void forebay_load(forebay::Client* client, load::Plan plan, forebay::u32 workers,
                                        forebay::u32 active, forebay::u8* buffers,
                                        forebay::u64* checksums, load::Tally* tally) {
  using namespace load;
  u64 worker = u64(blockIdx.x) * active + threadIdx.x;
  u64 pairs = plan.unit_bytes / 16, started = forebay::now_ns(), operations = 0, mismatches = 0, waited_ns = 0;
  Pair* data = (Pair*)(buffers + worker * plan.unit_bytes);
  forebay::Status status = forebay::OK;
  for (u64 round = 0; status == forebay::OK; round += workers) {
    if (plan.duration_ns ? forebay::now_ns() - started >= plan.duration_ns : round >= plan.units) break;
    u64 index = plan.duration_ns ? mix(mix(plan.seed) + round + worker) % plan.units : round + worker;
    u64 unit = plan.first_unit + index, offset = unit * plan.unit_bytes;
    u64 len = threadIdx.x < active && worker < workers && index < plan.units ? plan.unit_bytes : 0;
    if (len && plan.action == WRITE) fill(data, pairs, mix(plan.seed + mix(unit)));

    u64 before = forebay::now_ns();
    status = plan.action == WRITE ? forebay::write(client, plan.nsid, offset, data, len)
                                  : forebay::read(client, plan.nsid, offset, data, len);
    if (len && status == forebay::OK) {
      u64 latency = forebay::now_ns() - before;
      atomicAdd(&tally->latencies[bucket(latency)], 1ull);
      waited_ns += latency;
      operations++;
      u64 sum = checksum(data, pairs);
      if (plan.action == CHECK) mismatches += sum != checksums[unit];
      else checksums[unit] = sum;
    }
  }
  atomicAdd(&tally->operations, operations);
  atomicAdd(&tally->mismatches, mismatches);
  atomicAdd(&tally->waited_ns, waited_ns);
  if (status != forebay::OK) atomicCAS(&tally->failure, forebay::OK, status);
}
