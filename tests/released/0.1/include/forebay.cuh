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

// An attachment. The host makes it, and passes kernels a pointer to it.
struct Client;

namespace detail {

// ---- Memory shared with the host library and the service --------------------------------------------

constexpr u32 VERSION = 1;
constexpr u32 MAX_REGIONS = 256;
constexpr u32 VOLUME_BUCKETS = 4096;
constexpr u32 STAGING_PER_SLOT = 4096;
constexpr u64 TRIM_ONE_RANGE = 1ull << 34;

struct Region {
  u8* base;
  u64 len;
};

struct Volume {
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
  u64 reserved[3];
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
FOREBAY_FN u64 fetch_add(u64* word, u64 amount) { return atomicAdd(word, amount); }
FOREBAY_FN u32 acquire_bits(u32* word, u32 bits) {
  u32 before;
  asm volatile("atom.acquire.gpu.or.b32 %0, [%1], %2;" : "=r"(before) : "l"(word), "r"(bits) : "memory");
  return before;
}
FOREBAY_FN void release_bits(u32* word, u32 bits) {
  asm volatile("red.release.gpu.and.b32 [%0], %1;" ::"l"(word), "r"(~bits) : "memory");
}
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

#else
using namespace cpu::primitives;
FOREBAY_FN Line load_line(const Line* line) { return *line; }
#endif

template <class T> FOREBAY_FN T least(T a, T b) { return a < b ? a : b; }
FOREBAY_FN u32 low_bits(u32 count) { return count >= 32 ? ~0u : (1u << count) - 1; }
FOREBAY_FN u32 rank_in(u32 lanes, const Group& group) { return count_bits(lanes & low_bits(group.lane)); }
FOREBAY_FN bool leads(const Group& group) { return rank_in(group.mask, group) == 0; }
FOREBAY_FN u32 thread_in_block() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
FOREBAY_FN u32 block_size() { return blockDim.x * blockDim.y * blockDim.z; }

FOREBAY_FN u32 warp_in_grid() {
  u32 block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  return block * ((block_size() + warp_width() - 1) / warp_width()) + thread_in_block() / warp_width();
}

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

FOREBAY_FN const Volume* find_volume(const Client* client, u32 nsid) {
  for (u32 bucket = nsid;; bucket++) {
    const Volume* volume = &client->volumes[bucket % VOLUME_BUCKETS];
    if (volume->nsid == 0) return nullptr;
    if (volume->nsid == nsid) return volume;
  }
}

FOREBAY_FN bool within(u64 offset, u64 len, u64 size) { return offset <= size && len <= size - offset; }

FOREBAY_FN u32 find_region(const Client* client, const void* data, u64 len) {
  for (u32 region = 1; region < client->region_count; region++) {
    if (within((u64)data - (u64)client->regions[region].base, len, client->regions[region].len)) return region;
  }
  return 0;
}

// The service checks each command again. Checking the whole call here keeps a bad one from half happening.
FOREBAY_FN Job plan(const Client* client, u8 opcode, u32 nsid, u64 offset, const void* data, u64 len, u16 control,
                    u32 region) {
  if (client->version != VERSION) return refuse(INVALID_FIELD);
  if (Status poison = (Status)load_relaxed(&client->poison)) return refuse(poison);
  const Volume* volume = find_volume(client, nsid);
  if (!volume) return refuse(INVALID_NAMESPACE);
  if (len == 0 && opcode != FLUSH) return refuse(OK);
  if (!within(offset, len, volume->size)) return refuse(OUT_OF_RANGE);
  if (moves_data(opcode)) {
    if (region == 0) return refuse(UNREGISTERED_BUFFER);
  } else if ((offset | len) & low_bits(volume->block_shift)) {
    return refuse(INVALID_FIELD);
  }
  return Job{OK, true, opcode, control, nsid, volume->block_shift, region, offset, len, (u8*)data};
}

FOREBAY_FN Job plan(const Client* client, const Command& command) {
  const Volume* volume = find_volume(client, command.nsid);
  if (!volume) return refuse(INVALID_NAMESPACE);
  if (command.flags & 3) return refuse(INVALID_FIELD);
  u32 shift = volume->block_shift, region = 0;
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
  if (lba > volume->size >> shift) return refuse(OUT_OF_RANGE);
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

// ---- Deadlines --------------------------------------------------------------------------------------

// Measures the time for which a queue has shown no progress. It reads host memory seldom, because a
// million threads may be waiting.
struct Watch {
  u64 began, sampled, moved, progress;

  FOREBAY_FN static Watch start() {
    u64 now = clock_ns();
    return Watch{now, now, now, ~0ull};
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
struct Flight {
  u32 queue, slot, slots;  // `slots` is 0 when the lane has nothing in flight
  u32 len;
  u64 sequence;
  u8* destination;  // where a staged read goes
};

FOREBAY_FN u32 longest_run(const Client* client) { return least(client->depth, 32u); }

FOREBAY_FN u32 slots_wanted(const Client* client, const Job& job) {
  if (!job.pending) return 0;
  if (!client->staging || !moves_data(job.opcode)) return 1;
  return u32(least((job.len + STAGING_PER_SLOT - 1) / STAGING_PER_SLOT, u64(longest_run(client))));
}

// How much of a job one command takes. All but a job's last command end on a block boundary.
FOREBAY_FN u32 command_len(const Client* client, const Job& job, u32 slots) {
  u64 most = job.opcode == TRIM            ? 1u << 30
             : job.opcode == WRITE_ZEROES ? 65536u << job.block_shift
             : client->staging            ? slots * STAGING_PER_SLOT
                                          : MAX_COMMAND_BYTES;
  return u32(job.len <= most ? job.len : most - (job.offset & low_bits(job.block_shift)));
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
  u32 needy = group.ballot(wanted > 0), mine = 0, left = vacant;
  bool singles = !group.ballot(wanted > 1);
  for (; needy && left; needy &= needy - 1) {
    u32 lane = lowest_bit(needy), run = left & -left;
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
FOREBAY_FN bool take_slots(Client* client, const Group& group, u32 queue, u32 first_word, u32 wanted,
                           bool settle_for_less, Flight& flight) {
  u32 words = (client->depth + 31) / 32, leader = lowest_bit(group.mask);
  flight.slots = 0;
  for (u32 step = 0; step < words && group.ballot(wanted > 0); step++) {
    u32 word = (first_word + step) & (words - 1), all;
    u32* busy = &client->queues[queue].busy[word];
    u32 vacant = ~group.from(leader, leads(group) ? load_relaxed(busy) : 0) & low_bits(client->depth);
    if (!vacant) continue;
    u32 mine = share_out(group, vacant, wanted, settle_for_less, all);
    if (!all) continue;
    // Pairs with release_bits in `land`: the slots' last user has finished with their staging.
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

FOREBAY_FN u64 slot_index(const Client* client, const Flight& flight) {
  return u64(flight.queue) * client->depth + flight.slot;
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

// The whole group copies between a buffer of any alignment and staging.
template <bool FROM_STAGING> FOREBAY_FN void copy(const Group& group, u8* buffer, u8* staging, u32 len) {
  u32 rank = rank_in(group.mask, group), stride = count_bits(group.mask), lines = len / 16, at = rank;
  bool source_aligned = FROM_STAGING || (u64)buffer % 16 == 0;
  const Line* from = (const Line*)(FROM_STAGING ? staging : buffer);
  u8* to = FROM_STAGING ? buffer : staging;
  // A round trip to the host takes a microsecond or two, so a lane has several loads under way at once.
  constexpr u32 BATCH = 4;
#pragma unroll 1
  for (; source_aligned && at + (BATCH - 1) * stride < lines; at += BATCH * stride) {
    Line batch[BATCH];
#pragma unroll
    for (u32 i = 0; i < BATCH; i++) batch[i] = load_line(from + at + i * stride);
#pragma unroll
    for (u32 i = 0; i < BATCH; i++) store_line(to + 16 * (at + i * stride), batch[i]);
  }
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
FOREBAY_FN void copy_payloads(const Client* client, const Group& group, const Flight& flight, u8* buffer) {
  group.sync();
  for (u32 lanes = group.ballot(buffer != nullptr); lanes; lanes &= lanes - 1) {
    u32 lane = lowest_bit(lanes);
    u8* staging = client->staging + group.from(lane, slot_index(client, flight)) * STAGING_PER_SLOT;
    copy<FROM_STAGING>(group, (u8*)group.from(lane, (u64)buffer), staging, group.from(lane, flight.len));
  }
  group.sync();
}

// ---- Submission and completion ----------------------------------------------------------------------

// Turns the start of each job whose lane has slots in `queue` into a command, and rings once for all.
FOREBAY_FN void take_off(Client* client, const Group& group, u32 queue, Job& job, Flight& flight) {
  bool flying = flight.slots > 0, staged = flying && client->staging;
  flight.len = flying ? command_len(client, job, flight.slots) : 0;
  flight.destination = staged && job.opcode == READ ? job.data : nullptr;
  copy_payloads<false>(client, group, flight, staged && job.opcode == WRITE ? job.data : nullptr);

  // Only now take ring positions: later ones cannot be published until these are. The ring has room,
  // since it is as long as there are slots.
  Queue* state = &client->queues[queue];
  u32 lanes = group.ballot(flying), count = count_bits(lanes);
  u64 first = group.from(lowest_bit(group.mask), leads(group) ? fetch_add(&state->claimed, count) : 0);
  if (flying) {
    u64 position = first + rank_in(lanes, group);
    Command command = encode(job, flight.len, (u64)job.data - (u64)client->regions[job.region].base);
    if (staged && moves_data(job.opcode)) {
      command.region = 0;
      command.data_offset = slot_index(client, flight) * STAGING_PER_SLOT;
    }
    command.slot = u16(flight.slot);
    command.sequence = flight.sequence = position + 1;
    client->entries[u64(queue) * client->depth + (position & (client->depth - 1))] = command;
    client->held[slot_index(client, flight)] = command;
    job.offset += flight.len;
    job.data += moves_data(job.opcode) ? flight.len : 0;
    job.len -= flight.len;
    job.pending = job.len > 0;
  }
  // Pairs with release_local below: the doorbell never moves back. The holder of the earlier positions is
  // running and waits for nothing else, unless it has been killed.
  bool rings = false;
  if (leads(group)) {
    Watch watch = Watch::start();
    while (!(rings = acquire_local(&state->published) == first) && watch.check(client, queue, false) == OK) nap(0);
  }
  // Each lane fences its own writes. The leader's fence and store are also the release that pairs with
  // the service's acquire.
  group.sync();
  fence_shared();
  group.sync();
  if (rings) {
    store_relaxed(client->doorbells + queue, u32(first + count));
    release_local(&state->published, first + count);
  }
  group.sync();
}

// Looks once at each lane's command. One that has completed delivers its data, frees its slots and sets
// `status`. Says whether any did.
FOREBAY_FN bool land(Client* client, const Group& group, Flight& flight, Status& status) {
  u64 word = flight.slots ? acquire_shared(client->completions + slot_index(client, flight)) : 0;
  bool done = flight.slots && word >> 16 == (flight.sequence << 16) >> 16;
  if (!group.ballot(done)) return false;
  if (leads(group)) store_relaxed(&client->activity, clock_ns());
  if (done) status = Status(word & 0xffff);
  copy_payloads<true>(client, group, flight, done && status == OK ? flight.destination : nullptr);
  if (done) {
    release_bits(&client->queues[flight.queue].busy[flight.slot / 32], low_bits(flight.slots) << flight.slot % 32);
    flight.slots = 0;
  }
  return true;
}

// Gives up on the commands in flight if the attachment is poisoned. The service may still use their
// slots, so those are never freed.
FOREBAY_FN void enforce_deadline(Client* client, const Group& group, Flight& flight, Status& status, Watch& watch) {
  Status poison = agree(group, flight.slots ? watch.check(client, flight.queue, false) : OK);
  if (poison != OK && flight.slots) {
    status = poison;
    flight.slots = 0;
  }
}

FOREBAY_FN void land_all(Client* client, const Group& group, Flight& flight, Status& status, Watch& watch) {
  while (group.ballot(flight.slots > 0)) {
    if (land(client, group, flight, status)) continue;
    enforce_deadline(client, group, flight, status, watch);
    watch.pause();
  }
}

// Neighbouring queues belong to one reactor, so neighbouring warps start far apart.
FOREBAY_FN u32 home_queue(const Client* client, u32 warp) {
  return warp % client->queue_count * 1000003u % client->queue_count;
}

// Runs every lane's job to its end, in waves: a lane waits for slots only while the group holds none.
FOREBAY_FN Status run(Client* client, const Group& group, Job job) {
  u32 warp = warp_in_grid(), home = home_queue(client, warp), word = warp / client->queue_count;
  Flight flight{};
  while (group.ballot(job.pending)) {
    Watch watch = Watch::start();
    u32 queue = home;
    for (u32 attempt = 1;; attempt++) {
      // Short commands could keep a long run from ever forming.
      bool starving = attempt > 2 && group.ballot(clock_ns() - watch.began > 100000000);
      if (take_slots(client, group, queue, word, slots_wanted(client, job), starving, flight)) break;
      if (attempt % 2 == 0) {
        if (Status poison = agree(group, watch.check(client, home, true))) return job.pending ? poison : job.status;
        watch.pause();
      }
      queue = attempt % 2 ? (home + 1 + attempt / 2) % client->queue_count : home;
    }
    take_off(client, group, queue, job, flight);
    watch = Watch::start();
    land_all(client, group, flight, job.status, watch);
    job.pending &= job.status == OK;
  }
  return job.status;
}

FOREBAY_FN Status call(Client* client, u8 opcode, u32 nsid, u64 offset, const void* data, u64 len, u16 control) {
  Group group(client);
  u32 region = data && len ? find_region(client, data, len) : 0;
  return run(client, group, plan(client, opcode, nsid, offset, data, len, control, region));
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

// ---- Prepared commands ------------------------------------------------------------------------------

// The command for `len` bytes at `offset`; `buffer` is null where the opcode moves no data. Arguments
// that make no sense give a command that fails.
FOREBAY_FN Command prepare(const Client* client, Opcode opcode, u32 nsid, u64 offset, const void* buffer, u32 len) {
  using namespace detail;
  const Volume* volume = find_volume(client, nsid);
  u32 shift = volume ? volume->block_shift : 12, region = buffer ? find_region(client, buffer, len) : 0;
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
  detail::Flight flight{};
  detail::Watch watch{};
};

// The most that a command given to `submit` may move.
FOREBAY_FN u32 max_submit_bytes(const Client* client) {
  return client->staging ? detail::longest_run(client) * detail::STAGING_PER_SLOT : MAX_COMMAND_BYTES;
}

// Starts a command and returns at once. On OK its buffer belongs to the service until the ticket has
// finished. On BUSY or an error nothing was started, and the ticket is finished with that status.
FOREBAY_FN Status submit(Client* client, const Command& command, Ticket& ticket) {
  using namespace detail;
  Group group(client);
  Job job = plan(client, command);
  if (job.pending && command_len(client, job, slots_wanted(client, job)) < job.len) job = refuse(INVALID_FIELD);
  ticket = Ticket{};
  u32 warp = warp_in_grid(), home = home_queue(client, warp);
  for (u32 step = 0; step < client->queue_count && group.ballot(job.pending); step++) {
    u32 queue = (home + step) % client->queue_count;
    Flight flight{};
    if (!take_slots(client, group, queue, warp / client->queue_count, slots_wanted(client, job), false, flight)) continue;
    take_off(client, group, queue, job, flight);
    if (flight.slots) ticket.flight = flight;
  }
  ticket.watch = Watch::start();
  return ticket.status = job.pending ? BUSY : job.status;
}

// Whether the command has finished; its result is then in `ticket.status`. The deadline applies.
FOREBAY_FN bool test(Client* client, Ticket& ticket) {
  using namespace detail;
  Group group(client);
  land(client, group, ticket.flight, ticket.status);
  enforce_deadline(client, group, ticket.flight, ticket.status, ticket.watch);
  return ticket.flight.slots == 0;
}

FOREBAY_FN Status wait(Client* client, Ticket& ticket) {
  detail::Group group(client);
  detail::land_all(client, group, ticket.flight, ticket.status, ticket.watch);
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
