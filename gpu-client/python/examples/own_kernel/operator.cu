// The kernel as an operator of PyTorch. nvcc builds it for a GPU, and operator_cpu.cpp for CPU lanes.
#include <ATen/core/Tensor.h>
#include <torch/library.h>
#ifdef __CUDACC__
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#endif

#include "count_lines.cu"

// `pages` has the shape [blocks, threads, 4096].
static void launch(int64_t address, int64_t nsid, const at::Tensor& key, int64_t size, at::Tensor pages, at::Tensor results) {
  auto* client = reinterpret_cast<forebay::Client*>(address);
  auto* key_bytes = static_cast<const char*>(key.const_data_ptr());
  auto* scratch = static_cast<char*>(pages.data_ptr());
  auto* sums = static_cast<forebay::u64*>(results.data_ptr());
  unsigned blocks = pages.size(0), threads = pages.size(1), key_len = key.numel();
#ifdef __CUDACC__
  c10::cuda::CUDAGuard device(pages.device());
  count_lines<<<blocks, threads, 0, c10::cuda::getCurrentCUDAStream()>>>(client, nsid, key_bytes, key_len, size, scratch, sums);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
#else
  auto lane = [=] { count_lines(client, nsid, key_bytes, key_len, size, scratch, sums); };
  TORCH_CHECK(forebay::cpu::launch(dim3{blocks}, dim3{threads}, lane), "cannot start the lanes' threads");
#endif
}

TORCH_LIBRARY(lines, library) {
  library.def("count(int client, int nsid, Tensor key, int size, Tensor(a!) pages, Tensor(b!) results) -> ()", launch);
}
