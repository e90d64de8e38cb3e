// Each thread fetches one row of a table that is too large for GPU memory, and sums it while the next
// one is on its way. The host never sees which rows are wanted.
#include "forebay.cuh"

constexpr unsigned ROW_FLOATS = 128, ROW_BYTES = ROW_FLOATS * sizeof(float);

// `scratch` is a registered buffer of two rows for each thread. A row that cannot be read leaves its
// status in `failure`.
extern "C" __global__ void sum_rows(forebay::Client* client, unsigned nsid, const unsigned* rows, unsigned count,
                                    float* scratch, float* sums, forebay::Status* failure) {
  unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  float *row = scratch + 2 * ROW_FLOATS * thread, *next_row = row + ROW_FLOATS;
  bool fetched = false;
  for (unsigned at = thread; at < count; at += threads) {
    forebay::Status status = forebay::OK;
    if (!fetched) status = forebay::read(client, nsid, 1ull * rows[at] * ROW_BYTES, row, ROW_BYTES);
    if (status != forebay::OK) *failure = status;

    forebay::Ticket ticket;
    bool started = false;
    if (at + threads < count) {
      auto command = forebay::prepare(client, forebay::READ, nsid, 1ull * rows[at + threads] * ROW_BYTES, next_row, ROW_BYTES);
      started = forebay::submit(client, command, ticket) == forebay::OK;
    }
    float sum = 0;
    for (unsigned i = 0; i < ROW_FLOATS; i++) sum += row[i];
    sums[at] = sum;

    // If there was no free slot, or the read failed, the next round makes a blocking call.
    fetched = forebay::wait(client, ticket) == forebay::OK && started;
    float* done = row;
    row = next_row, next_row = done;
  }
}
