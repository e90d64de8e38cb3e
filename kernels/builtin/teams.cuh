// Reads a few long parts on a staged path. A warp alone has 4 KiB in flight on the link, so each part gets a team of
// warps. The first runs its commands, and all copy. It follows rows.cuh, and has no CPU build.

namespace teams {

using namespace moves;

constexpr u32 TEAM_WARPS = 4, TEAMS_IN_BLOCK = 4;

// What the first warp asks of its team. One of no length ends the team.
struct Copy {
  u8 *to, *staging;
  u32 len;
};

__device__ inline u32 team_in_block() { return threadIdx.x / 32 / TEAM_WARPS; }
__device__ inline u32 warp_in_team() { return threadIdx.x / 32 % TEAM_WARPS; }

// It also orders the team's accesses to memory, between the first warp's acquire of a completion and its release of the slots.
__device__ inline void meet() { asm volatile("barrier.sync %0, %1;" ::"r"(1 + team_in_block()), "n"(32 * TEAM_WARPS) : "memory"); }

// Waits for the next copy, and does this warp's share. Says whether there was one.
__device__ inline bool copy_together(const Group& group, const Copy& asked) {
  meet();
  Copy all = asked;
  if (!all.len) return false;
#pragma unroll 1
  for (u32 at = warp_in_team() * STAGING_PER_SLOT; at < all.len; at += TEAM_WARPS * STAGING_PER_SLOT) {
    copy<true>(group, all.to + at, all.staging + at, least(all.len - at, STAGING_PER_SLOT));
  }
  meet();
  return true;
}

struct TeamOwner : Owner {
  static constexpr u32 WARPS = TEAM_WARPS;

  Copy& asked;

  template <bool FROM_STAGING> __device__ void stage(const Rings& rings, const Group& group, const InFlight& flight, u8* destination) const {
    if (!FROM_STAGING) return;
    if (destination) asked = Copy{destination, rings.staging + slot_index(rings, flight) * STAGING_PER_SLOT, flight.len};
    if (group.ballot(destination != nullptr)) copy_together(group, asked);
  }
};

}  // namespace teams

// Takes a list of `parts`, or else `rows`. Blocks are whole teams, and there is one for each of the `count` parts.
extern "C" __global__ void __launch_bounds__(512, 1)
    forebay_teams(moves::Launch launch, moves::Rows rows, const moves::Part* parts, forebay::u64 count) {
  using namespace teams;
  __shared__ Copy copies[TEAMS_IN_BLOCK];
  Copy& asked = copies[team_in_block()];
  Group group(launch.client);
  // The barrier counts on whole warps.
  group.mask = ~0u;
  u64 number = warp_in_grid() / TEAM_WARPS, failure = 0;
  if (number >= count) return;
  if (warp_in_team() > 0) {
    while (copy_together(group, asked)) {
    }
    return;
  }
  check_few_indices(launch, group, rows);
  Part part = !leads(group) ? Part{} : parts ? parts[number] : part_of_rows(rows, number, failure);
  Status status = WITHDRAWN;
  if (!group.ballot(reason_to_stop(launch) != 0)) status = read_staged(launch, group, part, TeamOwner{{{}, launch, part}, asked});
  report(launch, failure ? failure : status);
  if (leads(group)) asked.len = 0;
  meet();
}
