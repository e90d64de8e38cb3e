// Reads a list in which a part may be some columns of a table whose rows are so close that they touch every block. One
// command takes many such rows to staging, with the gaps between them, and only the columns cross the link. It follows
// sharing.cuh.

namespace columns {

using namespace moves;

// Only a warp's first lane has a part.
struct ColumnOwner : Owner {
  // So each command starts on a line of its part.
  static constexpr bool CUTS_AT_BLOCKS = false;

  // For columns, `destination` is where the command's bytes would go if the gaps were kept.
  template <bool FROM_STAGING> __device__ void stage(const Rings& rings, const Group& group, const InFlight& flight, u8* destination) const {
    if (!FROM_STAGING) return;
    if (!group.ballot(destination && part.run_bytes)) return copy_payloads<true>(rings, group, flight, destination);
    constexpr u32 BATCH = 4;
    group.sync();
    u32 row_lines = group.from(0, part.run_bytes / 16), stride_lines = group.from(0, part.volume_stride / 16);
    auto wanted_before = [&](u32 line) { return line / stride_lines * row_lines + least(line % stride_lines, row_lines); };
    u32 start = group.from(0, u32(((u64)destination - (u64)part.data) / 16));
    u32 end = wanted_before(start + group.from(0, flight.len) / 16), lanes = count_bits(group.mask);
    u8* to = (u8*)group.from(0, (u64)part.data);
    const Line* staging = (const Line*)(rings.staging + group.from(0, slot_index(rings, flight)) * STAGING_PER_SLOT);
#pragma unroll 1
    for (u32 first = wanted_before(start) + rank_in(group.mask, group); first < end; first += BATCH * lanes) {
      Line batch[BATCH];
#pragma unroll
      for (u32 i = 0; i < BATCH; i++) {
        u32 at = first + i * lanes;
        if (at < end) batch[i] = load_line(staging + (at / row_lines * stride_lines + at % row_lines - start));
      }
#pragma unroll
      for (u32 i = 0; i < BATCH; i++) {
        if (first + i * lanes < end) store_line(to + 16 * (first + i * lanes), batch[i]);
      }
    }
    group.sync();
  }
};

}  // namespace columns

// For a staged path, and one lane in each warp.
extern "C" __global__ void __launch_bounds__(512, 1) forebay_columns(moves::Launch launch, moves::Part* parts, forebay::u64 count) {
  using namespace columns;
  Group group(launch.client);
  in_rounds(launch, group, count, [&](u64 number) {
    Part part = number < count ? parts[number] : Part{};
    return u64(read_staged(launch, group, part, ColumnOwner{{{}, launch, part}}));
  });
}
