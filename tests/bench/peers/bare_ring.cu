// Usage: bare_ring FILE SECONDS CORES WARPS LANES mapped|huge
// The least that a staged read from a kernel can cost: no NVMe, quota, cipher or checks. Each of the first
// LANES lanes of a warp owns a slot, and asks for a block with one store. Host threads copy it from a mapping
// of the file, or from a copy in huge pages, into the slot's staging, from where the warp pulls it.
#include <sys/mman.h>

#include "peer.cuh"

struct Slots {
  volatile uint64_t* requests;  // one to a cache line: a round's number above a block's
  volatile uint32_t* done;      // one to 16 bytes: the round's number
  uint4* staging;
};

struct Tally {
  unsigned long long reads, faults, waited_ns;
};

__device__ inline uint64_t clock_ns() {
  uint64_t ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
  return ns;
}

__global__ void read_at_random(Slots slots, uint4* gpu, uint32_t lanes, uint32_t blocks, uint64_t ns, Tally* tally) {
  uint32_t lane = threadIdx.x, first = blockIdx.x * lanes, slot = first + lane, round = 0;
  uint64_t state = slot, started = clock_ns(), waited_ns = 0;
  for (uint64_t ended = started; !__any_sync(~0u, ended - started >= ns);) {
    uint32_t block = next_block(state, blocks);
    round++;
    uint64_t began = clock_ns();
    if (lane < lanes) slots.requests[8 * slot] = uint64_t(round) << 32 | block;
    for (uint32_t polls = 1; __any_sync(~0u, lane < lanes && slots.done[4 * slot] != round); polls++) {
      if (polls % 1024 == 0 && clock_ns() - started > ns + 10000000000ull) __trap();
    }
    __threadfence_system();
    for (uint32_t other = 0; other < lanes; other++) {
      size_t at = size_t(first + other) * 256;
      if (!pull(slots.staging + at, gpu + at, __shfl_sync(~0u, block, other))) atomicAdd(&tally->faults, 1);
    }
    __syncwarp();
    ended = clock_ns();
    waited_ns += ended - began;
  }
  if (lane < lanes) {
    atomicAdd(&tally->reads, 1ull * round);
    atomicAdd(&tally->waited_ns, 1ull * waited_ns);
  }
}

static void serve(Slots slots, const char* file, uint32_t from, uint32_t to, const std::atomic<bool>& stop) {
  std::vector<uint32_t> served(to);
  while (!stop.load(std::memory_order_relaxed)) {
    for (uint32_t slot = from; slot < to; slot++) {
      uint64_t request = slots.requests[8 * slot];
      if (request >> 32 == served[slot]) continue;
      memcpy(slots.staging + size_t(slot) * 256, file + uint32_t(request) * BLOCK, BLOCK);
      std::atomic_thread_fence(std::memory_order_seq_cst);
      slots.done[4 * slot] = served[slot] = uint32_t(request >> 32);
    }
  }
}

// Shared memory, as a service in another process would need.
template <class T> static T* shared(size_t len) {
  void *host = mmap(nullptr, len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0), *gpu;
  require(host != MAP_FAILED, "cannot map the slots");
  cuda(cudaHostRegister(host, len, cudaHostRegisterMapped));
  cuda(cudaHostGetDevicePointer(&gpu, host, 0));
  require(gpu == host, "this GPU has addresses of its own for host memory");
  return static_cast<T*>(host);
}

int main(int argc, char** argv) {
  require(argc == 7, "usage: bare_ring FILE SECONDS CORES WARPS LANES mapped|huge");
  uint32_t blocks, cores = atoi(argv[3]), warps = atoi(argv[4]), lanes = atoi(argv[5]), count = warps * lanes;
  int fd = open_file(argv[1], blocks);
  auto* file = static_cast<const char*>(mmap(nullptr, blocks * BLOCK, PROT_READ, MAP_SHARED | MAP_POPULATE, fd, 0));
  require(file != MAP_FAILED, "cannot map the file");
  if (strcmp(argv[6], "huge") == 0) {
    auto* copy = static_cast<char*>(aligned_alloc(2 << 20, blocks * BLOCK));
    require(copy && madvise(copy, blocks * BLOCK, MADV_HUGEPAGE) == 0, "cannot get huge pages");
    file = static_cast<const char*>(memcpy(copy, file, blocks * BLOCK));
  }
  Slots slots{shared<uint64_t>(64 * count), shared<uint32_t>(16 * count), shared<uint4>(BLOCK * count)};
  uint4* gpu;
  Tally *tally, found;
  cuda(cudaMalloc(&gpu, BLOCK * count));
  cuda(cudaMalloc(&tally, sizeof(Tally)));
  cuda(cudaMemset(tally, 0, sizeof(Tally)));
  // With no time it reads nothing, but is loaded.
  read_at_random<<<warps, 32>>>(slots, gpu, lanes, blocks, 0, tally);
  cuda(cudaDeviceSynchronize());

  std::atomic<bool> stop{false};
  Barrier ready(cores + 1);
  auto servers = pinned_threads(cores, [&](int id) {
    ready.wait();
    serve(slots, file, count * id / cores, count * (id + 1) / cores, stop);
  });
  ready.wait();
  double started = now();
  read_at_random<<<warps, 32>>>(slots, gpu, lanes, blocks, uint64_t(atof(argv[2]) * 1e9), tally);
  cuda(cudaGetLastError());
  cuda(cudaDeviceSynchronize());
  double seconds = now() - started;
  stop = true;
  for (auto& server : servers) server.join();
  cuda(cudaMemcpy(&found, tally, sizeof found, cudaMemcpyDeviceToHost));
  require(found.faults == 0 && found.reads > 0, "a block is wrong");
  print_reads(found.reads / seconds, 1e-3 * found.waited_ns / found.reads);
}
