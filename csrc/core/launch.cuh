// Every kernel starts through launch(), and calls await_prior_kernels() before it touches global
// memory. On Hopper and later that lets its launch overlap the tail of the kernel before it.
#pragma once

#include <cub/util_device.cuh>
#include <stdexcept>
#include <string>
#include <utility>

#include "core/backend.h"

namespace apex {

namespace cub = CUB_NS_QUALIFIER;

inline constexpr int kWarpSize = 32;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or PyTorch's next launch would report it again
  std::string message = std::string("apex: CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    message += ". Rebuild apex-fused with this GPU visible, or named in TORCH_CUDA_ARCH_LIST";
  }
  throw std::runtime_error(message);
}

// Of the current device.
inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

// Asks about the code that the current device will run, which may be older than the device.
inline bool runs_hopper_code() {
  int ptx_version = 0;
  check(cub::PtxVersion(ptx_version));
  return ptx_version >= 900;
}

__device__ __forceinline__ void await_prior_kernels() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// The one access that is safe before await_prior_kernels(): the L2 cache is coherent.
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Of the whole packs in the range, on Hopper and later. One thread calls it for all.
__device__ __forceinline__ void prefetch_range([[maybe_unused]] const void* address,
                                               [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  const int head = -reinterpret_cast<uintptr_t>(address) % 16;
  if (bytes - head < 16) return;
  asm volatile(
      "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(static_cast<const char*>(address) + head),
      "r"((bytes - head) & ~15));
#endif
}

template <class T>
__device__ __forceinline__ T* dynamic_shared() {
  // Copies into memory that is off the cache lines' grid fetch their sectors twice.
  extern __shared__ __align__(128) uint4 shared_memory[];
  return reinterpret_cast<T*>(shared_memory);
}

inline unsigned block_count(int64_t blocks) {
  if (!std::in_range<int>(blocks))
    throw std::length_error("apex: too many elements for one launch");
  return static_cast<unsigned>(blocks);
}

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
  unsigned cluster_size = 1;  // along x
  bool overlaps = true;       // with the tail of the kernel before it
};

class LaunchConfig {
 public:
  LaunchConfig(const Grid& grid, cudaStream_t stream)
      : config_{grid.blocks, grid.threads, grid.shared_bytes, stream, attributes_, 0} {
    if (grid.overlaps && runs_hopper_code()) {
      add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
    }
    if (grid.cluster_size > 1) {
      add(cudaLaunchAttributeClusterDimension).clusterDim = {grid.cluster_size, 1, 1};
    }
  }
  LaunchConfig(const LaunchConfig&) = delete;

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    cudaLaunchAttribute& attribute = attributes_[config_.numAttrs++];
    attribute.id = id;
    return attribute.val;
  }

  cudaLaunchAttribute attributes_[2];
  cudaLaunchConfig_t config_;
};

// Kernels take one struct, which goes to the driver without a copy of ours.
template <class Arguments>
void launch(const Cuda& cuda, void (*kernel)(Arguments), const Grid& grid,
            const Arguments& arguments) {
  void* pointers[] = {const_cast<Arguments*>(&arguments)};
  check(cudaLaunchKernelExC(LaunchConfig(grid, cuda.stream).get(),
                            reinterpret_cast<const void*>(kernel), pointers));
}

}  // namespace apex
