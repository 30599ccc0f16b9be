// The run of rows.h that one pack in registers holds.
#pragma once

#include "reduce/split.cuh"

namespace apex::reduce {

template <class S>
struct PackRun {
  using T = MathOf<S>;
  static constexpr int kLanes = Slice<S>::kLanes;

  [[nodiscard]] __device__ PackRun padded(T filler) const {
    PackRun result{bits, first, Slice<S>::kAllLanes};
    if (lanes != result.lanes) result.bits = keep_lanes<S>(bits, lanes, splat<S>(filler));
    return result;
  }

  template <class Result, class Combine, class Term>
  __device__ Result fold(Result total, Combine combine, Term term) const {
    T values[kLanes];
    unpack<S, kLanes>(bits, values);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if ((lanes >> i & 1) != 0) total = combine(total, term(values[i], i));
    }
    return total;
  }

  uint4 bits;
  int64_t first;
  uint32_t lanes;
};

}  // namespace apex::reduce
