// Kernels that exercise the device API. They record what happened, and the host judges it.
#include "forebay.cuh"

using forebay::Client;
using forebay::Status;
using forebay::u32;
using forebay::u64;
using forebay::u8;

__device__ inline u32 thread_index() {
  u32 block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  u32 thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  return block * blockDim.x * blockDim.y * blockDim.z + thread;
}

// Thread i reads `len` bytes at i * stride % span.
extern "C" __global__ void __launch_bounds__(1024)
    read_each(Client* client, u32 nsid, u32 count, u32 len, u64 stride, u64 span, u8* data, Status* statuses) {
  u32 i = thread_index();
  if (i < count) statuses[i] = forebay::read(client, nsid, i * stride % span, data + u64(i) * len, len);
}

// Thread 0 makes one call of any length, and the other threads of the block help.
extern "C" __global__ void one_call(Client* client, u32 opcode, u32 nsid, u64 offset, u8* data, u64 len, Status* status) {
  if (threadIdx.x > 0) len = 0;
  Status result = opcode == forebay::READ    ? forebay::read(client, nsid, offset, data, len)
                  : opcode == forebay::WRITE ? forebay::write(client, nsid, offset, data, len, forebay::FORCE_UNIT_ACCESS)
                  : opcode == forebay::TRIM  ? forebay::trim(client, nsid, offset, len)
                                             : forebay::write_zeroes(client, nsid, offset, len);
  if (threadIdx.x == 0) *status = result;
}

// Thread i owns bytes i * len to (i + 1) * len of the volume and of `data`, so neighbours share blocks.
// Neighbouring lanes take different branches, different numbers of calls and different clients.
extern "C" __global__ void diverge(Client* first, Client* second, u32 nsid, u32 len, u8* data, Status* statuses) {
  u32 i = thread_index();
  Client* client = i % 7 < 3 ? first : second;
  u64 offset = u64(i) * len;
  u8* mine = data + offset;
  Status status = forebay::OK;
  switch (i % 5) {
    case 0:
      status = forebay::read(client, nsid, offset, mine, len);
      break;
    case 1:
      status = forebay::write(client, nsid, offset, mine, len);
      if (i % 3 == 0) status |= forebay::flush(client, nsid);
      break;
    case 2:
      for (u32 done = 0, step = len / (1 + i % 4); done < len; done += step) {
        status |= forebay::read(client, nsid, offset + done, mine + done, len - done < step ? len - done : step);
      }
      break;
    case 3: {
      forebay::Ticket ticket;
      auto command = forebay::prepare(client, forebay::WRITE, nsid, offset, mine, len);
      while (forebay::submit(client, command, ticket) == forebay::BUSY) __nanosleep(1000);
      while (!forebay::test(client, ticket)) __nanosleep(1000);
      status = ticket.status;
      break;
    }
    default:
      return;
  }
  statuses[i] = status;
}

// Starts a write that the quota holds back, and meanwhile reads blocks round and round the ring, with one
// write to a read-only volume among them.
extern "C" __global__ void overtake(Client* client, u32 nsid, u32 read_only_nsid, u32 reads, u8* data, u32* results) {
  forebay::Ticket held, refused;
  results[0] = forebay::submit(client, forebay::prepare(client, forebay::WRITE, nsid, 1 << 19, data + (1 << 19), 28 * 4096), held);
  for (u32 i = 1; i <= reads; i++) {
    if (i == reads / 2) forebay::submit(client, forebay::prepare(client, forebay::WRITE, read_only_nsid, 0, data, 4096), refused);
    results[1] |= forebay::read(client, nsid, 4096ull * i, data + 4096ull * i, 4096);
  }
  results[2] = forebay::wait(client, refused);
  results[3] = forebay::test(client, held);
  // The host lifts the limit once it has seen this flush.
  results[4] = forebay::flush(client, nsid);
  results[5] = forebay::wait(client, held);
}

// Submits one more command than there are slots, and then one that is larger than a ticket may be.
extern "C" __global__ void fill_slots(Client* client, u32 nsid, u8* data, u32* results) {
  forebay::Ticket tickets[5];
  auto command = [&](u32 i, u32 len) { return forebay::prepare(client, forebay::READ, nsid, 512 * i, data + 512 * i, len); };
  for (u32 i = 0; i < 5; i++) results[i] = forebay::submit(client, command(i, 512), tickets[i]);
  for (u32 i = 4; i-- > 0;) results[5] |= forebay::wait(client, tickets[i]);
  forebay::submit(client, command(4, 512), tickets[4]);
  results[6] = forebay::wait(client, tickets[4]);
  results[7] = forebay::submit(client, command(0, forebay::max_submit_bytes(client) + 1), tickets[0]);
}

// After the batch, the last thread reports a byte that the first one's command fetched.
extern "C" __global__ void batch(Client* client, const forebay::Command* commands, u32 count, Status* statuses,
                                 const u8* watched, u8* seen) {
  forebay::run_batch(client, commands, count, statuses);
  if (threadIdx.x == blockDim.x - 1) *seen = *watched;
}

extern "C" __global__ void read_until_failure(Client* client, u32 nsid, u8* data, Status* statuses) {
  u32 i = thread_index();
  do statuses[i] = forebay::read(client, nsid, 64 * i, data + 64 * i, 64);
  while (statuses[i] != forebay::TIMED_OUT && statuses[i] != forebay::ABORTED);
}

// Thread i writes a new pattern over its `len` bytes of the volume, reads it back and compares, until the
// volume's word at `stop_offset` is zero. Its part of `data` is two such lengths and a word.
extern "C" __global__ void churn(Client* client, u32 nsid, u32 len, u64 stop_offset, u8* data, u32* rounds, Status* statuses) {
  u32 i = thread_index(), round = 0;
  u8 *out = data + u64(i) * (2 * len + 8), *in = out + len;
  u64* go = (u64*)(in + len);
  Status status = forebay::OK;
  do {
    round++;
    for (u32 at = 0; at < len; at++) out[at] = u8(i + 7 * round + at);
    status = forebay::write(client, nsid, u64(i) * len, out, len);
    if (status == forebay::OK && (i + round) % 16 == 0) status = forebay::flush(client, nsid);
    if (status == forebay::OK) status = forebay::read(client, nsid, u64(i) * len, in, len);
    for (u32 at = 0; at < len && status == forebay::OK; at++) status = in[at] != out[at];
    if (status == forebay::OK) status = forebay::read(client, nsid, stop_offset, go, 8);
  } while (status == forebay::OK && *go);
  rounds[i] = round;
  statuses[i] = status;
}

// Waits for a word to appear in block 0 of the volume, and copies it to block 1.
extern "C" __global__ void echo(Client* client, u32 nsid, u64* word, Status* status) {
  while ((*status = forebay::read(client, nsid, 0, word, 8)) == forebay::OK && *word == 0) {}
  if (*status == forebay::OK) *status = forebay::write(client, nsid, 4096, word, 8);
}

// All threads share `len` bytes of `data`. Each writes them to its own place while it changes them, and then
// reads that place back into them.
extern "C" __global__ void scribble(Client* client, u32 nsid, u32 len, u8* data, Status* statuses) {
  u32 i = thread_index();
  Status status = forebay::OK;
  for (u32 round = 0; round < 8; round++) {
    forebay::Ticket ticket;
    auto command = forebay::prepare(client, forebay::WRITE, nsid, u64(i) * len, data, len);
    while (forebay::submit(client, command, ticket) == forebay::BUSY) __nanosleep(1000);
    for (u32 at = i; !forebay::test(client, ticket); at += 61) {
      ((volatile u8*)data)[at % len] = u8(at);
      __nanosleep(1000);
    }
    status |= ticket.status | forebay::read(client, nsid, u64(i) * len, data, len);
  }
  statuses[i] = status;
}

// Each call is compiled once, which saves the compilers most of their time.
namespace once {
using forebay::ALWAYS;
using forebay::Condition;
using forebay::Key;
#define ONCE __device__ __attribute__((noinline)) Status
ONCE exists(Client* client, u32 nsid, Key key) { return forebay::exists(client, nsid, key); }
ONCE retrieve(Client* client, u32 nsid, Key key, u64 offset, u8* data, u64 len, u32 version = 0) {
  return forebay::retrieve(client, nsid, key, offset, data, len, version);
}
ONCE store(Client* client, u32 nsid, Key key, u8* data, u64 len, Condition condition = ALWAYS) {
  return forebay::store(client, nsid, key, data, len, condition);
}
ONCE write_part(Client* client, u32 nsid, Key key, u64 offset, u8* data, u64 len) {
  return forebay::write_part(client, nsid, key, offset, data, len);
}
ONCE commit(Client* client, u32 nsid, Key draft, Key key, Condition condition = ALWAYS) {
  return forebay::commit(client, nsid, draft, key, condition);
}
}  // namespace once

// The value of thread i has a key of 1 to 16 bytes, and starts at i * stride of `data`.
__device__ inline forebay::Key key_of(u32 i) {
  u8 bytes[16] = {u8(i), 7};
  return forebay::make_key(bytes, 1 + i % 16);
}

extern "C" __global__ void store_each(Client* client, u32 nsid, u32 stride, u8* data, Status* statuses) {
  u32 i = thread_index();
  statuses[i] = once::store(client, nsid, key_of(i), data + u64(i) * stride, i * 1777 % stride);
}

// Each thread retrieves the next one's value, from some byte on.
extern "C" __global__ void retrieve_next(Client* client, u32 nsid, u32 stride, u8* data, Status* statuses) {
  u32 i = thread_index(), next = (i + 1) % blockDim.x, size = next * 1777 % stride, offset = next % 3 * 700;
  Status status = once::exists(client, nsid, key_of(next));
  if (offset < size) status |= once::retrieve(client, nsid, key_of(next), offset, data + u64(i) * stride, size - offset);
  statuses[i] = status;
}

extern "C" __global__ void misuse_keys(Client* client, u32 nsid, u8* data, Status* statuses) {
  using namespace forebay;
  Key key = make_key("key", 3), draft;
  Stat* found = (Stat*)(data + 16384);
  *statuses++ = once::retrieve(client, nsid, key, 0, data, 8192);
  *statuses++ = once::store(client, nsid, key, data, 100, IF_ABSENT);
  *statuses++ = once::store(client, nsid, key, data, 200, IF_ABSENT);
  *statuses++ = once::retrieve(client, nsid, key, 50, data, 51);

  *statuses++ = once::exists(client, nsid, make_key("", 0));
  *statuses++ = write(client, nsid, 0, data, 4096);
  *statuses++ = stat(client, nsid, key, found) || found->size != 100;
  *statuses++ = create(client, nsid, 5000, draft) || once::write_part(client, nsid, draft, 1, data, 4999);

  *statuses++ = once::commit(client, nsid, draft, key);
  *statuses++ = once::write_part(client, nsid, draft, 0, data, 1);
  *statuses++ = once::commit(client, nsid, draft, key, IF_PRESENT);
  *statuses++ = once::retrieve(client, nsid, key, 0, data, 100, found->version);

  *statuses++ = once::write_part(client, nsid, key, 0, data, 1);
  *statuses++ = forebay::remove(client, nsid, key);
  *statuses++ = once::exists(client, nsid, key);
  *statuses++ = once::write_part(client, nsid, draft, 0, data, 1);
}
