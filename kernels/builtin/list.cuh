// Moves a list of parts, and makes their checksums if asked. It follows sharing.cuh.

namespace moves {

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
