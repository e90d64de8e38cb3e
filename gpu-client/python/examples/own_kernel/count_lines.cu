// Counts the lines of a stored file. Each thread reads every so many pages of it.
#include "forebay.cuh"

// `pages` is registered, and has 4 KiB for each thread. `results` gets the count, and the status of a read that failed.
extern "C" __global__ void count_lines(forebay::Client* client, unsigned nsid, const char* key_bytes, unsigned key_len,
                                       forebay::u64 size, char* pages, forebay::u64* results) {
  using forebay::u64;
  forebay::Key key = forebay::make_key(key_bytes, key_len);
  u64 thread = blockIdx.x * blockDim.x + threadIdx.x, stride = 4096ull * gridDim.x * blockDim.x, lines = 0;
  char* page = pages + 4096 * thread;
  for (u64 offset = 4096 * thread; offset < size; offset += stride) {
    u64 len = size - offset < 4096 ? size - offset : 4096;
    if (forebay::Status status = forebay::retrieve(client, nsid, key, offset, page, len)) {
      results[1] = status;
      break;
    }
    while (len > 0) lines += page[--len] == '\n';
  }
  atomicAdd(results, lines);
}
