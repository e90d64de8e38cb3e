// Forebay's device API: NVMe I/O from CUDA kernels. docs/kernels.md is the manual.
//
// The header includes nothing under nvcc and NVRTC, and needs C++17 and compute capability 7.0. A host
// C++ compiler gets the CPU build, in which threads stand in for lanes.
//
// Any thread may make any call, in any launch shape, divergent or not. Lanes of a warp that arrive
// together share the work, so a lane with nothing to move speeds the others up by passing a length of 0.
#pragma once

#ifdef __CUDACC__
#define FOREBAY_FN __device__ inline
#else
#include "forebay_cpu.h"
#define FOREBAY_FN inline
#endif

namespace forebay {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// ---- Types ------------------------------------------------------------------------------------------

// An NVMe status field: code in bits 0-7, type in bits 8-10, Do Not Retry in bit 14. Zero is success.
using Status = u32;
constexpr Status OK = 0;
constexpr Status INVALID_OPCODE = 0x4001;
constexpr Status INVALID_FIELD = 0x4002;
constexpr Status INVALID_NAMESPACE = 0x400b;
constexpr Status UNREGISTERED_BUFFER = 0x4016;
constexpr Status WRITE_PROTECTED = 0x4020;
constexpr Status OUT_OF_RANGE = 0x4080;
constexpr Status CAPACITY_EXCEEDED = 0x4081;
constexpr Status NOT_READY = 0x0082;
constexpr Status RESERVATION_CONFLICT = 0x4083;
constexpr Status VALUE_TOO_LARGE = 0x4085;
constexpr Status INVALID_KEY = 0x4086;
constexpr Status NO_SUCH_KEY = 0x4087;
constexpr Status KEY_EXISTS = 0x4089;
constexpr Status IS_A_STORE = 0x40d1;
constexpr Status NOT_A_STORE = 0x40d2;
constexpr Status UNWRITTEN = 0x40d3;
constexpr Status WRITE_FAULT = 0x4280;
constexpr Status MEDIA_ERROR = 0x4281;
// These two poison the attachment: every later call fails, and a write's outcome is unknown.
constexpr Status TIMED_OUT = 0x4370;
constexpr Status ABORTED = 0x4371;
// Not an NVMe status: `submit` found no free slot.
constexpr Status BUSY = 0x8000;

enum Opcode : u8 { FLUSH = 0x00, WRITE = 0x01, READ = 0x02, WRITE_ZEROES = 0x08, TRIM = 0x09 };

// Bits of Command::control.
constexpr u16 FORCE_UNIT_ACCESS = 1 << 14;
constexpr u16 DEALLOCATE = 1 << 9;

// The most that one prepared command may move. Blocking calls take any length.
constexpr u32 MAX_COMMAND_BYTES = 1 << 20;

// A 64-byte NVMe command, from `prepare` or from the host. `slot` and `sequence` are filled in later.
struct alignas(16) Command {
  u8 opcode, flags;
  u16 slot;
  u32 nsid;
  u64 sequence;
  u32 byte_skip, byte_len;  // the part of the blocks that moves; both 0 for all
  u32 region, range_blocks;  // TRIM holds its range here and in data_offset
  u64 data_offset;
  u64 lba;
  u16 block_count;  // zero-based
  u16 control;
  u32 reserved[3];
};

// The key of an object in a store: 1 to 16 bytes, which the host gives or `make_key` makes.
struct Key {
  u32 words[4];  // its bytes, and then zeros
  u32 len;
};

// An attachment. The host makes it, and passes kernels a pointer to it.
struct Client;

namespace detail {

// ---- Memory shared with the host library and the service --------------------------------------------

constexpr u32 VERSION = 1;
constexpr u32 MAX_REGIONS = 256;
constexpr u32 VOLUME_BUCKETS = 4096;
constexpr u32 STAGING_PER_SLOT = 4096;
constexpr u32 LONGEST_RUN = 32;
constexpr u64 TRIM_ONE_RANGE = 1ull << 34;
// In Command::control. A command that has a key is for the volume's store.
constexpr u16 KEY_LENGTH = 0x1f;
constexpr u32 OBJECT_BLOCK_SHIFT = 12;
constexpr u64 MAX_OBJECT_BYTES = 1ull << 44;

struct alignas(16) Region {
  u8* base;
  u64 len;
};

struct alignas(16) Volume {
  u32 nsid, block_shift;
  u64 size;
};

// In GPU memory, because PCIe GPUs have no atomics on host memory.
struct alignas(256) Queue {
  u64 claimed;    // ring positions that were handed out
  u64 published;  // of those, the ones that the doorbell covers
  alignas(128) u32 busy[32];  // a bit for each slot
};

}  // namespace detail

struct Client {
  u32 version, queue_count, depth, region_count;
  u64 deadline_ns;
  u64 poison;
  u64* abort;
  u32* doorbells;
  u64* progress;  // one to a cache line
  u64* completions;
  Command* entries;
  Command* held;
  u8* staging;  // null on a direct path
  detail::Queue* queues;
  u64 activity;  // changes while any queue moves
  u64 nonce;     // with `drafts`, which counts them, it makes the key of each draft
  u64 drafts;
  u32 queue_step, reserved;  // the step has no factor in common with `queue_count`
  detail::Region regions[detail::MAX_REGIONS];     // indexed by region; 0 is never a buffer
  detail::Volume volumes[detail::VOLUME_BUCKETS];  // open addressing by NSID
};

static_assert(sizeof(Command) == 64 && sizeof(detail::Queue) == 256 && sizeof(Client) == 69760, "layout");

namespace detail {

// ---- What differs between the GPU and the CPU build -------------------------------------------------

struct alignas(16) Line {
  u64 low, high;
};

#ifdef __CUDACC__

FOREBAY_FN u64 clock_ns() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
FOREBAY_FN void nap(u32 ns) { __nanosleep(ns); }
FOREBAY_FN u32 count_bits(u32 bits) { return __popc(bits); }
FOREBAY_FN u32 lowest_bit(u32 bits) { return __ffs(bits) - 1; }

// "Shared" is shared with the service; "local" is shared among the threads of this GPU only.
FOREBAY_FN u64 acquire_shared(const u64* word) {
  u64 value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}
FOREBAY_FN u64 acquire_local(const u64* word) {
  u64 value;
  asm volatile("ld.acquire.gpu.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}
FOREBAY_FN void release_local(u64* word, u64 value) {
  asm volatile("st.release.gpu.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}
template <class T> FOREBAY_FN T load_relaxed(const T* word) { return *static_cast<const volatile T*>(word); }
template <class T> FOREBAY_FN void store_relaxed(T* word, T value) { *static_cast<volatile T*>(word) = value; }
FOREBAY_FN void fence_shared() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
FOREBAY_FN u64 fetch_add(u64* word, u64 amount) {
  u64 before;
  asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %2;" : "=l"(before) : "l"(word), "l"(amount) : "memory");
  return before;
}
FOREBAY_FN u32 acquire_bits(u32* word, u32 bits) {
  u32 before;
  asm volatile("atom.acquire.gpu.or.b32 %0, [%1], %2;" : "=r"(before) : "l"(word), "r"(bits) : "memory");
  return before;
}
FOREBAY_FN void release_bits(u32* word, u32 bits) {
  asm volatile("red.release.gpu.and.b32 [%0], %1;" ::"l"(word), "r"(~bits) : "memory");
}
FOREBAY_FN void prefetch(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }
FOREBAY_FN Line load_line(const Line* line) {
  Line value;
  asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];" : "=l"(value.low), "=l"(value.high) : "l"(line) : "memory");
  return value;
}

// The lanes of a warp that are making the same call on the same client. All of them call each method.
struct Group {
  u32 mask, lane;

  FOREBAY_FN explicit Group(const void* client) : mask(__match_any_sync(__activemask(), (u64)client)) {
    asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  }
  FOREBAY_FN u32 ballot(bool vote) const { return __ballot_sync(mask, vote) & mask; }
  template <class T> FOREBAY_FN T from(u32 source, T value) const { return __shfl_sync(mask, value, source); }
  FOREBAY_FN void sync() const { __syncwarp(mask); }
};

FOREBAY_FN u32 warp_width() { return 32; }
FOREBAY_FN u64 longest_nap_ns() { return 100000; }
// For how long a wait does nothing but poll.
FOREBAY_FN u64 eager_ns() { return 8000; }

#else
using namespace cpu::primitives;
FOREBAY_FN void prefetch(const void*) {}
FOREBAY_FN Line load_line(const Line* line) { return *line; }
#endif

template <class T> FOREBAY_FN T least(T a, T b) { return a < b ? a : b; }
FOREBAY_FN u32 low_bits(u32 count) { return count >= 32 ? ~0u : (1u << count) - 1; }
template <class Lanes> FOREBAY_FN u32 rank_in(u32 lanes, const Lanes& group) { return count_bits(lanes & low_bits(group.lane)); }
template <class Lanes> FOREBAY_FN bool leads(const Lanes& group) { return rank_in(group.mask, group) == 0; }
FOREBAY_FN u32 thread_in_block() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
FOREBAY_FN u32 block_size() { return blockDim.x * blockDim.y * blockDim.z; }

FOREBAY_FN u32 warp_in_grid() {
  u32 block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  return block * ((block_size() + warp_width() - 1) / warp_width()) + thread_in_block() / warp_width();
}

// A group of one lane, known to the compiler. Each exchange in a real group takes about 50 ns.
struct Solo {
  static constexpr u32 mask = 1, lane = 0;

  FOREBAY_FN u32 ballot(bool vote) const { return vote; }
  template <class T> FOREBAY_FN T from(u32, T value) const { return value; }
  FOREBAY_FN void sync() const {}
};

// What never changes in a Client. Every acquire empties the multiprocessor's cache, so a call reads these
// once and together: each read that is left for later costs it a trip to memory.
struct Rings {
  Client* client;
  u32 queue_count, queue_step, depth;
  u32* doorbells;
  u64* completions;
  Command *entries, *held;
  u8* staging;
  Queue* queues;

  FOREBAY_FN Rings(Client* of)
      : client(of), queue_count(of->queue_count), queue_step(of->queue_step), depth(of->depth), doorbells(of->doorbells),
        completions(of->completions), entries(of->entries), held(of->held), staging(of->staging), queues(of->queues) {}
};

// ---- Checking a call --------------------------------------------------------------------------------

// What is left of one lane's call. It becomes one command, or several in turn.
struct Job {
  Status status;
  bool pending;
  u8 opcode;
  u16 control;
  u32 nsid, block_shift, region;
  u64 offset, len;
  u8* data;
};

FOREBAY_FN bool moves_data(u8 opcode) { return opcode == READ || opcode == WRITE; }

FOREBAY_FN Job refuse(Status status) {
  Job job{};
  job.status = status;
  return job;
}

// Its NSID is 0 if there is none.
FOREBAY_FN Volume find_volume(const Client* client, u32 nsid) {
  for (u32 bucket = nsid;; bucket++) {
    Volume volume = client->volumes[bucket % VOLUME_BUCKETS];
    if (volume.nsid == 0 || volume.nsid == nsid) return volume;
  }
}

FOREBAY_FN bool within(u64 offset, u64 len, u64 size) { return offset <= size && len <= size - offset; }

FOREBAY_FN u32 find_region(const Client* client, const void* data, u64 len) {
  // Several at a time, so that their reads overlap.
  constexpr u32 BATCH = 4;
  static_assert(MAX_REGIONS % BATCH == 0, "a batch stays within the table");
  u32 count = client->region_count, found = 0, first = 0;
  do {
#pragma unroll
    for (u32 i = BATCH; i-- > 0;) {
      Region region = client->regions[first + i];
      if ((first + i - 1 < count - 1) & within((u64)data - (u64)region.base, len, region.len)) found = first + i;
    }
  } while (!found && (first += BATCH) < count);
  return found;
}

// The service checks each command again. Checking the whole call here keeps a bad one from half happening.
FOREBAY_FN Job plan(const Client* client, u8 opcode, u32 nsid, u64 offset, const void* data, u64 len, u16 control,
                    u32 region, bool of_object = false) {
  u32 version = client->version;
  Status poison = (Status)load_relaxed(&client->poison);
  Volume volume = find_volume(client, nsid);
  if (of_object) volume = Volume{volume.nsid, OBJECT_BLOCK_SHIFT, MAX_OBJECT_BYTES};
  control &= ~KEY_LENGTH;
  if (version != VERSION) return refuse(INVALID_FIELD);
  if (poison != OK) return refuse(poison);
  if (!volume.nsid) return refuse(INVALID_NAMESPACE);
  if (len == 0 && opcode != FLUSH) return refuse(OK);
  if (!within(offset, len, volume.size)) return refuse(OUT_OF_RANGE);
  if (moves_data(opcode)) {
    if (region == 0) return refuse(UNREGISTERED_BUFFER);
  } else if ((offset | len) & low_bits(volume.block_shift)) {
    return refuse(INVALID_FIELD);
  }
  return Job{OK, true, opcode, control, nsid, volume.block_shift, region, offset, len, (u8*)data};
}

FOREBAY_FN Job plan(const Client* client, const Command& command) {
  Volume volume = find_volume(client, command.nsid);
  if (!volume.nsid) return refuse(INVALID_NAMESPACE);
  if (command.flags & 3) return refuse(INVALID_FIELD);
  u32 shift = volume.block_shift, region = 0;
  u64 lba = command.lba, len = (u64(command.block_count) + 1) << shift, skip = 0;
  u8* data = nullptr;
  if (moves_data(command.opcode)) {
    if (command.byte_skip | command.byte_len) {
      skip = command.byte_skip;
      u64 end = skip + command.byte_len;
      if (!command.byte_len || skip >> shift || (end - 1) >> shift != command.block_count) return refuse(INVALID_FIELD);
      len = command.byte_len;
    }
    if (len > MAX_COMMAND_BYTES) return refuse(INVALID_FIELD);
    if (command.region < client->region_count && within(command.data_offset, len, client->regions[command.region].len)) {
      region = command.region;
      data = client->regions[region].base + command.data_offset;
    }
  } else if (command.opcode == TRIM) {
    if (command.lba != TRIM_ONE_RANGE) return refuse(INVALID_FIELD);
    lba = command.data_offset;
    len = u64(command.range_blocks) << shift;
  } else if (command.opcode == FLUSH) {
    lba = len = 0;
  } else if (command.opcode != WRITE_ZEROES) {
    return refuse(INVALID_OPCODE);
  }
  if (lba > volume.size >> shift) return refuse(OUT_OF_RANGE);
  return plan(client, command.opcode, command.nsid, (lba << shift) + skip, data, len, command.control, region);
}

// The command for the first `len` bytes of a job.
FOREBAY_FN Command encode(const Job& job, u64 len, u64 data_offset) {
  Command command{};
  command.opcode = job.opcode;
  command.nsid = job.nsid;
  command.control = job.control;
  u32 skip = u32(job.offset) & low_bits(job.block_shift);
  if (job.opcode == TRIM) {
    command.lba = TRIM_ONE_RANGE;
    command.range_blocks = u32(len >> job.block_shift);
    command.data_offset = job.offset >> job.block_shift;
  } else if (job.opcode != FLUSH) {
    command.lba = job.offset >> job.block_shift;
    command.block_count = u16((skip + len - 1) >> job.block_shift);
  }
  if (moves_data(job.opcode)) {
    command.byte_skip = skip;
    command.byte_len = u32(len);
    command.region = job.region;
    command.data_offset = data_offset;
  }
  return command;
}

// Makes a command one for an object. A read with a `version` is only for that value of the key.
FOREBAY_FN void add_key(Command& command, const Key& key, u32 version) {
  command.control |= u16(key.len);
  command.range_blocks = key.words[0];
#pragma unroll
  for (u32 i = 0; i < 3; i++) command.reserved[i] = key.words[i + 1];
  command.lba |= u64(version) << 32;
}

// ---- Deadlines --------------------------------------------------------------------------------------

// Measures the time for which a queue has shown no progress. It reads host memory seldom, because a
// million threads may be waiting.
struct Watchdog {
  u64 began, sampled, moved, progress;

  FOREBAY_FN static Watchdog start() {
    u64 now = clock_ns();
    return Watchdog{now, now, now, ~0ull};
  }

  // OK, or the status that has poisoned the attachment. One who waits `for_slots` takes them from any
  // queue, so the progress that other threads see counts too.
  FOREBAY_FN Status check(Client* client, u32 queue, bool for_slots) {
    if (Status poison = (Status)load_relaxed(&client->poison)) return poison;
    u64 now = clock_ns(), interval = least(client->deadline_ns / 32, 20000000ull);
    if (now - sampled < interval) return OK;
    sampled = now;
    u64 abort = acquire_shared(client->abort);
    Status status = !abort ? OK : abort == TIMED_OUT ? TIMED_OUT : ABORTED;
    u64 seen = acquire_shared(client->progress + 8 * queue) + (for_slots ? load_relaxed(&client->activity) : 0);
    if (seen != progress) {
      if (!for_slots) store_relaxed(&client->activity, now);
      progress = seen;
      moved = now;
    } else if (status == OK && now - moved >= client->deadline_ns - 3 * interval) {
      // Early by what sampling can hide, so that no waiter outlives the deadline.
      status = TIMED_OUT;
      // A service that resumes the rings must not take up what we are giving up on.
      store_relaxed(client->abort, u64(status));
      fence_shared();
    }
    if (status != OK) store_relaxed(&client->poison, u64(status));
    return status;
  }

  FOREBAY_FN bool is_new() const { return clock_ns() - began < eager_ns(); }

  // Short commands could keep a long run of slots from ever forming, so such a waiter settles for less.
  FOREBAY_FN bool is_starving() const { return clock_ns() - began > 100000000; }

  // Polling takes bandwidth from payloads, so the pause grows with the wait.
  FOREBAY_FN void pause() const {
    u64 waited = clock_ns() - began;
    nap(waited < 8000 ? 0 : u32(least(waited / 8, longest_nap_ns())));
  }
};

// Gives every lane the first failure of any.
FOREBAY_FN Status agree(const Group& group, Status status) {
  u32 failed = group.ballot(status != OK);
  return failed ? group.from(lowest_bit(failed), status) : OK;
}

// ---- Slots and staging ------------------------------------------------------------------------------

// One lane's command in flight. On a staged path each slot owns a page of staging, and a command takes
// a run of up to 32 neighbours: so one atomic gets both, and nobody waits for one while holding the other.
struct InFlight {
  u32 queue, slot, slots;  // `slots` is 0 when the lane has nothing in flight
  u32 len;
  u64 sequence;
  u8* destination;  // where a staged read goes
};

FOREBAY_FN u32 longest_run(const Rings& rings) { return least(rings.depth, LONGEST_RUN); }

FOREBAY_FN u32 slots_wanted(const Rings& rings, const Job& job) {
  if (!job.pending) return 0;
  if (!rings.staging || !moves_data(job.opcode)) return 1;
  return u32(least((job.len + STAGING_PER_SLOT - 1) / STAGING_PER_SLOT, u64(longest_run(rings))));
}

// How much of a job one command takes.
FOREBAY_FN u32 command_len(const Rings& rings, const Job& job, u32 slots, bool cuts_at_blocks = true) {
  u64 most = job.opcode == TRIM            ? 1u << 30
             : job.opcode == WRITE_ZEROES ? 65536u << job.block_shift
             : rings.staging            ? slots * STAGING_PER_SLOT
                                          : MAX_COMMAND_BYTES;
  return u32(job.len <= most ? job.len : most - (cuts_at_blocks ? job.offset & low_bits(job.block_shift) : 0));
}

// The first run of `count` set bits, or 0.
FOREBAY_FN u32 find_run(u32 bits, u32 count) {
  for (u32 covered = 1; covered < count;) {
    u32 step = least(covered, count - covered);
    bits &= bits >> step;
    covered += step;
  }
  return bits ? low_bits(count) << lowest_bit(bits) : 0;
}

// Shares the `vacant` bits out among the lanes that want some. Returns this lane's; `all` gets everyone's.
FOREBAY_FN u32 share_out(const Group& group, u32 vacant, u32 wanted, bool settle_for_less, u32& all) {
  u32 wanting = group.ballot(wanted > 0), mine = 0, left = vacant;
  bool singles = !group.ballot(wanted > 1);
  for (; wanting && left; wanting &= wanting - 1) {
    u32 lane = lowest_bit(wanting), run = left & -left;
    if (!singles) {
      u32 count = group.from(lane, wanted);
      while (!(run = find_run(left, count)) && settle_for_less) count /= 2;
    }
    if (lane == group.lane) mine = run;
    left &= ~run;
  }
  all = vacant & ~left;
  return mine;
}

// Tries once to get each lane the slots that it wants in `queue`. Says whether any lane got some.
FOREBAY_FN bool take_slots(const Rings& rings, const Group& group, u32 queue, u32 first_word, u32 wanted,
                           bool settle_for_less, InFlight& flight) {
  u32 words = (rings.depth + 31) / 32, leader = lowest_bit(group.mask);
  flight.slots = 0;
  for (u32 step = 0; step < words && group.ballot(wanted > 0); step++) {
    u32 word = (first_word + step) & (words - 1), all;
    u32* busy = &rings.queues[queue].busy[word];
    u32 vacant = ~group.from(leader, leads(group) ? load_relaxed(busy) : 0) & low_bits(rings.depth);
    if (!vacant) continue;
    u32 mine = share_out(group, vacant, wanted, settle_for_less, all);
    if (!all) continue;
    // Pairs with release_bits in `finish_commands`: the slots' last user has finished with their staging.
    u32 lost = group.from(leader, leads(group) ? acquire_bits(busy, all) : 0) & mine;
    if (lost && mine != lost) release_bits(busy, mine & ~lost);
    if (mine && !lost) {
      flight.queue = queue;
      flight.slot = word * 32 + lowest_bit(mine);
      flight.slots = count_bits(mine);
      wanted = 0;
    }
  }
  group.sync();
  return group.ballot(flight.slots > 0);
}

FOREBAY_FN u64 slot_index(const Rings& rings, const InFlight& flight) {
  return u64(flight.queue) * rings.depth + flight.slot;
}

// A file's tensors often start on a multiple of 8 or 4 bytes, and no more.
FOREBAY_FN void store_line(u8* to, const Line& line) {
  if ((u64)to % 16 == 0) {
    *(Line*)to = line;
  } else if ((u64)to % 4 == 0) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) ((u32*)to)[i] = u32((i < 2 ? line.low : line.high) >> i % 2 * 32);
  } else {
    memcpy(to, &line, 16);
  }
}

// Takes lines from `at` on, for as long as there are BATCH more for this lane.
template <u32 BATCH, class Store> FOREBAY_FN void copy_batches(const Line* from, u32 lines, u32 stride, u32& at, Store store) {
#pragma unroll 1
  for (; at + (BATCH - 1) * stride < lines; at += BATCH * stride) {
    Line batch[BATCH];
#pragma unroll
    for (u32 i = 0; i < BATCH; i++) batch[i] = load_line(from + at + i * stride);
#pragma unroll
    for (u32 i = 0; i < BATCH; i++) store(at + i * stride, batch[i]);
  }
}

// The whole group copies between a buffer of any alignment and staging.
template <bool FROM_STAGING> FOREBAY_FN void copy(const Group& group, u8* buffer, u8* staging, u32 len) {
  u32 rank = rank_in(group.mask, group), stride = count_bits(group.mask), lines = len / 16, at = rank;
  bool source_aligned = FROM_STAGING || (u64)buffer % 16 == 0;
  const Line* from = (const Line*)(FROM_STAGING ? staging : buffer);
  u8* to = FROM_STAGING ? buffer : staging;
#ifndef __CUDACC__
  if (stride == 1) return void(memcpy(to, from, len));
#endif
  // A round trip to the host takes a microsecond or two, so a lane has several loads under way at once.
  // A whole warp then moves 4 KiB in one.
  if (source_aligned && (u64)to % 16 == 0) copy_batches<8>(from, lines, stride, at, [&](u32 i, Line line) { ((Line*)to)[i] = line; });
  if (source_aligned && (u64)to % 16 == 8) {
    copy_batches<8>(from, lines, stride, at, [&](u32 i, Line line) { ((u64*)to)[2 * i] = line.low, ((u64*)to)[2 * i + 1] = line.high; });
  }
  if (source_aligned) copy_batches<4>(from, lines, stride, at, [&](u32 i, Line line) { store_line(to + 16 * i, line); });
  // Staging is still moved in whole lines, because it is the side on which an access is dear.
#pragma unroll 1
  for (; at < lines; at += stride) {
    Line line;
    if (source_aligned) line = load_line(from + at);
    else memcpy(&line, buffer + 16 * at, 16);
    store_line(to + 16 * at, line);
  }
#pragma unroll 1
  for (at = 16 * lines + rank; at < len; at += stride) to[at] = load_relaxed((const u8*)from + at);
}

// Copies the payload of each lane that has a `buffer`, one after the other.
template <bool FROM_STAGING>
FOREBAY_FN void copy_payloads(const Rings& rings, const Group& group, const InFlight& flight, u8* buffer) {
  group.sync();
  for (u32 lanes = group.ballot(buffer != nullptr); lanes; lanes &= lanes - 1) {
    u32 lane = lowest_bit(lanes);
    u8* staging = rings.staging + u64(group.from(lane, u32(slot_index(rings, flight)))) * STAGING_PER_SLOT;
    copy<FROM_STAGING>(group, (u8*)group.from(lane, (u64)buffer), staging, group.from(lane, flight.len));
  }
  group.sync();
}

// ---- Submission and completion ----------------------------------------------------------------------

// A call's owner has the last word on each of its commands, and copies their payloads to and from staging. The built-in
// kernels' can also withdraw a call, whose lanes then start no further command and deliver no data that is staged.
struct NoOwner {
  // Whether all but a job's last command end on a block boundary. Otherwise they move whole pages of staging.
  static constexpr bool CUTS_AT_BLOCKS = true;
  // Of so many neighbouring warps, one makes calls.
  static constexpr u32 WARPS = 1;

  FOREBAY_FN void finish(Command&) const {}
  FOREBAY_FN bool has_withdrawn() const { return false; }
  template <bool FROM_STAGING> FOREBAY_FN void stage(const Rings& rings, const Group& group, const InFlight& flight, u8* buffer) const {
    copy_payloads<FROM_STAGING>(rings, group, flight, buffer);
  }
};

// Turns the start of each job whose lane has slots in `queue` into a command, and rings once for all. The
// payloads of writes are in staging by now.
template <class Lanes, class Owner>
FOREBAY_FN void publish(const Rings& rings, const Lanes& group, u32 queue, Job& job, InFlight& flight, const Owner& owner) {
  bool has_slots = flight.slots > 0, staged = has_slots && rings.staging;
  flight.destination = staged && job.opcode == READ ? job.data : nullptr;

  // Only now take ring positions: later ones cannot be published until these are. The ring has room,
  // since it is as long as there are slots.
  Queue* state = &rings.queues[queue];
  u32 lanes = group.ballot(has_slots), count = count_bits(lanes);
  u64 claimed = leads(group) ? fetch_add(&state->claimed, count) : 0;
  Command command = encode(job, flight.len, rings.staging ? slot_index(rings, flight) * STAGING_PER_SLOT
                                                          : (u64)job.data - (u64)rings.client->regions[job.region].base);
  if (staged) command.region = 0;
  command.slot = u16(flight.slot);
  owner.finish(command);
  u64 published = leads(group) ? acquire_local(&state->published) : 0, first = group.from(lowest_bit(group.mask), claimed);
  if (has_slots) {
    u64 position = first + rank_in(lanes, group);
    command.sequence = flight.sequence = position + 1;
    rings.entries[u64(queue) * rings.depth + (position & (rings.depth - 1))] = command;
    rings.held[slot_index(rings, flight)] = command;
    job.offset += flight.len;
    job.data += moves_data(job.opcode) ? flight.len : 0;
    job.len -= flight.len;
    job.pending = job.len > 0;
  }
  // Pairs with release_local below: the doorbell never moves back. The holder of the earlier positions is
  // running and waits for nothing else, unless it has been killed.
  bool is_turn = leads(group) && published == first;
  if (leads(group) && !is_turn) {
    Watchdog watch = Watchdog::start();
    while (!(is_turn = acquire_local(&state->published) == first) && watch.check(rings.client, queue, false) == OK) nap(0);
  }
  // Each lane fences its own writes. The leader's fence and store are also the release that pairs with
  // the service's acquire.
  group.sync();
  fence_shared();
  group.sync();
  if (is_turn) {
    store_relaxed(rings.doorbells + queue, u32(first + count));
    release_local(&state->published, first + count);
  }
  group.sync();
}

template <class Owner = NoOwner>
FOREBAY_FN void start_commands(const Rings& rings, const Group& group, u32 queue, Job& job, InFlight& flight, const Owner& owner = {}) {
  flight.len = flight.slots ? command_len(rings, job, flight.slots, Owner::CUTS_AT_BLOCKS) : 0;
  owner.template stage<false>(rings, group, flight, flight.slots && rings.staging && job.opcode == WRITE ? job.data : nullptr);
  publish(rings, group, queue, job, flight, owner);
}

// The quickest start, for a small read of a single lane. It tries for one slot, without a look first.
template <class Owner> FOREBAY_FN void start_alone(const Rings& rings, u32 queue, u32 word, Job& job, InFlight& flight, const Owner& owner) {
  word &= (rings.depth + 31) / 32 - 1;
  // Pairs with release_bits in `finish_commands`, as in `take_slots`.
  if (job.opcode != READ || job.len > STAGING_PER_SLOT || acquire_bits(&rings.queues[queue].busy[word], 1) & 1) return;
  flight = InFlight{queue, 32 * word, 1, u32(job.len), 0, nullptr};
  publish(rings, Solo{}, queue, job, flight, owner);
}

// Not an NVMe status.
constexpr Status WITHDRAWN = 0x8002;

// Looks once at this lane's command. If it has completed, `status` becomes its result.
FOREBAY_FN bool has_completed(const Rings& rings, const InFlight& flight, Status& status) {
  u64 word = flight.slots ? acquire_shared(rings.completions + slot_index(rings, flight)) : 0;
  bool done = flight.slots && word >> 16 == (flight.sequence << 16) >> 16;
  if (done) status = Status(word & 0xffff);
  return done;
}

// Each lane that is `done`, with its command's `status`, delivers the data and frees its slots.
template <class Owner>
FOREBAY_FN void finish_commands(const Rings& rings, const Group& group, bool done, InFlight& flight, Status& status, const Owner& owner) {
  if (done && status == OK && flight.destination && owner.has_withdrawn()) status = WITHDRAWN;
  owner.template stage<true>(rings, group, flight, done && status == OK ? flight.destination : nullptr);
  if (done) {
    release_bits(&rings.queues[flight.queue].busy[flight.slot / 32], low_bits(flight.slots) << flight.slot % 32);
    flight.slots = 0;
  }
  if (leads(group)) store_relaxed(&rings.client->activity, clock_ns());
}

// Finishes the commands that have completed, and says whether there were any.
template <class Owner = NoOwner>
FOREBAY_FN bool reap(const Rings& rings, const Group& group, InFlight& flight, Status& status, Owner owner = {}) {
  bool done = has_completed(rings, flight, status);
  if (!group.ballot(done)) return false;
  finish_commands(rings, group, done, flight, status, owner);
  return true;
}

// Gives up on the commands in flight if the attachment is poisoned. The service may still use their
// slots, so those are never freed.
FOREBAY_FN void enforce_deadline(const Rings& rings, const Group& group, InFlight& flight, Status& status, Watchdog& watch) {
  Status poison = agree(group, flight.slots ? watch.check(rings.client, flight.queue, false) : OK);
  if (poison != OK && flight.slots) {
    status = poison;
    flight.slots = 0;
  }
}

template <class Owner = NoOwner>
FOREBAY_FN void reap_all(const Rings& rings, const Group& group, InFlight& flight, Status& status, Watchdog& watch,
                         Owner owner = {}) {
  while (group.ballot(flight.slots > 0)) {
    if (reap(rings, group, flight, status, owner) || group.ballot(watch.is_new())) continue;
    enforce_deadline(rings, group, flight, status, watch);
#if defined(__CUDACC__) || defined(FOREBAY_CPU_WARPS)
    watch.pause();
#else
    if (!flight.slots) return;
    cpu::wait_until(watch.began, [&] {
      return has_completed(rings, flight, status) || watch.check(rings.client, flight.queue, false) != OK;
    });
#endif
  }
}

// Neighbouring queues belong to one reactor, so neighbouring warps start far apart.
FOREBAY_FN u32 home_queue(const Rings& rings, u32 warp) {
  return warp % rings.queue_count * rings.queue_step % rings.queue_count;
}

// Runs every lane's job to its end, in waves: a lane waits for slots only while the group holds none.
template <class Owner = NoOwner>
FOREBAY_FN Status run(Rings rings, const Group& group, Job job, Owner owner = {}) {
  u32 warp = warp_in_grid() / Owner::WARPS, home = home_queue(rings, warp), word = warp / rings.queue_count;
  InFlight flight{};
  u32 pending = group.ballot(job.pending);
  if (count_bits(pending) == 1 && job.pending) start_alone(rings, home, word, job, flight, owner);
  bool is_started = group.ballot(flight.slots > 0);
  while (pending) {
    Watchdog watch = Watchdog::start();
    for (u32 attempt = 1, queue = home; !is_started; attempt++) {
      bool starving = attempt > 2 && group.ballot(watch.is_starving());
      if (take_slots(rings, group, queue, word, slots_wanted(rings, job), starving, flight)) {
        start_commands(rings, group, queue, job, flight, owner);
        watch = Watchdog::start();
        break;
      }
      if (attempt % 2 == 0) {
        Status end = agree(group, owner.has_withdrawn() ? WITHDRAWN : watch.check(rings.client, home, true));
        if (end != OK) return job.pending ? end : job.status;
        watch.pause();
      }
      queue = attempt % 2 ? (home + 1 + attempt / 2) % rings.queue_count : home;
    }
    reap_all(rings, group, flight, job.status, watch, owner);
    job.pending &= job.status == OK;
    is_started = false;
    // Reading the rings again for each wave frees their registers while one completes.
    if ((pending = group.ballot(job.pending))) rings = Rings(rings.client);
  }
  return job.status;
}

FOREBAY_FN Status call(Client* client, u8 opcode, u32 nsid, u64 offset, const void* data, u64 len, u16 control) {
  Rings rings(client);
  Group group(client);
  prefetch(&client->regions[1]);
  prefetch(&client->regions[2]);
  Job job = plan(client, opcode, nsid, offset, data, len, control, 1);
  if (job.pending && moves_data(opcode) && !(job.region = data ? find_region(client, data, len) : 0)) job = refuse(UNREGISTERED_BUFFER);
  return run(rings, group, job);
}

enum StoreOpcode : u8 { DELETE_KEY = 0x10, EXIST = 0x14, CREATE = 0x80, CALL = 0x83, COMMIT = 0x84, ABANDON = 0x88 };

// A call to a store. Its job moves the payload as a read or a write does, or has none, as a flush.
struct ObjectCall : NoOwner {
  Key key;
  u8 opcode;
  u16 options;
  u32 version;
  u64 low, high;  // what a command without a payload has in `data_offset` and in `lba`

  FOREBAY_FN void finish(Command& command) const {
    if (command.opcode == FLUSH) command.data_offset = low, command.lba = high, command.block_count = options;
    command.opcode = opcode;
    add_key(command, key, version);
  }
};

// A lane that is not `wanted` only helps the others.
FOREBAY_FN Status call_object(Client* client, u32 nsid, const ObjectCall& call, bool wanted, u8 moves = FLUSH, u64 offset = 0,
                              const void* data = nullptr, u64 len = 0, u16 control = 0) {
  Rings rings(client);
  Group group(client);
  Job job = wanted ? plan(client, moves, nsid, offset, data, len, control, 1, true) : refuse(OK);
  if (job.pending && call.key.len - 1 >= 16) job = refuse(INVALID_KEY);
  if (job.pending && moves_data(moves) && !(job.region = data ? find_region(client, data, len) : 0)) job = refuse(UNREGISTERED_BUFFER);
  return run(rings, group, job, call);
}

}  // namespace detail

// ---- Blocking calls ---------------------------------------------------------------------------------

// Reads `len` bytes at byte `offset` of a volume into a registered buffer. Neither need be aligned.
FOREBAY_FN Status read(Client* client, u32 nsid, u64 offset, void* buffer, u64 len) {
  return detail::call(client, READ, nsid, offset, buffer, len, 0);
}

// Writes exactly these bytes. They are durable after `flush`, or at once with FORCE_UNIT_ACCESS.
FOREBAY_FN Status write(Client* client, u32 nsid, u64 offset, const void* buffer, u64 len, u16 control = 0) {
  return detail::call(client, WRITE, nsid, offset, buffer, len, control);
}

// Makes durable every write to the volume that has completed, whoever made it.
FOREBAY_FN Status flush(Client* client, u32 nsid) { return detail::call(client, FLUSH, nsid, 0, nullptr, 0, 0); }

// Gives whole blocks back to the storage. On an encrypted volume they then read as zeros.
FOREBAY_FN Status trim(Client* client, u32 nsid, u64 offset, u64 len) {
  return detail::call(client, TRIM, nsid, offset, nullptr, len, 0);
}

// Makes whole blocks read as zeros.
FOREBAY_FN Status write_zeroes(Client* client, u32 nsid, u64 offset, u64 len, u16 control = 0) {
  return detail::call(client, WRITE_ZEROES, nsid, offset, nullptr, len, control);
}

// ---- Objects ----------------------------------------------------------------------------------------

// With a length that is not from 1 to 16, each call that takes the key fails with INVALID_KEY.
FOREBAY_FN Key make_key(const void* bytes, u32 len) {
  Key key{{}, len};
#pragma unroll
  for (u32 i = 0; i < 16; i++) {
    if (i < len && len <= 16) key.words[i / 4] |= u32(((const u8*)bytes)[i]) << i % 4 * 8;
  }
  return key;
}

// What `stat` delivers. `version` tells a value from others that its key has had, and is zero for a file.
struct Stat {
  u64 size;
  u32 version, reserved;
};

// When a value may be stored.
enum Condition : u16 { ALWAYS = 0, IF_PRESENT = 1, IF_ABSENT = 2 };

// OK, or NO_SUCH_KEY.
FOREBAY_FN Status exists(Client* client, u32 nsid, const Key& key) {
  return detail::call_object(client, nsid, {{}, key, detail::EXIST, 0, 0, 0, 0}, true);
}

// The same, and it fills `found`, which lies in a registered buffer.
FOREBAY_FN Status stat(Client* client, u32 nsid, const Key& key, Stat* found) {
  return detail::call_object(client, nsid, {{}, key, detail::EXIST, 0, 0, 0, 0}, true, READ, 0, found, sizeof(Stat));
}

// Reads `len` bytes at `offset` of a file or a value. A miss is NO_SUCH_KEY, and the buffer then holds nothing of use.
// All the bytes are of one value: the one of `version`, or else the present one, which costs a read of over 4 KiB one
// more round trip.
FOREBAY_FN Status retrieve(Client* client, u32 nsid, const Key& key, u64 offset, void* buffer, u64 len, u32 version = 0) {
  using namespace detail;
  bool asks = version == 0 && len > STAGING_PER_SLOT;
  Status status = OK;
  // One call in a loop, which halves the code.
#pragma unroll 1
  for (u32 step = 0; step < 2; step++) {
    bool is_stat = step == 0;
    Status result = call_object(client, nsid, {{}, key, u8(is_stat ? u8(EXIST) : u8(READ)), 0, version, 0, 0}, is_stat ? asks : status == OK,
                                READ, is_stat ? 0 : offset, buffer, is_stat ? sizeof(Stat) : len);
    if (status == OK) status = result;
    if (is_stat && asks && status == OK) memcpy(&version, (const u8*)buffer + sizeof(u64), sizeof version);
  }
  return status;
}

// Writes exactly these bytes of a draft, from any lanes and in any order. Given a file's key, it changes that in place.
FOREBAY_FN Status write_part(Client* client, u32 nsid, const Key& key, u64 offset, const void* buffer, u64 len, u16 control = 0) {
  return detail::call_object(client, nsid, {{}, key, WRITE, 0, 0, 0, 0}, true, WRITE, offset, buffer, len, control);
}

// Makes a draft of `size` bytes, which nobody can read. It lasts until a commit succeeds, `abandon`, or the attachment's end.
FOREBAY_FN Status create(Client* client, u32 nsid, u64 size, Key& draft) {
  u64 nonce = client->nonce, number = detail::fetch_add(&client->drafts, 1);
  draft = Key{{u32(nonce), u32(nonce >> 32), u32(number), u32(number >> 32)}, 16};
  return detail::call_object(client, nsid, {{}, draft, detail::CREATE, 0, 0, 0, size}, true);
}

// Makes a draft the value of `key`, durably unless the store is a cache. It is UNWRITTEN if any byte is not written.
FOREBAY_FN Status commit(Client* client, u32 nsid, const Key& draft, const Key& key, Condition condition = ALWAYS) {
  u64 low = draft.words[0] | u64(draft.words[1]) << 32, high = draft.words[2] | u64(draft.words[3]) << 32;
  return detail::call_object(client, nsid, {{}, key, detail::COMMIT, condition, 0, low, high}, true);
}

FOREBAY_FN Status abandon(Client* client, u32 nsid, const Key& draft) {
  return detail::call_object(client, nsid, {{}, draft, detail::ABANDON, 0, 0, 0, 0}, true);
}

// Stores a whole value: `create`, `write_part` and `commit`.
FOREBAY_FN Status store(Client* client, u32 nsid, const Key& key, const void* buffer, u64 len, Condition condition = ALWAYS) {
  Key draft;
  Status status = create(client, nsid, len, draft);
  if (status != OK) return status;
  status = write_part(client, nsid, draft, 0, buffer, len);
  if (status == OK) status = commit(client, nsid, draft, key, condition);
  if (status != OK) abandon(client, nsid, draft);
  return status;
}

// Deletes a value, durably.
FOREBAY_FN Status remove(Client* client, u32 nsid, const Key& key) {
  return detail::call_object(client, nsid, {{}, key, detail::DELETE_KEY, 0, 0, 0, 0}, true);
}

// ---- Prepared commands ------------------------------------------------------------------------------

// The command for `len` bytes at `offset`; `buffer` is null where the opcode moves no data. Arguments
// that make no sense give a command that fails.
FOREBAY_FN Command prepare(const Client* client, Opcode opcode, u32 nsid, u64 offset, const void* buffer, u32 len) {
  using namespace detail;
  Volume volume = find_volume(client, nsid);
  u32 shift = volume.nsid ? volume.block_shift : 12, region = buffer ? find_region(client, buffer, len) : 0;
  Job job{OK, true, opcode, 0, nsid, shift, region, offset, len, nullptr};
  Command command = encode(job, len, (u64)buffer - (u64)client->regions[region].base);
  bool whole_blocks = ((offset | len) & low_bits(shift)) == 0;
  bool fits = opcode == TRIM || (len > 0 && u64(len) <= 65536ull << shift);
  if (opcode != FLUSH && !(fits && (whole_blocks || moves_data(opcode)))) command.flags = 3;
  return command;
}

// A command that is under way. It holds a slot until `test` returns true or `wait` returns.
struct Ticket {
  Status status = OK;  // final once the command has finished
  detail::InFlight flight{};
  detail::Watchdog watch{};
};

// The most that a command given to `submit` may move.
FOREBAY_FN u32 max_submit_bytes(const Client* client) {
  return client->staging ? detail::least(client->depth, detail::LONGEST_RUN) * detail::STAGING_PER_SLOT : MAX_COMMAND_BYTES;
}

// Starts a command and returns at once. On OK its buffer belongs to the service until the ticket has
// finished. On BUSY or an error nothing was started, and the ticket is finished with that status.
FOREBAY_FN Status submit(Client* client, const Command& command, Ticket& ticket) {
  using namespace detail;
  Rings rings(client);
  Group group(client);
  Job job = plan(client, command);
  if (job.pending && command_len(rings, job, slots_wanted(rings, job)) < job.len) job = refuse(INVALID_FIELD);
  ticket = Ticket{};
  u32 warp = warp_in_grid(), home = home_queue(rings, warp);
  for (u32 step = 0; step < rings.queue_count && group.ballot(job.pending); step++) {
    u32 queue = (home + step) % rings.queue_count;
    InFlight flight{};
    if (!take_slots(rings, group, queue, warp / rings.queue_count, slots_wanted(rings, job), false, flight)) continue;
    start_commands(rings, group, queue, job, flight);
    if (flight.slots) ticket.flight = flight;
  }
  ticket.watch = Watchdog::start();
  return ticket.status = job.pending ? BUSY : job.status;
}

// Whether the command has finished; its result is then in `ticket.status`. The deadline applies.
FOREBAY_FN bool test(Client* client, Ticket& ticket) {
  using namespace detail;
  Rings rings(client);
  Group group(client);
  reap(rings, group, ticket.flight, ticket.status);
  enforce_deadline(rings, group, ticket.flight, ticket.status, ticket.watch);
  return ticket.flight.slots == 0;
}

FOREBAY_FN Status wait(Client* client, Ticket& ticket) {
  detail::Group group(client);
  detail::reap_all(client, group, ticket.flight, ticket.status, ticket.watch);
  return ticket.status;
}

// Every thread of a block calls this with the same arguments. Thread i < count runs commands[i] and
// stores statuses[i]; on return, the whole block sees all of those and all the data. It returns the
// thread's own status. A count above the block's size runs nothing, and fails with INVALID_FIELD.
FOREBAY_FN Status run_batch(Client* client, const Command* commands, u32 count, Status* statuses) {
  using namespace detail;
  __syncthreads();
  Group group(client);
  u32 thread = thread_in_block();
  Job job = count > block_size() ? refuse(INVALID_FIELD) : thread < count ? plan(client, commands[thread]) : refuse(OK);
  Status status = run(client, group, job);
  for (u32 index = thread; index < count; index += block_size()) statuses[index] = status;
  __syncthreads();
  return status;
}

// A monotonic time in nanoseconds, for measuring.
FOREBAY_FN u64 now_ns() { return detail::clock_ns(); }

}  // namespace forebay

// ---- Queues of the C API ----------------------------------------------------------------------------

struct forebay_command;

// What forebay_queue_create makes.
struct forebay_queue {
  forebay::Client* client;
  forebay::u64 depth;
};

namespace forebay {

// Like `run_batch`, for a queue and the commands of forebay.h. Each `thread` below `count` runs its own
// `command` and gets its status; the others get OK. A count above the queue's depth runs nothing.
FOREBAY_FN Status queue_io(const forebay_queue* queue, const forebay_command* command, u64 thread, u64 count) {
  using namespace detail;
  __syncthreads();
  Group group(queue->client);
  Job job = refuse(count > least(queue->depth, u64(block_size())) ? INVALID_FIELD : OK);
  if (job.status == OK && thread < count) {
    Command copy;
    memcpy(&copy, command, sizeof copy);
    job = plan(queue->client, copy);
  }
  Status status = run(queue->client, group, job);
  __syncthreads();
  return status;
}

}  // namespace forebay

#undef FOREBAY_FN
