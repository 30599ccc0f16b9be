// Lets an op on single tensors read its inputs where they lie, whatever their strides. What it
// writes is dense, and its elements are numbered in that order.
#pragma once

#include "core/divisor.h"
#include "multi_tensor/apply.h"

namespace apex::multi_tensor {

// An element's offset is its index times the innermost stride, plus a jump for each line, each
// plane, and so on, that lies before it. Offsets fit 32 bits, so the terms may wrap around.
template <int N>
struct Strides {
  static constexpr int kMaxLevels = 4;

  struct Level {
    Divisor elements;  // in a line, a plane, ...
    uint32_t jumps[N];
  };

  // Calls add(distances, count_of) for each term, which is count_of(index) * distances[operand].
  APEX_CALLS_BACK
  template <class Add>
  APEX_HD void for_each_term(Add add) const {
    add(steps, [](uint32_t index) { return index; });
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int i = 0; i < depth; ++i) {
      add(levels[i].jumps,
          [by = levels[i].elements](uint32_t index) { return by.quotient(index); });
    }
  }

  uint32_t line_length;
  uint32_t steps[N];
  int depth;
  Level levels[kMaxLevels];
};

template <class Op>
struct Strided : Op {
  static constexpr bool kStrided = true;
  static constexpr int kElements = std::min(Op::kElements, 16);
  static constexpr int kMaxRows = 1;
  using FastTypes = Signatures<>;

  Strides<Op::kOperands> strides;
};

}  // namespace apex::multi_tensor
