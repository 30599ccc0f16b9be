// Keeps a thread's next few rows in flight without spending registers on them.
#pragma once

#include "norm/fragment.cuh"

namespace apex::norm {

template <int kBytes>
__device__ __forceinline__ void copy_async(void* shared, const void* global) {
  const auto target = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(global) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(target), "l"(global), "n"(kBytes)
                 : "memory");
  }
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most `pending` committed groups are unfinished. The count must be an immediate.
template <int kMost = kMaxStages - 1>
__device__ __forceinline__ void await_copies(int pending) {
  if constexpr (kMost > 0) {
    if (pending < kMost) return await_copies<kMost - 1>(pending);
  }
  asm volatile("cp.async.wait_group %0;" ::"n"(kMost) : "memory");
}

template <class T>
__device__ __forceinline__ T* dynamic_shared() {
  extern __shared__ uint4 shared_memory[];
  return reinterpret_cast<T*>(shared_memory);
}

// One matrix's ring of stages in shared memory. A thread reads only what it copied itself, so the
// ring needs no barrier.
template <class F, class S>
class Ring {
 public:
  // Takes its memory from `shared`, and advances that.
  __device__ Ring(const F& fragment, const Matrix& matrix, int stages, char*& shared)
      : fragment_(fragment),
        matrix_(matrix),
        slots_(reinterpret_cast<S*>(shared) + (threadIdx.y * blockDim.x + threadIdx.x) * F::kLanes) {
    shared += stages * threads() * F::kSize * sizeof(S);
  }

  __device__ void fetch(int stage, int64_t row) const {
    const S* first = fragment_.template address<S>(matrix_, row);
#pragma unroll
    for (int p = 0; p < F::kPacks; ++p) {
      if (fragment_.touches_row(p)) {
        copy_async<F::kLanes * sizeof(S)>(slot(stage, p), first + F::pack_offset(p));
      }
    }
  }

  __device__ void read(int stage, typename F::Values& values) const {
#pragma unroll
    for (int p = 0; p < F::kPacks; ++p) load_pack<F::kLanes>(slot(stage, p), &values[p * F::kLanes]);
    fragment_.mask(values);
  }

 private:
  __device__ static int threads() { return blockDim.x * blockDim.y; }
  __device__ S* slot(int stage, int p) const {
    return slots_ + (stage * F::kPacks + p) * threads() * F::kLanes;
  }

  const F& fragment_;
  const Matrix& matrix_;
  S* const slots_;
};

}  // namespace apex::norm
