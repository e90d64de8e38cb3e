// Prepares 64 read commands on the host, copies them to the GPU, runs one block over them, and checks each
// thread's status. It writes the blocks to standard output.
//
//   nvcc -std=c++17 read_blocks.cu $(pkg-config --cflags --libs forebay) -o read_blocks
//   FOREBAY_CONTROL=unix:state/control.sock ./read_blocks TENANT VOLUME >blocks
#include <cstdio>
#include <cstdlib>
#include <vector>

#include <forebay.cuh>
#include <forebay.h>

constexpr unsigned DEPTH = 64;

__global__ void run(forebay_queue* queue, const forebay_command* commands, unsigned count, forebay::Status* statuses) {
  statuses[threadIdx.x] = forebay::queue_io(queue, &commands[threadIdx.x], threadIdx.x, count);
}

static void check(bool ok, const char* reason) {
  if (ok) return;
  std::fprintf(stderr, "read_blocks: %s\n", reason);
  std::exit(1);
}
static void check(int result) { check(result == 0, forebay_last_error()); }
static void check(cudaError_t result) { check(result == cudaSuccess, cudaGetErrorString(result)); }

int main(int argc, char** argv) {
  check(argc == 3, "give a tenant and a volume");
  forebay_client* client;
  forebay_volume volume;
  check(forebay_attach(nullptr, argv[1], nullptr, &client));
  check(forebay_volume_find(client, argv[2], &volume));

  std::vector<char> blocks(DEPTH * volume.block_size);
  char* buffer;
  check(cudaMalloc(&buffer, blocks.size()));
  check(forebay_buffer_register(client, buffer, blocks.size()));

  forebay_command commands[DEPTH] = {};
  for (unsigned i = 0; i < DEPTH; i++) {
    commands[i].opcode = FOREBAY_READ;
    commands[i].nsid = volume.nsid;
    commands[i].lba = i;
    check(forebay_buffer_data_pointer(client, buffer + i * volume.block_size, &commands[i].data));
  }
  forebay_command* gpu_commands;
  forebay::Status statuses[DEPTH], *gpu_statuses;
  check(cudaMalloc(&gpu_commands, sizeof commands));
  check(cudaMalloc(&gpu_statuses, sizeof statuses));
  check(cudaMemcpy(gpu_commands, commands, sizeof commands, cudaMemcpyHostToDevice));

  forebay_queue* queue;
  check(forebay_queue_create(client, DEPTH, &queue));
  run<<<1, DEPTH>>>(queue, gpu_commands, DEPTH, gpu_statuses);
  check(cudaGetLastError());
  check(cudaMemcpy(statuses, gpu_statuses, sizeof statuses, cudaMemcpyDeviceToHost));
  unsigned failed = 0;
  for (unsigned i = 0; i < DEPTH; i++) {
    if (statuses[i] == forebay::OK) continue;
    std::fprintf(stderr, "thread %u: NVMe status %#x\n", i, statuses[i]);
    failed++;
  }
  check(failed == 0, "not every read has succeeded");
  check(cudaMemcpy(blocks.data(), buffer, blocks.size(), cudaMemcpyDeviceToHost));
  check(std::fwrite(blocks.data(), blocks.size(), 1, stdout) == 1, "cannot write to standard output");

  check(forebay_queue_destroy(client, queue));
  check(forebay_buffer_release(client, buffer));
  check(forebay_close(client));
  for (void* memory : {(void*)buffer, (void*)gpu_commands, (void*)gpu_statuses}) check(cudaFree(memory));
}
