// Keeps a thread's next few rows in flight without spending registers on them.
#pragma once

#include "core/async_copy.cuh"
#include "core/launch.cuh"
#include "norm/fragment.cuh"

namespace apex::norm {

__device__ __forceinline__ int block_threads() { return blockDim.x * blockDim.y; }
__device__ __forceinline__ int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }

// A matrix's rows, from the fragment's first one upwards, on their way through kStages buffers in
// shared memory. A thread reads only what it copied itself, so no barrier is needed.
//
// The cursors move a step at a time and slots lie at constant offsets: the loop around this is
// short of registers, and the compiler would otherwise work each address out anew for every row.
template <class F, class S, int kStages>
class Stream {
 public:
  // Takes its memory at `shared_offset`, and advances that. Wider streams must come first.
  __device__ Stream(const F& fragment, const Matrix& matrix, int& shared_offset)
      : fragment_(fragment),
        matrix_(matrix),
        next_(fragment.template address<S>(matrix, fragment.first_row)),
        slot_(shared_offset + thread_in_block() / kWarpSize * kWarpBytes +
              thread_in_block() % kWarpSize * kSlotBytes) {
    shared_offset += block_threads() / kWarpSize * kWarpBytes;
  }

  // Starts to copy the next row, if it `exists`, over the oldest, and turns to the one after that.
  __device__ void refill(bool exists, int row_step) {
#pragma unroll
    for (int p = 0; p < F::kPacks; ++p) {
      if (exists && fragment_.holds(p)) copy_async<kSlotBytes>(slot(p), next_ + F::pack_offset(p));
    }
    next_ -= row_step * matrix_.stride;
    slot_ ^= (kStages - 1) * kRunBytes;
  }

  // Brings the next row as far as the L2 cache.
  __device__ void prefetch() const {
    fragment_.for_each_held([&](int p) { prefetch_to_l2(next_ + F::pack_offset(p)); });
  }

  // The oldest row; zero outside it.
  __device__ void read(typename F::T (&values)[F::kSize]) const {
#pragma unroll
    for (int p = 0; p < F::kPacks; ++p) {
      const auto bits = fragment_.template trim<S>(p, fragment_.fetch(p, slot(p)));
      unpack<S, F::kLanes>(bits, &values[p * F::kLanes]);
    }
  }

 private:
  static_assert(kStages <= 2);
  static constexpr int kSlotBytes = F::kLanes * sizeof(S);
  // A warp's slots are [packs][stages][lanes], so that one bit of an offset tells the stage.
  static constexpr int kRunBytes = kWarpSize * kSlotBytes;
  static constexpr int kWarpBytes = F::kPacks * kStages * kRunBytes;

  __device__ S* slot(int p) const {
    return reinterpret_cast<S*>(dynamic_shared<char>() + slot_ + p * kStages * kRunBytes);
  }

  const F& fragment_;
  const Matrix& matrix_;
  const S* next_;
  int slot_;
};

}  // namespace apex::norm
