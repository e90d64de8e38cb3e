// The real forebay.cuh, for ring.rs. Its atomic primitives are declared here first, where they hide those of the CPU
// build, and each hands its operation to loom together with the line of the header that called it.
#include "forebay_cpu.h"

// As in ring.rs.
enum class Operation : unsigned { Load, Store, Add, Or, And, Fence, Yield };
enum class Order : unsigned { Relaxed, Acquire, Release, AcqRel };

extern "C" unsigned long long model_step(Operation, Order, const void* word, unsigned long long value, unsigned line);

namespace forebay::detail {

#define LINE unsigned line = __builtin_LINE()
template <class T> T acquire_shared(const T* word, LINE) { return model_step(Operation::Load, Order::Acquire, word, 0, line); }
template <class T> T acquire_local(const T* word, LINE) { return model_step(Operation::Load, Order::Acquire, word, 0, line); }
template <class T> void release_local(T* word, T value, LINE) { model_step(Operation::Store, Order::Release, word, value, line); }
template <class T> T load_relaxed(const T* word, LINE) { return model_step(Operation::Load, Order::Relaxed, word, 0, line); }
template <class T> void store_relaxed(T* word, T value, LINE) { model_step(Operation::Store, Order::Relaxed, word, value, line); }
template <class T> T fetch_add(T* word, unsigned amount, LINE) { return model_step(Operation::Add, Order::Relaxed, word, amount, line); }
inline unsigned acquire_bits(unsigned* word, unsigned bits, LINE) { return model_step(Operation::Or, Order::Acquire, word, bits, line); }
inline void release_bits(unsigned* word, unsigned bits, LINE) { model_step(Operation::And, Order::Release, word, ~bits, line); }
inline void fence_shared(LINE) { model_step(Operation::Fence, Order::AcqRel, nullptr, 0, line); }
inline void nap(unsigned, LINE) { model_step(Operation::Yield, Order::Relaxed, nullptr, 0, line); }
inline unsigned long long clock_ns() { return 0; }
#undef LINE

}  // namespace forebay::detail

#include "forebay.cuh"

using namespace forebay;

// One queue, one volume, and two lanes that each have a buffer.
struct Kernel {
  Client client;
  detail::Queue queue;
  Ticket tickets[2];
  detail::Line buffers[2];
};

extern "C" Kernel* kernel_new(u32 depth, u32* doorbell, u64* completions, Command* entries, Command* held, u8* staging) {
  Kernel* kernel = new Kernel{};
  Client& client = kernel->client;
  client.version = detail::VERSION;
  client.queue_count = 1;
  client.depth = depth;
  client.deadline_ns = 1000000000;
  client.doorbells = doorbell;
  client.completions = completions;
  client.entries = entries;
  client.held = held;
  client.staging = staging;
  client.queues = &kernel->queue;
  client.region_count = 2;
  client.regions[1] = {(u8*)kernel->buffers, sizeof(kernel->buffers)};
  client.volumes[1] = {1, 12, 4096};
  return kernel;
}

extern "C" void kernel_free(Kernel* kernel) { delete kernel; }

extern "C" detail::Line* kernel_buffer(Kernel* kernel, u32 lane) { return &kernel->buffers[lane]; }

extern "C" bool kernel_submit(Kernel* kernel, u32 lane, bool is_write) {
  Command command = prepare(&kernel->client, is_write ? WRITE : READ, 1, 0, &kernel->buffers[lane], sizeof(detail::Line));
  return submit(&kernel->client, command, kernel->tickets[lane]) == OK;
}

extern "C" bool kernel_test(Kernel* kernel, u32 lane) { return test(&kernel->client, kernel->tickets[lane]); }
