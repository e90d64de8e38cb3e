// The CPU build of the built-in kernels.
#include <cstddef>

#include "load.cu"
#include "moves.cu"
#include "transfer.cu"
// These need moves.cu, and follow in this order.
#include "call.hpp"
#include "sharing.cuh"
#include "rows.cuh"
#include "list.cuh"
#include "columns.cuh"

// A grid of one thread runs on the caller's, since a new thread would cost more than a small read.
template <class... Params> static bool run(dim3 grid, dim3 block, void (*kernel)(Params...), void** args) {
  if (std::max({grid.x, grid.y, grid.z, block.x, block.y, block.z}) > 1) return forebay::cpu::launch(grid, block, kernel, args);
  gridDim = blockDim = {1, 1, 1};
  blockIdx = threadIdx = {0, 0, 0};
  forebay::cpu::unpack(kernel, args, std::index_sequence_for<Params...>());
  return true;
}

#define ENTRY(kernel) \
  extern "C" bool forebay_launch_##kernel(const dim3* grid, const dim3* block, void** args) { return run(*grid, *block, kernel, args); }

ENTRY(forebay_call)
ENTRY(forebay_check_rows)
ENTRY(forebay_rank_rows)
ENTRY(forebay_end_replay)
ENTRY(forebay_list)
ENTRY(forebay_rows)
ENTRY(forebay_columns)
ENTRY(forebay_load)
ENTRY(forebay_ping)
ENTRY(forebay_transfer)

// The offsets that the Rust definitions assert too.
using forebay::Client;
using forebay::Command;
static_assert(offsetof(Command, sequence) == 8 && offsetof(Command, byte_skip) == 16);
static_assert(offsetof(Command, region) == 24 && offsetof(Command, data_offset) == 32);
static_assert(offsetof(Command, lba) == 40 && offsetof(Command, block_count) == 48);
static_assert(offsetof(Client, region_count) == 12 && offsetof(Client, abort) == 32);
static_assert(offsetof(Client, queues) == 88 && offsetof(Client, nonce) == 104 && offsetof(Client, regions) == 128);
static_assert(offsetof(Client, volumes) == 4224);
static_assert(sizeof(load::Plan) == 48 && sizeof(load::Tally) == 4128);
static_assert(sizeof(moves::Launch) == 88 && sizeof(moves::Rows) == 112 && sizeof(moves::Part) == 64);
