// Usage: cufile FILE SECONDS THREADS
// Each thread reads random blocks into GPU memory with cuFileRead, through the page cache. That is cuFile's
// compatibility mode.
#include <cufile.h>

#include "peer.cuh"

int main(int argc, char** argv) {
  require(argc == 4, "usage: cufile FILE SECONDS THREADS");
  int threads = atoi(argv[3]);
  uint32_t blocks;
  char* gpu;
  cuda(cudaMalloc(&gpu, threads << 16));
  bool works = !cuFileDriverOpen().err && !cuFileBufRegister(gpu, threads << 16, 0).err;
  // A descriptor each, as in pread.cu.
  std::vector<CUfileHandle_t> files(threads);
  for (auto& file : files) {
    CUfileDescr_t description{};
    description.type = CU_FILE_HANDLE_TYPE_OPAQUE_FD;
    description.handle.fd = open_file(argv[1], blocks);
    works = works && !cuFileHandleRegister(&file, &description).err;
  }
  if (!works) {
    fprintf(stderr, "cuFile does not take the file; it needs one on ext4 or XFS that udev knows\n");
    return 77;
  }
  Barrier ready(threads), finished(threads);
  print_reads(total_rate(threads, [&](int id) {
    cuda(cudaSetDevice(0));
    uint64_t state = id;
    uint32_t block = 0;
    ready.wait();
    double rate = rounds_per_second(atof(argv[2]), [&] {
      block = next_block(state, blocks);
      require(cuFileRead(files[id], gpu, BLOCK, block * BLOCK, id << 16) == ssize_t(BLOCK), "a read failed");
    });
    finished.wait();
    verify(gpu + (id << 16), {block});
    return rate;
  }));
}
