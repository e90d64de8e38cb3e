// What the GPU peers share. Each prints one JSON object of figures by unit, and only if its data was right.
//
// Their file has each 4 KiB block's number in the block's first and last 8 bytes.
#pragma once

#include <cuda_runtime.h>
#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

constexpr size_t BLOCK = 4096, BLOCK_WORDS = BLOCK / 8;

inline void require(bool holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "%s\n", what);
  _exit(1);
}

inline void cuda(cudaError_t error) { require(error == cudaSuccess, cudaGetErrorString(error)); }

inline double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

__host__ __device__ inline uint32_t next_block(uint64_t& state, uint32_t blocks) {
  state = state * 6364136223846793005ull + 1442695040888963407ull;
  return uint32_t(state >> 32) % blocks;
}

inline int open_file(const char* path, uint32_t& blocks) {
  int fd = open(path, O_RDONLY);
  require(fd >= 0, "cannot open the file");
  blocks = uint32_t(lseek(fd, 0, SEEK_END) / BLOCK);
  return fd;
}

// Checks that the blocks at `gpu` are these.
inline void verify(const void* gpu, const std::vector<uint32_t>& blocks) {
  std::vector<uint64_t> words(blocks.size() * BLOCK_WORDS);
  cuda(cudaMemcpy(words.data(), gpu, 8 * words.size(), cudaMemcpyDeviceToHost));
  for (size_t i = 0; i < blocks.size(); i++) {
    require(words[i * BLOCK_WORDS] == blocks[i] && words[(i + 1) * BLOCK_WORDS - 1] == blocks[i], "a block is wrong");
  }
}

// Threads on the last cores that we may use, where the service's reactors run too.
template <class Body> std::vector<std::thread> pinned_threads(int count, Body body) {
  cpu_set_t allowed;
  require(sched_getaffinity(0, sizeof allowed, &allowed) == 0 && count <= CPU_COUNT(&allowed), "too few cores");
  std::vector<std::thread> threads;
  for (int core = CPU_SETSIZE - 1; int(threads.size()) < count; core--) {
    if (!CPU_ISSET(core, &allowed)) continue;
    threads.emplace_back([=, id = int(threads.size())] {
      cpu_set_t one;
      CPU_ZERO(&one);
      CPU_SET(core, &one);
      require(sched_setaffinity(0, sizeof one, &one) == 0, "cannot pin a thread");
      body(id);
    });
  }
  return threads;
}

// Calls `round` for a tenth of the time to warm up, and then says how many calls it made a second.
template <class Round> double rounds_per_second(double seconds, Round round) {
  double started = now(), calls = 0;
  while (now() - started < seconds / 10) round();
  for (started = now(); now() - started < seconds; calls++) round();
  return calls / (now() - started);
}

// The same on several threads at once. Each calls `work`, which returns its own reads a second.
template <class Work> double total_rate(int count, Work work) {
  std::vector<double> rates(count);
  for (auto& thread : pinned_threads(count, [&](int id) { rates[id] = work(id); })) thread.join();
  double total = 0;
  for (double rate : rates) total += rate;
  return total;
}

class Barrier {
  std::atomic<int> missing;

 public:
  explicit Barrier(int count) : missing(count) {}
  void wait() {
    for (missing--; missing > 0;) std::this_thread::yield();
  }
};

inline void print_reads(double per_second, double microseconds) {
  printf("{\"M/s\": %g, \"GB/s\": %g, \"µs\": %g}\n", per_second / 1e6, per_second * BLOCK / 1e9, microseconds);
}

// The time of a read is right only where they run one after the other.
inline void print_reads(double per_second) { print_reads(per_second, 1e6 / per_second); }

// The whole warp copies a block from host memory, and says whether it had this number.
__device__ inline bool pull(const uint4* from, uint4* to, uint32_t number) {
  uint32_t lane = threadIdx.x % 32;
  uint4 lines[8];
  for (int i = 0; i < 8; i++) lines[i] = __ldcv(from + lane + 32 * i);
  for (int i = 0; i < 8; i++) to[lane + 32 * i] = lines[i];
  return (lane != 0 || lines[0].x == number) && (lane != 31 || lines[7].z == number);
}
