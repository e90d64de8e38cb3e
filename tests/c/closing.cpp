// Writes to the volume `v` of the tenant `t` from a kernel, and ends the client as its arguments say.
#include <cstdio>
#include <string>

#include <forebay.cuh>
#include <forebay.h>

int main(int, char** argv) {
  forebay_options options = FOREBAY_OPTIONS_INIT;
  options.gpu = FOREBAY_CPU_LANES;
  forebay_client* client;
  forebay_volume volume;
  void *buffer, *kernel_client;
  if (forebay_attach(nullptr, "t", &options, &client) || forebay_volume_find(client, "v", &volume) ||
      forebay_buffer_alloc(client, 8, &buffer) || forebay_kernel_client(client, &kernel_client))
    return 2;
  forebay::Status status = forebay::BUSY;
  forebay::cpu::launch({}, {}, [&] { status = forebay::write((forebay::Client*)kernel_client, volume.nsid, 0, buffer, 8); });
  if (status != forebay::OK) return 2;

  if (std::string(argv[2]) == "aborted") forebay_abort(client);
  if (std::string(argv[1]) == "detach") return forebay_detach(client), 0;
  int result = forebay_close(client);
  std::printf("%d %s\n", result, result ? forebay_last_error() : "");
}
