// e^x in forms that vectorise on the CPU, where std::exp is a call per element.
#pragma once

#include <numbers>

#include "core/portable.h"

namespace apex {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

// x = n ln 2 + r, where e^r is a short series. n times kLn2High is exact.
template <class T>
struct ExpConstants;

// NOLINTBEGIN(modernize-use-std-numbers)
template <>
struct ExpConstants<float> {
  using Bits = uint32_t;
  static constexpr float kLeast = -104, kGreatest = 89;
  static constexpr float kLn2High = 0x1.62e4p-1F, kLn2Low = 0x1.7f7d1cp-20F;
  static constexpr int kDegree = 7;
};

template <>
struct ExpConstants<double> {
  using Bits = uint64_t;
  static constexpr double kLeast = -746, kGreatest = 710;
  static constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;
  static constexpr int kDegree = 13;
};
// NOLINTEND(modernize-use-std-numbers)

// The terms of e^r from r^kPower on, divided by that power.
template <int kPower, int64_t kFactorial, class T>
T exp_series(T r) {
  constexpr T kCoefficient = 1.0 / kFactorial;
  if constexpr (kPower == ExpConstants<T>::kDegree) {
    return kCoefficient;
  } else {
    return exp_series<kPower + 1, kFactorial*(kPower + 1)>(r) * r + kCoefficient;
  }
}

// Within 2 ulps.
template <std::floating_point T>
APEX_HD T exponential(T x) {
#ifdef __CUDA_ARCH__
  return std::exp(x);
#else
  using C = ExpConstants<T>;
  using Bits = typename C::Bits;
  constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
  constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  constexpr T kRounder = Bits{3} << (kMantissa - 1);  // adding it leaves n in the low bits
  x = x < C::kLeast ? C::kLeast : (x > C::kGreatest ? C::kGreatest : x);
  const T shifted = x * std::numbers::log2e_v<T> + kRounder;
  const T n = shifted - kRounder;
  const T series = exp_series<0, 1>(x - n * C::kLn2High - n * C::kLn2Low);
  // 2^n in two factors, so that results at either end of the range come out right.
  const Bits biased = bit_cast<Bits>(shifted) - bit_cast<Bits>(kRounder) + Bits{2} * kBias;
  return series * bit_cast<T>(biased / 2 << kMantissa) *
         bit_cast<T>((biased - biased / 2) << kMantissa);
#endif
}

// For x <= 0. Subnormal results become zero, and the error is about 2 + |x| ulps, which is what
// the subtraction that formed x has cost already.
APEX_HD float softmax_exponential(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * kLog2E));
  return result;
#else
  constexpr float kLeast = -87;
  return (x < kLeast ? 0.F : 1.F) * exponential(x < kLeast ? kLeast : x);
#endif
}

APEX_HD double softmax_exponential(double x) {
  constexpr double kLeast = -708;
  return (x < kLeast ? 0. : 1.) * exponential(x < kLeast ? kLeast : x);
}

}  // namespace apex
