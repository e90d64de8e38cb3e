// The CPU build of forebay.cuh, which includes this file: as much of CUDA as simple kernels need, with
// an operating system thread for each lane. Shared memory and warp intrinsics are not among it.
//
// Each thread is a warp of its own. Define FOREBAY_CPU_WARPS to have 32 threads form one, so that those
// that arrive together cooperate as on a GPU. That is slow, and meant for tests.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  unsigned x = 1, y = 1, z = 1;
};
inline thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

template <class T> T atomicAdd(T* word, T amount) { return __atomic_fetch_add(word, amount, __ATOMIC_RELAXED); }
template <class T> T atomicCAS(T* word, T expected, T value) {
  __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}
inline void __threadfence() { std::atomic_thread_fence(std::memory_order_seq_cst); }
inline void __threadfence_system() { __threadfence(); }
inline int __clzll(long long bits) { return bits ? __builtin_clzll(bits) : 64; }

namespace forebay::cpu {
// Pauses too short for the operating system's timers only give way to other threads.
constexpr unsigned SHORTEST_SLEEP_NS = 50000;
}  // namespace forebay::cpu

inline void __nanosleep(unsigned ns) {
  if (ns < forebay::cpu::SHORTEST_SLEEP_NS) std::this_thread::yield();
  else std::this_thread::sleep_for(std::chrono::nanoseconds(ns));
}

namespace forebay::cpu {

#ifdef FOREBAY_CPU_WARPS
constexpr unsigned WARP_WIDTH = 32;
#else
constexpr unsigned WARP_WIDTH = 1;
#endif

// Blocks run side by side while their threads number no more than this.
constexpr unsigned RESIDENT_THREADS = 64;

// Lanes that are in one call together.
struct Meeting {
  std::pair<const void*, int> call;
  unsigned mask = 0;
  std::atomic<bool> closed{false};
  std::atomic<unsigned> arrivals{0};
  // Two sets take turns, so that a fast lane cannot overwrite what a slow one has yet to read.
  unsigned long long values[2][32] = {};
};

// The threads that run one block at a time.
struct Block {
  std::mutex mutex;
  std::condition_variable released;
  unsigned size = 0, waiting = 0, exited = 0, barriers = 0, finished = 0;
  std::shared_ptr<Meeting> forming[32];

  // As in CUDA, a thread that has left the kernel counts as having reached every barrier.
  void arrive(bool exiting) {
    std::unique_lock lock(mutex);
    unsigned &epoch = exiting ? finished : barriers, before = epoch;
    ++(exiting ? exited : waiting);
    if (waiting + exited == size) {
      ++(waiting ? barriers : finished);
      (waiting ? waiting : exited) = 0;
      released.notify_all();
    }
    released.wait(lock, [&] { return epoch != before; });
  }
};
inline thread_local Block* current_block;
inline thread_local unsigned current_thread;

namespace primitives {

inline unsigned long long clock_ns() { return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1); }
inline void nap(unsigned ns) { __nanosleep(ns); }
inline unsigned count_bits(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned lowest_bit(unsigned bits) { return __builtin_ctz(bits); }
inline unsigned warp_width() { return WARP_WIDTH; }
inline unsigned long long longest_nap_ns() { return 16000ull * std::max(64u, blockDim.x * blockDim.y * blockDim.z); }
inline unsigned long long eager_ns() { return 0; }
template <class T> T acquire_shared(const T* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
template <class T> T acquire_local(const T* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
template <class T> void release_local(T* word, T value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }
template <class T> T load_relaxed(const T* word) { return __atomic_load_n(word, __ATOMIC_RELAXED); }
template <class T> void store_relaxed(T* word, T value) { __atomic_store_n(word, value, __ATOMIC_RELAXED); }
inline void fence_shared() { std::atomic_thread_fence(std::memory_order_acq_rel); }
template <class T> T fetch_add(T* word, unsigned long long amount) { return atomicAdd(word, T(amount)); }
inline unsigned acquire_bits(unsigned* word, unsigned bits) { return __atomic_fetch_or(word, bits, __ATOMIC_ACQUIRE); }
inline void release_bits(unsigned* word, unsigned bits) { __atomic_fetch_and(word, ~bits, __ATOMIC_RELEASE); }

class Group {
 public:
  unsigned mask = 1, lane = 0;

  // As on a GPU, only lanes at the same place in the code come together.
  explicit Group(const void* client, int line = __builtin_LINE()) {
    if (WARP_WIDTH > 1 && current_block) gather({client, line});
  }
  unsigned ballot(bool vote) const {
    if (!meeting) return unsigned(vote) << lane;
    const auto* votes = exchange(vote);
    unsigned result = 0;
    for (unsigned other = 0; other < 32; other++) result |= unsigned(votes[other]) << other;
    return result;
  }
  template <class T> T from(unsigned source, T value) const { return meeting ? T(exchange(value)[source]) : value; }
  void sync() const { ballot(false); }

 private:
  std::shared_ptr<Meeting> meeting;
  mutable unsigned rounds = 0;

  // The first lane to arrive holds the door for a moment.
  void gather(std::pair<const void*, int> call) {
    lane = current_thread % 32;
    std::unique_lock lock(current_block->mutex);
    auto& forming = current_block->forming[current_thread / 32];
    bool first = !forming || forming->call != call;
    if (first) (forming = std::make_shared<Meeting>())->call = call;
    meeting = forming;
    meeting->mask |= 1u << lane;
    lock.unlock();
    if (first) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
      lock.lock();
      if (forming == meeting) forming = nullptr;
      meeting->closed = true;
    }
    while (!meeting->closed) std::this_thread::yield();
    mask = meeting->mask;
  }

  const unsigned long long* exchange(unsigned long long value) const {
    auto* values = meeting->values[rounds++ % 2];
    values[lane] = value;
    meeting->arrivals++;
    while (meeting->arrivals < rounds * count_bits(mask)) std::this_thread::yield();
    return values;
  }
};

}  // namespace primitives

// A lane that waits for the service, which cannot wake it.
struct Waiter {
  unsigned long long began_ns, expected_ns;
  std::function<bool()> is_ready;
  std::condition_variable woken{};
  bool is_done = false;

  // The time until the next look grows with the wait: quickly up to 1 ms, and then slowly up to 8 ms.
  unsigned long long pause_ns() const {
    unsigned long long waited = std::max(primitives::clock_ns() - began_ns, expected_ns);
    return std::min(waited / 8, std::clamp(waited / 64, 1000000ull, 8000000ull));
  }
};

// The lanes of one launch whose waits are long. The last to come polls for all of them, so that the others can sleep.
class Waiters {
 public:
  void wait(Waiter& waiter) {
    std::unique_lock lock(mutex);
    all.push_back(&waiter);
    while (!waiter.is_done) {
      if (all.back() != &waiter) {
        waiter.woken.wait(lock);
        continue;
      }
      unsigned long long pause_ns = wake_ready();
      if (!waiter.is_done) waiter.woken.wait_for(lock, std::chrono::nanoseconds(pause_ns));
      else if (!all.empty()) all.back()->woken.notify_one();
    }
  }

 private:
  std::mutex mutex;
  std::vector<Waiter*> all;

  // Gives the shortest pause of those that are left.
  unsigned long long wake_ready() {
    unsigned long long pause_ns = ~0ull;
    for (Waiter* waiter : all) {
      if ((waiter->is_done = waiter->is_ready())) waiter->woken.notify_one();
      else pause_ns = std::min(pause_ns, waiter->pause_ns());
    }
    all.erase(std::remove_if(all.begin(), all.end(), [](Waiter* waiter) { return waiter->is_done; }), all.end());
    return pause_ns;
  }
};
inline thread_local Waiters* current_waiters;
// After two long waits, as under a quota, a lane expects a third and does not spin.
inline thread_local unsigned long long last_waits_ns[2];

// Another lane may call `is_ready` while this one sleeps.
template <class Ready> void wait_until(unsigned long long began_ns, Ready is_ready) {
  Waiter waiter{began_ns, std::min(last_waits_ns[0], last_waits_ns[1]) / 2, std::ref(is_ready)};
  while (!(waiter.is_done = is_ready()) && waiter.pause_ns() < SHORTEST_SLEEP_NS) std::this_thread::yield();
  if (!waiter.is_done) {
    Waiters alone;
    (current_waiters ? *current_waiters : alone).wait(waiter);
  }
  last_waits_ns[1] = std::exchange(last_waits_ns[0], primitives::clock_ns() - began_ns);
}

inline dim3 unflatten(unsigned long long index, dim3 shape) {
  return {unsigned(index % shape.x), unsigned(index / shape.x % shape.y), unsigned(index / shape.x / shape.y)};
}

// Runs `kernel` once for every thread of a grid. Returns false, having run nothing, if the operating
// system refuses the threads.
inline bool launch(dim3 grid, dim3 block, const std::function<void()>& kernel) {
  unsigned long long block_count = 1ull * grid.x * grid.y * grid.z;
  unsigned size = block.x * block.y * block.z;
  std::vector<Block> resident(std::min<unsigned long long>(block_count, std::max(1u, RESIDENT_THREADS / size)));
  Waiters waiters;
  std::mutex start;
  bool complete = true;
  auto lane = [&](unsigned place, unsigned thread) {
    if (std::lock_guard started(start); !complete) return;
    current_block = &resident[place], current_thread = thread, current_waiters = &waiters;
    gridDim = grid, blockDim = block, threadIdx = unflatten(thread, block);
    for (unsigned long long index = place; index < block_count; index += resident.size()) {
      blockIdx = unflatten(index, grid);
      kernel();
      current_block->arrive(true);
    }
  };
  std::vector<std::thread> threads;
  try {
    std::lock_guard starting(start);
    complete = false;
    for (unsigned place = 0; place < resident.size(); place++) {
      resident[place].size = size;
      for (unsigned thread = 0; thread < size; thread++) threads.emplace_back(lane, place, thread);
    }
    complete = true;
  } catch (const std::system_error&) {
  }
  for (auto& thread : threads) thread.join();
  return complete;
}

template <class... Params, std::size_t... Index>
void unpack(void (*kernel)(Params...), void** args, std::index_sequence<Index...>) {
  kernel(*static_cast<Params*>(args[Index])...);
}

// Takes the arguments as cuLaunchKernel does: a pointer to each.
template <class... Params> bool launch(dim3 grid, dim3 block, void (*kernel)(Params...), void** args) {
  return launch(grid, block, [=] { unpack(kernel, args, std::index_sequence_for<Params...>()); });
}

}  // namespace forebay::cpu

inline void __syncthreads() {
  if (forebay::cpu::current_block) forebay::cpu::current_block->arrive(false);
}

// Lets the host library launch a kernel of the CPU build.
#define FOREBAY_CPU_ENTRY(kernel)                                                              \
  extern "C" __attribute__((visibility("default"))) bool forebay_launch_##kernel(              \
      const dim3* grid, const dim3* block, void** args) {                                      \
    return forebay::cpu::launch(*grid, *block, kernel, args);                                  \
  }
