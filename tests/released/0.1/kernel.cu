// Every name of forebay.cuh 0.1, in kernels as a user wrote them.
#include <forebay.cuh>

using namespace forebay;

static_assert(OK == 0 && INVALID_OPCODE == 0x4001 && INVALID_FIELD == 0x4002 && INVALID_NAMESPACE == 0x400b);
static_assert(UNREGISTERED_BUFFER == 0x4016 && WRITE_PROTECTED == 0x4020 && OUT_OF_RANGE == 0x4080);
static_assert(CAPACITY_EXCEEDED == 0x4081 && NOT_READY == 0x82 && MEDIA_ERROR == 0x4281);
static_assert(TIMED_OUT == 0x4370 && ABORTED == 0x4371 && BUSY == 0x8000);
static_assert(FLUSH == 0 && WRITE == 1 && READ == 2 && WRITE_ZEROES == 8 && TRIM == 9);
static_assert(FORCE_UNIT_ACCESS == 0x4000 && DEALLOCATE == 0x200 && MAX_COMMAND_BYTES >= 1 << 20);
static_assert(sizeof(Command) == 64 && alignof(Command) == 16 && sizeof(Status) == 4);
static_assert(sizeof(u8) == 1 && sizeof(u16) == 2 && sizeof(u32) == 4 && sizeof(u64) == 8);

#define STEP(condition) \
  if (!(condition)) return __LINE__

// One thread. `buffer` has 256 KiB, and starts with 12 bytes that this leaves at offset 4090 of a volume of 1 MiB.
// Gives 0, or the line that went wrong.
__device__ unsigned steps(Client* client, u32 nsid, char* buffer, Command* command, Status* status) {
  u64 began = now_ns();
  char* back = buffer + 4096;
  STEP(write(client, nsid, 4090, buffer, 12) == OK && flush(client, nsid) == OK);
  STEP(read(client, nsid, 0, back, 200000) == OK && back[4089] == 0 && back[4090] == 'f' && back[4101] == 's');

  STEP(write(client, nsid, 65536, back, 8192, FORCE_UNIT_ACCESS) == OK);
  STEP(read(client, nsid, 65536 + 4095, back, 2) == OK && back[0] == 'k' && back[1] == 'e');
  STEP(trim(client, nsid, 65536, 4096) == OK && write_zeroes(client, nsid, 69632, 4096, DEALLOCATE) == OK);
  STEP(read(client, nsid, 65536 + 4095, back, 2) == OK && back[0] == 0 && back[1] == 0);

  Ticket ticket;
  STEP(max_submit_bytes(client) >= 4096);
  STEP(submit(client, prepare(client, READ, nsid, 4091, back, 1), ticket) == OK);
  while (!test(client, ticket)) continue;
  STEP(ticket.status == OK && back[0] == 'r');
  STEP(submit(client, prepare(client, FLUSH, nsid, 0, nullptr, 0), ticket) == OK && wait(client, ticket) == OK);

  *command = prepare(client, READ, nsid, 4092, back, 1);
  STEP(run_batch(client, command, 1, status) == OK && *status == OK && back[0] == 'o');

  STEP(read(client, nsid, 1 << 20, back, 1) == OUT_OF_RANGE && read(client, nsid + 1, 0, back, 1) == INVALID_NAMESPACE);
  STEP(read(client, nsid, 0, status, 1) == UNREGISTERED_BUFFER && now_ns() >= began);
  return 0;
}

__global__ void calls(Client* client, u32 nsid, char* buffer, Command* command, Status* status, unsigned* line) {
  *line = steps(client, nsid, buffer, command, status);
}

__global__ void queued(forebay_queue* queue, const forebay_command* command, Status* status) {
  *status = queue_io(queue, command, threadIdx.x, 1);
}
