// Moves the rows of a table, by position or by index. It follows sharing.cuh.

namespace moves {

// Not an NVMe status.
constexpr Status BAD_INDEX = 0x8001;

// A negative index becomes a huge one.
__device__ inline u64 row_at(const Rows& rows, u64 position) {
  if (!rows.indices) return position;
  return rows.index_bytes == 4 ? (long long)((const int*)rows.indices)[position] : ((const long long*)rows.indices)[position];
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
