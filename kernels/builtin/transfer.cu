// The kernels behind the host library: its read, write, flush, trim and zeroing, and its test of new rings.
#include "forebay.cuh"

// Does one operation on a range, in chunks that end on multiples of `chunk` and spread over all blocks
// first. Leaves the first failure in `result`.
extern "C" __global__ void forebay_transfer(forebay::Client* client, forebay::u32 opcode, forebay::u32 nsid,
                                            forebay::u64 offset, forebay::u8* buffer, forebay::u64 len,
                                            forebay::u64 chunk, forebay::Status* result) {
  using forebay::u64;
  u64 end = offset + len, threads = u64(gridDim.x) * blockDim.x, mine = u64(threadIdx.x) * gridDim.x + blockIdx.x;
  forebay::Status status = opcode == forebay::FLUSH ? forebay::flush(client, nsid) : forebay::OK;
  forebay::u16 control = opcode == forebay::WRITE_ZEROES ? forebay::DEALLOCATE : 0;
  for (u64 round = offset / chunk * chunk; round < end && status == forebay::OK; round += threads * chunk) {
    u64 from = round + mine * chunk, to = from + chunk;
    from = from < offset ? offset : from < end ? from : end;
    to = to < end ? to : end;
    // Lanes past the end call too, with nothing to move, and so help the others copy.
    status = opcode == forebay::TRIM
                 ? forebay::trim(client, nsid, from, to - from)
                 : forebay::detail::call(client, opcode, nsid, from, buffer + (from - offset), to - from, control);
  }
  if (status != forebay::OK) atomicCAS(result, forebay::OK, status);
}

// One round trip through a ring that needs no volume: the service answers INVALID_NAMESPACE.
extern "C" __global__ void forebay_ping(forebay::Client* client, forebay::Status* result) {
  forebay::detail::Job job{};
  job.pending = true;
  *result = forebay::detail::run(client, forebay::detail::Group(client), job);
}
