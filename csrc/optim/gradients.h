#pragma once

#include "multi_tensor/ops.h"

namespace apex::optim {

enum class Clipping : uint8_t {
  kNone,
  kTorch,  // by max / (norm + 1e-6)
  kLamb,   // by max / norm
};

// How a step reads its gradients. Unscaling and clipping become one factor, applied on the fly.
struct Gradients {
  Scalar unscale = 1.0;
  Scalar skip = 0.0;  // non-zero: change nothing
  Scalar norm = 0.0;  // of all gradients
  Scalar max_norm = 0.0;
  Clipping clipping = Clipping::kNone;
  bool skip_non_finite_norm = false;
  double* l2_norms = nullptr;  // of each unscaled gradient, where asked for
  double* max_norms = nullptr;
  float* skipped = nullptr;     // if given, receives 1 or 0
  int32_t* overflow = nullptr;  // if given, raised by a non-finite norm that the step measures

  [[nodiscard]] APEX_HD bool skips() const {
    return skip.get() != 0 || (skip_non_finite_norm && !is_finite(norm.get()));
  }

  [[nodiscard]] APEX_HD double clip_factor() const {
    if (clipping == Clipping::kNone) return 1;
    const double found = norm.get();
    const double limit = max_norm.get();
    if (clipping == Clipping::kTorch) return multi_tensor::clip_factor(found, limit);
    return found > limit ? limit / found : 1;
  }
};

}  // namespace apex::optim
