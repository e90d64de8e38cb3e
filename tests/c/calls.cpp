// Every function of forebay.h, with good and bad arguments, and queues on CPU lanes. The tenant `t` has the
// volume `v` of 1 MiB, to which this leaves 40 blocks, each filled with its number plus one.
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>

#include <forebay.cuh>
#include <forebay.h>

#define EXPECT(condition) \
  if (!(condition)) std::fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, forebay_last_error()), std::exit(1)
#define REFUSED(call, number, words) EXPECT((call) == -number && std::strstr(forebay_last_error(), words))
#define SAME_PLACE(ours, theirs) static_assert(offsetof(forebay_command, ours) == offsetof(forebay::Command, theirs))

static_assert(sizeof(forebay_command) == sizeof(forebay::Command));
SAME_PLACE(nsid, nsid);
SAME_PLACE(byte_len, byte_len);
SAME_PLACE(data.region, region);
SAME_PLACE(data.offset, data_offset);
SAME_PLACE(lba, lba);
SAME_PLACE(block_count, block_count);
SAME_PLACE(control, control);

constexpr unsigned THREADS = 48, BLOCKS = 40;
using Statuses = std::vector<forebay::Status>;

static Statuses run(forebay_queue* queue, const forebay_command* commands, unsigned count) {
  Statuses statuses(THREADS, ~0u);
  EXPECT(forebay::cpu::launch({1, 1, 1}, {THREADS, 1, 1}, [&] {
    statuses[threadIdx.x] = forebay::queue_io(queue, commands + threadIdx.x, threadIdx.x, count);
  }));
  return statuses;
}

static forebay_client* attach() {
  forebay_client* client;
  struct {
    forebay_options known = FOREBAY_OPTIONS_INIT;
    uint64_t later = 1;
  } options;
  options.known.gpu = FOREBAY_CPU_LANES;
  options.known.rings = 2;
  options.known.ring_depth = 8;
  REFUSED(forebay_attach("/no/such.sock", "t", &options.known, &client), ECONNREFUSED, "no service is listening");
  EXPECT(client == nullptr);
  REFUSED(forebay_attach(nullptr, "nobody", &options.known, &client), ECONNREFUSED, "no tenant");
  REFUSED(forebay_attach(nullptr, nullptr, &options.known, &client), EINVAL, "`tenant` is NULL");
  REFUSED(forebay_attach(nullptr, "\xff", &options.known, &client), EINVAL, "UTF-8");
  options.known.size = 0;
  REFUSED(forebay_attach(nullptr, "t", &options.known, &client), EINVAL, "FOREBAY_OPTIONS_INIT");
  options.known.size = sizeof options;
  REFUSED(forebay_attach(nullptr, "t", &options.known, &client), EINVAL, "upgrade");
  options.later = 0;
  EXPECT(forebay_attach(nullptr, "t", &options.known, &client) == 0);
  return client;
}

int main() {
  std::puts(forebay_version());
  std::fflush(stdout);
  forebay_client* client = attach();
  EXPECT(forebay_path(client) == FOREBAY_PATH_STAGED);
  forebay_volume volume;
  REFUSED(forebay_volume_find(client, "w", &volume), ENOENT, "no volume \"w\"");
  REFUSED(forebay_volume_find(client, "v", nullptr), EINVAL, "NULL");
  REFUSED(forebay_volume_find(nullptr, "v", &volume), EINVAL, "`client` is NULL");
  EXPECT(forebay_volume_find(client, "v", &volume) == 0);
  EXPECT(volume.block_size == 4096 && volume.size_bytes == 1 << 20 && volume.flags == 0);

  // The queue comes before its buffers here, and is deeper than the rings.
  forebay_queue *queue, *shallow;
  for (unsigned depth : {0, 1025}) REFUSED(forebay_queue_create(client, depth, &queue), EINVAL, "1 to 1024");
  EXPECT(forebay_queue_create(client, BLOCKS, &queue) == 0 && forebay_queue_create(client, 3, &shallow) == 0);
  std::vector<char> ours(BLOCKS * 4096);
  for (size_t at = 0; at < ours.size(); at++) ours[at] = char(at / 4096 + 1);
  char* theirs;
  EXPECT(forebay_buffer_register(client, ours.data(), ours.size()) == 0);
  EXPECT(forebay_buffer_alloc(client, ours.size(), (void**)&theirs) == 0);
  REFUSED(forebay_buffer_register(client, &ours.back(), 1), EEXIST, "overlaps");
  REFUSED(forebay_buffer_register(client, nullptr, 1), EINVAL, "no buffer");
  REFUSED(forebay_buffer_release(client, theirs + 1), EINVAL, "no buffer starts");

  forebay_command commands[THREADS] = {};
  REFUSED(forebay_buffer_data_pointer(client, theirs + ours.size(), &commands[0].data), EINVAL, "no registered buffer");
  for (char* buffer : {ours.data(), theirs}) {
    for (unsigned i = 0; i < BLOCKS; i++) {
      commands[i].opcode = buffer == theirs ? FOREBAY_READ : FOREBAY_WRITE;
      commands[i].nsid = volume.nsid;
      commands[i].lba = i;
      EXPECT(forebay_buffer_data_pointer(client, buffer + 4096 * i, &commands[i].data) == 0);
    }
    EXPECT(run(queue, commands, BLOCKS) == Statuses(THREADS, forebay::OK));
  }
  EXPECT(std::memcmp(ours.data(), theirs, ours.size()) == 0);

  commands[1].lba = 256;
  Statuses expected(THREADS, forebay::OK);
  expected[1] = forebay::OUT_OF_RANGE;
  EXPECT(run(shallow, commands, 3) == expected);
  EXPECT(run(shallow, commands, 4) == Statuses(THREADS, forebay::INVALID_FIELD));
  EXPECT(forebay_queue_destroy(client, shallow) == 0 && run(shallow, commands, 1)[0] == forebay::INVALID_FIELD);
  REFUSED(forebay_queue_destroy(client, shallow), EINVAL, "no queue");
  for (unsigned count = 1; count < 4096; count++) EXPECT(forebay_queue_create(client, 1, &shallow) == 0);
  REFUSED(forebay_queue_create(client, 1, &shallow), ENOSPC, "4096 queues");
  void* spare;
  for (unsigned count = 2; count < 254; count++) EXPECT(forebay_buffer_alloc(client, 1, &spare) == 0);
  REFUSED(forebay_buffer_alloc(client, 1, &spare), EINVAL, "at most 254 buffers");
  REFUSED(forebay_buffer_register(client, &volume, 1), EINVAL, "at most 254 buffers");

  if (pid_t child = fork()) {
    int status;
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
  } else {
    REFUSED(forebay_abort(client), EINVAL, "forked");
    forebay_detach(client);
    _exit(0);
  }
  void* kernel_client;
  EXPECT(forebay_kernel_client(client, &kernel_client) == 0);
  forebay::Status flushed = ~0u;
  forebay::cpu::launch({}, {}, [&] { flushed = forebay::flush((forebay::Client*)kernel_client, volume.nsid); });
  EXPECT(flushed == forebay::OK);

  EXPECT(forebay_buffer_release(client, theirs) == 0 && run(queue, commands, 1)[0] == forebay::UNREGISTERED_BUFFER);
  EXPECT(forebay_check(client) == 0 && forebay_abort(client) == 0 && run(queue, commands, 1)[0] == forebay::ABORTED);
  REFUSED(forebay_check(client), ECONNABORTED, "attach again");
  forebay_detach(client);
  forebay_detach(nullptr);
  EXPECT(forebay_close(attach()) == 0 && forebay_close(nullptr) == 0);
}
