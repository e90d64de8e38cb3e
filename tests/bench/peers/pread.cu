// Usage: pread FILE SECONDS THREADS BATCH
// Each thread reads BATCH random blocks into pinned memory, and copies them to the GPU in one call.
#include "peer.cuh"

int main(int argc, char** argv) {
  require(argc == 5, "usage: pread FILE SECONDS THREADS BATCH");
  int threads = atoi(argv[3]), batch = atoi(argv[4]);
  Barrier ready(threads), finished(threads);
  print_reads(total_rate(threads, [&](int id) {
    // A descriptor each, or the threads would contend for one's count of users.
    uint32_t blocks;
    int fd = open_file(argv[1], blocks);
    char *host, *gpu;
    cudaStream_t stream;
    cuda(cudaMallocHost(&host, batch * BLOCK));
    cuda(cudaMalloc(&gpu, batch * BLOCK));
    cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    std::vector<uint32_t> wanted(batch);
    uint64_t state = id;
    ready.wait();
    double rate = batch * rounds_per_second(atof(argv[2]), [&] {
      for (int i = 0; i < batch; i++) {
        wanted[i] = next_block(state, blocks);
        require(pread(fd, host + i * BLOCK, BLOCK, wanted[i] * BLOCK) == ssize_t(BLOCK), "a read failed");
      }
      cuda(cudaMemcpyAsync(gpu, host, batch * BLOCK, cudaMemcpyHostToDevice, stream));
      cuda(cudaStreamSynchronize(stream));
    });
    finished.wait();
    verify(gpu, wanted);
    return rate;
  }));
}
