// How lanes share a launch's parts. It follows moves.cu.
//
// The first `lanes` lanes of a warp each move one part at a time, and all its lanes help to copy. They do so together in
// rounds, or for many long parts in turns. Before each round or turn, a lane looks at its stream's latch.

namespace moves {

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

}  // namespace moves
