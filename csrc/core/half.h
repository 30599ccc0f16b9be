// Narrow storage types and their conversions. The host forms are branch-free, so that loops over
// them vectorise, and give the same bits as the GPU's instructions for everything but NaN payloads.
#pragma once

#include "core/portable.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace apex {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// Sixteen opaque bits. They travel in the upper half of a float and are never rounded.
struct Bits16 {
  uint16_t bits;
};

// Eight opaque bits, which travel in the lowest byte of a float.
struct Bits8 {
  uint8_t bits;
};

APEX_HD float widen(Bits8 value) { return bit_cast<float>(uint32_t{value.bits}); }
APEX_HD float widen(float value) { return value; }
APEX_HD double widen(double value) { return value; }
APEX_HD float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }
APEX_HD float widen(Bits16 value) { return widen(BFloat16{value.bits}); }

APEX_HD float widen(Half value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const int32_t magnitude = value.bits & 0x7fff;
  const int32_t exponent_shift = magnitude >= 0x7c00 ? 224 << 23 : 112 << 23;
  const auto normal = static_cast<uint32_t>((magnitude << 13) + exponent_shift);
  const auto subnormal = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  const uint32_t sign = (value.bits & 0x8000U) << 16;
  return bit_cast<float>(sign | (magnitude < 0x400 ? subnormal : normal));
#endif
}

APEX_HD Half to_half(float value) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(value))};
#else
  const auto bits = bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffff;
  const uint32_t normal = (magnitude - (112 << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // The ulp of 0.5 is fp16's smallest subnormal, so this addition does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(std::abs(value) + 0.5F) - 0x3f000000;
  const uint32_t saturated = normal < 0x7c00 ? normal : 0x7c00;
  const uint32_t number = magnitude < 0x38800000 ? subnormal : saturated;
  const uint32_t result = magnitude > 0x7f800000 ? 0x7e00 : number;
  return {static_cast<uint16_t>(result | ((bits >> 16) & 0x8000))};
#endif
}

// The result is the upper half.
APEX_HD uint32_t round_to_bfloat16(float value) {
  const auto bits = bit_cast<uint32_t>(value);
  return value != value ? 0x7fc00000 : bits + 0x7fff + ((bits >> 16) & 1);
}

APEX_HD BFloat16 to_bfloat16(float value) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
  return {static_cast<uint16_t>(round_to_bfloat16(value) >> 16)};
#endif
}

// Rounds to nearest, ties to even.
template <class Storage, std::floating_point T>
APEX_HD Storage narrow(T value) {
  if constexpr (std::same_as<Storage, Half>) {
    return to_half(static_cast<float>(value));
  } else if constexpr (std::same_as<Storage, BFloat16>) {
    return to_bfloat16(static_cast<float>(value));
  } else if constexpr (std::same_as<Storage, Bits16>) {
    return {static_cast<uint16_t>(bit_cast<uint32_t>(static_cast<float>(value)) >> 16)};
  } else if constexpr (std::same_as<Storage, Bits8>) {
    return {static_cast<uint8_t>(bit_cast<uint32_t>(value))};
  } else {
    return static_cast<Storage>(value);
  }
}

}  // namespace apex
