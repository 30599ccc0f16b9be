// Vector accesses: packs of up to 16 bytes in memory, arrays of float or double in registers.
#pragma once

#include <array>
#include <bit>
#include <tuple>

#include "type_shim.h"

namespace apex {

inline constexpr int kPackBytes = 16;

// The type that moves kBytes in one access.
template <size_t kBytes>
using Word = std::tuple_element_t<std::countr_zero(kBytes),
                                  std::tuple<uint8_t, uint16_t, uint32_t, uint64_t, uint4>>;

// Converts the kLanes elements at the start of `bits`.
template <class S, int kLanes, class T, class Bits>
__device__ __forceinline__ void unpack(const Bits& bits, T* values) {
  static_assert(sizeof(S) * kLanes <= sizeof(Bits));
  if constexpr (kLanes > 1 && (std::same_as<S, BFloat16> || std::same_as<S, Bits16>)) {
    uint32_t pairs[kLanes / 2];
    memcpy(pairs, &bits, sizeof(pairs));
#pragma unroll
    for (int i = 0; i < kLanes / 2; ++i) {
      values[2 * i] = __uint_as_float(pairs[i] << 16);
      values[2 * i + 1] = __uint_as_float(pairs[i] & 0xffff0000);
    }
  } else {
    S stored[kLanes];
    memcpy(stored, &bits, sizeof(stored));
#pragma unroll
    for (int i = 0; i < kLanes; ++i) values[i] = widen(stored[i]);
  }
}

template <class S, int kLanes, class T>
__device__ __forceinline__ auto pack(const T* values) {
  using Bits = Word<sizeof(S) * kLanes>;
  if constexpr (kLanes > 1 && sizeof(S) == 2) {
    // The two-element conversions issue at four times the rate of the single ones.
    uint32_t pairs[kLanes / 2];
#pragma unroll
    for (int i = 0; i < kLanes / 2; ++i) {
      const float low = values[2 * i];
      const float high = values[2 * i + 1];
      if constexpr (std::same_as<S, Half>) {
        pairs[i] = bit_cast<uint32_t>(__floats2half2_rn(low, high));
      } else if constexpr (std::same_as<S, BFloat16>) {
        pairs[i] = bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
      } else {
        pairs[i] = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
      }
    }
    return bit_cast<Bits>(pairs);
  } else {
    S stored[kLanes];
#pragma unroll
    for (int i = 0; i < kLanes; ++i) stored[i] = narrow<S>(values[i]);
    return bit_cast<Bits>(stored);
  }
}

// A pack whose elements are all `value`.
template <class S, class T>
__device__ __forceinline__ uint4 splat(T value) {
  T values[kPackBytes / sizeof(S)];
#pragma unroll
  for (T& lane : values) lane = value;
  return pack<S, kPackBytes / sizeof(S)>(values);
}

// `address` must be aligned to the kLanes elements.
template <int kLanes, class S, class T>
__device__ __forceinline__ void load_pack(const S* address, T* values) {
  const auto bits = *reinterpret_cast<const Word<sizeof(S) * kLanes>*>(address);
  unpack<S, kLanes>(bits, values);
}

template <int kLanes, class S, class T>
__device__ __forceinline__ void store_pack(S* address, const T* values) {
  *reinterpret_cast<Word<sizeof(S) * kLanes>*>(address) = pack<S, kLanes>(values);
}

}  // namespace apex
