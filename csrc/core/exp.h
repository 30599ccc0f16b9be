// e^x in forms that vectorise on the CPU, where std::exp is a call per element.
#pragma once

#include <numbers>

#include "core/portable.h"

namespace apex {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

// Within 2 ulps.
APEX_HD float exponential(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  // x = n ln 2 + r. Adding kRounder leaves n in the low bits; n times kLn2High is exact.
  constexpr float kRounder = 0x1.8p23F;
  constexpr float kLn2High = 0x1.62e4p-1F;  // NOLINT(modernize-use-std-numbers)
  constexpr float kLn2Low = 0x1.7f7d1cp-20F;
  x = x < -104 ? -104 : (x > 89 ? 89 : x);
  const float shifted = x * kLog2E + kRounder;
  const float n = shifted - kRounder;
  const float r = x - n * kLn2High - n * kLn2Low;
  float series = 1.F / 5040;
  series = (((series * r + 1.F / 720) * r + 1.F / 120) * r + 1.F / 24) * r + 1.F / 6;
  series = ((series * r + 0.5F) * r + 1) * r + 1;
  // 2^n in two factors, so that results at either end of the range come out right.
  const uint32_t biased = bit_cast<uint32_t>(shifted) - bit_cast<uint32_t>(kRounder) + 2 * 127;
  return series * bit_cast<float>(biased / 2 << 23) * bit_cast<float>((biased - biased / 2) << 23);
#endif
}

APEX_HD double exponential(double x) { return std::exp(x); }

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

APEX_HD double softmax_exponential(double x) { return std::exp(x); }

}  // namespace apex
