// Usage: link FILE SECONDS pull|in|out
// The link's ceilings, on pinned memory that holds the start of the file: warps that pull random blocks, and
// the copy engine towards the GPU and from it.
#include <algorithm>
#include <numeric>
#include <string>

#include "peer.cuh"

constexpr uint32_t WARPS = 2048, PULLS = 200;

__global__ void pull_at_random(const uint4* from, uint4* to, uint32_t blocks, uint64_t seed, unsigned* faults) {
  uint32_t warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  uint64_t state = seed * WARPS + warp;
  for (uint32_t round = 0; round < PULLS; round++) {
    uint32_t block = next_block(state, blocks);
    if (!pull(from + size_t(block) * 256, to + size_t(warp) * 256, block)) atomicAdd(faults, 1);
  }
}

int main(int argc, char** argv) {
  require(argc == 4, "usage: link FILE SECONDS pull|in|out");
  uint32_t blocks;
  int fd = open_file(argv[1], blocks);
  blocks = std::min(blocks, 1u << 16);
  size_t len = blocks * BLOCK;
  double seconds = atof(argv[2]), rate;
  std::string work = argv[3];
  uint4 *host, *gpu;
  cuda(cudaMallocHost(&host, len));
  cuda(cudaMalloc(&gpu, std::max(len, WARPS * BLOCK)));
  require(pread(fd, host, len, 0) == ssize_t(len), "cannot read the file");

  if (work == "pull") {
    unsigned *faults, found;
    uint64_t seed = 0;
    cuda(cudaMalloc(&faults, 4));
    cuda(cudaMemset(faults, 0, 4));
    rate = WARPS * PULLS * rounds_per_second(seconds, [&] {
      pull_at_random<<<WARPS / 4, 128>>>(host, gpu, blocks, seed++, faults);
      cuda(cudaGetLastError());
      cuda(cudaDeviceSynchronize());
    });
    cuda(cudaMemcpy(&found, faults, 4, cudaMemcpyDeviceToHost));
    require(found == 0, "a block is wrong");
  } else {
    auto copy_in = [&] { cuda(cudaMemcpy(gpu, host, len, cudaMemcpyHostToDevice)); };
    if (work == "in") {
      rate = blocks * rounds_per_second(seconds, copy_in);
    } else {
      copy_in();
      memset(host, 0, len);
      rate = blocks * rounds_per_second(seconds, [&] { cuda(cudaMemcpy(host, gpu, len, cudaMemcpyDeviceToHost)); });
      copy_in();
    }
    std::vector<uint32_t> all(blocks);
    std::iota(all.begin(), all.end(), 0);
    verify(gpu, all);
  }
  print_reads(rate);
}
