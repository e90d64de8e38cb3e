// The CPU build of the built-in kernels.
#include <cstddef>

#include "load.cu"
#include "moves.cu"
#include "transfer.cu"

FOREBAY_CPU_ENTRY(forebay_check_rows)
FOREBAY_CPU_ENTRY(forebay_list)
FOREBAY_CPU_ENTRY(forebay_rows)
FOREBAY_CPU_ENTRY(forebay_load)
FOREBAY_CPU_ENTRY(forebay_ping)
FOREBAY_CPU_ENTRY(forebay_transfer)

// The offsets that the Rust definitions assert too.
using forebay::Client;
using forebay::Command;
static_assert(offsetof(Command, sequence) == 8 && offsetof(Command, byte_skip) == 16);
static_assert(offsetof(Command, region) == 24 && offsetof(Command, data_offset) == 32);
static_assert(offsetof(Command, lba) == 40 && offsetof(Command, block_count) == 48);
static_assert(offsetof(Client, region_count) == 12 && offsetof(Client, abort) == 32);
static_assert(offsetof(Client, queues) == 88 && offsetof(Client, regions) == 128);
static_assert(offsetof(Client, volumes) == 4224);
static_assert(sizeof(load::Plan) == 48 && sizeof(load::Tally) == 4128);
static_assert(sizeof(moves::Launch) == 48 && sizeof(moves::Rows) == 72 && sizeof(moves::Part) == 32);
