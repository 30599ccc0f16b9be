// Gives each tensor an allocation of its own, so that compute-sanitizer knows its bounds. Kernels
// read the whole aligned 16 bytes in which a tensor ends, so those are included and initialised.
#include <cuda_runtime.h>

extern "C" void* allocate(size_t size, int /*device*/, cudaStream_t stream) {
  const size_t padding = -size % 16;
  char* memory = nullptr;
  if (cudaMalloc(&memory, size + padding) != cudaSuccess) return nullptr;
  if (padding > 0) cudaMemsetAsync(memory + size, 0xff, padding, stream);
  return memory;
}

extern "C" void release(void* memory, size_t /*size*/, int /*device*/, cudaStream_t /*stream*/) {
  cudaFree(memory);
}
