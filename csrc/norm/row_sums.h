// The sums over a row that the two passes need, however threads or lanes are laid over it.
#pragma once

#include "norm/norm.h"

namespace apex::norm {

template <class T>
struct alignas(2 * sizeof(T)) Pair {
  T first;
  T second;

  APEX_HD Pair operator+(const Pair& other) const {
    return {first + other.first, second + other.second};
  }
};

// A warp's teams take the same branch, since they shuffle together. Teams of several warps have
// their block to themselves, so its barriers stay in step.
APEX_HD bool holds_for_all(bool condition) {
#ifdef __CUDA_ARCH__
  return __all_sync(~0U, condition);
#else
  return condition;
#endif
}

// The mean, and the sum of squares about it. One pass gives both, unless the mean is so large that
// subtracting it would cost more than two bits; then a second one centres.
//
// power_sums(has_pivot, pivot) gives the sums of x - pivot and of its square.
APEX_CALLS_BACK
template <class T, class PowerSums>
APEX_HD Pair<T> find_moments(bool centered, T per_element, PowerSums power_sums) {
  const auto moments_about = [&](T pivot, const Pair<T>& sums) {
    const T offset = sums.first * per_element;
    return Pair<T>{pivot + offset, sums.second - offset * sums.first};
  };
  const Pair<T> raw = power_sums(std::false_type{}, T{0});
  if (!centered) return {0, raw.second};
  Pair<T> moments = moments_about(0, raw);
  const bool accurate = is_finite(raw.second) && raw.second <= 4 * moments.second;
  if (!holds_for_all(accurate)) [[unlikely]] {
    const Pair<T> sums = power_sums(std::true_type{}, moments.first);
    if (!accurate) moments = moments_about(moments.first, sums);
    moments.second = max_or_nan<T>(moments.second, 0);
  }
  return moments;
}

// The mean and rstd that the forward pass recorded.
template <class T>
APEX_HD Pair<T> statistics_of(const Backward& problem, int64_t row) {
  return {problem.mean != nullptr ? static_cast<const T*>(problem.mean)[row] : 0,
          static_cast<const T*>(problem.rstd)[row]};
}

// Adds an element of dy to the sums of its column, and scales it to h. Returns its terms of the
// row's sums, h and h * normalized.
template <class T>
APEX_HD Pair<T> take_gradient(T normalized, T scale, T& h, T& dweight, T& dbias) {
  dweight += h * normalized;
  dbias += h;
  h *= scale;
  return {h, h * normalized};
}

// The same for a thread's part of a row. dy is zero outside the row, so nothing there reaches a
// sum.
template <class T, int kSize>
APEX_HD Pair<T> take_gradient(const T (&normalized)[kSize], const T (&scale)[kSize], T (&h)[kSize],
                              T (&dweight)[kSize], T (&dbias)[kSize]) {
  Pair<T> chains[2] = {};
  for (int i = 0; i < kSize; ++i)
    chains[i % 2] =
        chains[i % 2] + take_gradient(normalized[i], scale[i], h[i], dweight[i], dbias[i]);
  return chains[0] + chains[1];
}

}  // namespace apex::norm
