// Every name of forebay.h 0.1, with its layouts and constants, in a program as a user wrote it. The tenant `t`
// has the blank volume `v` of 1 MiB.
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <type_traits>

#include <forebay.h>

#include "kernel.cu"

#define EXPECT(condition) \
  if (!(condition)) std::fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, forebay_last_error()), std::exit(1)
#define FIELD(type, name, offset, size) static_assert(offsetof(type, name) == offset && sizeof(type::name) == size)
#define COMMAND_FIELD(name, offset, size) \
  FIELD(forebay_command, name, offset, size); \
  FIELD(Command, name, offset, size)
#define FUNCTION(name, type) static_assert(std::is_same_v<decltype(name), type>)

static_assert(FOREBAY_PATH_ANY == 0 && FOREBAY_PATH_DIRECT == 1 && FOREBAY_PATH_STAGED == 2 && FOREBAY_CPU_LANES == -1);
static_assert(FOREBAY_FLUSH == 0 && FOREBAY_WRITE == 1 && FOREBAY_READ == 2 && FOREBAY_WRITE_ZEROES == 8);
static_assert(FOREBAY_FORCE_UNIT_ACCESS == 0x4000 && FOREBAY_DEALLOCATE == 0x200 && FOREBAY_VOLUME_READ_ONLY == 1);
// Only the options may grow.
static_assert(sizeof(forebay_volume) == 24 && sizeof(forebay_data_pointer) == 16 && sizeof(forebay_command) == 64);

FIELD(forebay_options, size, 0, 4);
FIELD(forebay_options, gpu, 4, 4);
FIELD(forebay_options, path, 8, 4);
FIELD(forebay_options, rings, 12, 4);
FIELD(forebay_options, ring_depth, 16, 4);
FIELD(forebay_options, deadline_ms, 20, 4);
FIELD(forebay_options, nic, 24, 8);
FIELD(forebay_options, tls_cert, 32, 8);
FIELD(forebay_options, tls_key, 40, 8);
FIELD(forebay_options, tls_ca, 48, 8);
FIELD(forebay_volume, nsid, 0, 4);
FIELD(forebay_volume, block_size, 4, 4);
FIELD(forebay_volume, size_bytes, 8, 8);
FIELD(forebay_volume, flags, 16, 8);
FIELD(forebay_data_pointer, region, 0, 4);
FIELD(forebay_data_pointer, offset, 8, 8);
FIELD(forebay_command, data, 24, 16);
FIELD(Command, region, 24, 4);
FIELD(Command, range_blocks, 28, 4);
FIELD(Command, data_offset, 32, 8);
COMMAND_FIELD(opcode, 0, 1);
COMMAND_FIELD(flags, 1, 1);
COMMAND_FIELD(slot, 2, 2);
COMMAND_FIELD(nsid, 4, 4);
COMMAND_FIELD(sequence, 8, 8);
COMMAND_FIELD(byte_skip, 16, 4);
COMMAND_FIELD(byte_len, 20, 4);
COMMAND_FIELD(lba, 40, 8);
COMMAND_FIELD(block_count, 48, 2);
COMMAND_FIELD(control, 50, 2);

FUNCTION(forebay_version, const char*());
FUNCTION(forebay_last_error, const char*());
FUNCTION(forebay_attach, int(const char*, const char*, const forebay_options*, forebay_client**));
FUNCTION(forebay_detach, void(forebay_client*));
FUNCTION(forebay_path, int(forebay_client*));
FUNCTION(forebay_check, int(forebay_client*));
FUNCTION(forebay_abort, int(forebay_client*));
FUNCTION(forebay_volume_find, int(forebay_client*, const char*, forebay_volume*));
FUNCTION(forebay_buffer_alloc, int(forebay_client*, size_t, void**));
FUNCTION(forebay_buffer_register, int(forebay_client*, void*, size_t));
FUNCTION(forebay_buffer_release, int(forebay_client*, void*));
FUNCTION(forebay_buffer_data_pointer, int(forebay_client*, const void*, forebay_data_pointer*));
FUNCTION(forebay_queue_create, int(forebay_client*, uint32_t, forebay_queue**));
FUNCTION(forebay_queue_destroy, int(forebay_client*, forebay_queue*));
FUNCTION(forebay_kernel_client, int(forebay_client*, void**));

int main() {
  forebay_options options = FOREBAY_OPTIONS_INIT;
  options.gpu = FOREBAY_CPU_LANES;
  options.rings = 3;
  options.ring_depth = 4;
  forebay_client* client;
  EXPECT(forebay_attach(nullptr, nullptr, &options, &client) == -EINVAL && *forebay_last_error());
  EXPECT(*forebay_version() && forebay_attach(nullptr, "t", &options, &client) == 0);
  EXPECT(forebay_path(client) == FOREBAY_PATH_STAGED);
  forebay_volume volume;
  EXPECT(forebay_volume_find(client, "w", &volume) == -ENOENT && forebay_volume_find(client, "v", &volume) == 0);
  EXPECT(volume.block_size == 4096 && volume.size_bytes == 1 << 20 && !(volume.flags & FOREBAY_VOLUME_READ_ONLY));

  void *buffer, *kernel_client;
  EXPECT(forebay_buffer_alloc(client, 256 << 10, &buffer) == 0 && forebay_kernel_client(client, &kernel_client) == 0);
  std::memcpy(buffer, "from kernels", 12);
  Command prepared;
  Status status = BUSY;
  unsigned line = 1;
  EXPECT(cpu::launch({}, {}, [&] { calls((Client*)kernel_client, volume.nsid, (char*)buffer, &prepared, &status, &line); }));
  if (line) return std::fprintf(stderr, "kernel.cu: line %u\n", line), 1;

  static char block[4096];
  forebay_command command = {};
  command.opcode = FOREBAY_READ;
  command.nsid = volume.nsid;
  command.lba = 1;
  forebay_queue* queue;
  EXPECT(forebay_buffer_register(client, block, sizeof block) == 0 && forebay_queue_create(client, 1, &queue) == 0);
  EXPECT(forebay_buffer_data_pointer(client, block, &command.data) == 0);
  auto run = [&] { return cpu::launch({}, {}, [&] { queued(queue, &command, &status); }) ? status : BUSY; };
  EXPECT(run() == OK && std::strcmp(block, "ernels") == 0);

  EXPECT(forebay_check(client) == 0 && forebay_abort(client) == 0);
  EXPECT(run() == ABORTED && forebay_check(client) == -ECONNABORTED);
  EXPECT(forebay_queue_destroy(client, queue) == 0 && forebay_buffer_release(client, block) == 0);
  forebay_detach(client);
}
