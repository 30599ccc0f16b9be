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

// Reads the index-th pack after an address that is aligned only to its elements, 8 bytes at a time.
// `wanted` has a bit per element; 8 aligned bytes that hold none of those are not touched.
template <class Bits, class S>
__device__ __forceinline__ Bits load_straddling(const S* address, int index, uint32_t wanted) {
  constexpr int kWords = sizeof(Bits) / 4;
  constexpr int kPerLoad = 8 / sizeof(S);
  const uint32_t excess = reinterpret_cast<uintptr_t>(address) / sizeof(S) % kPerLoad;
  const uint2* aligned = reinterpret_cast<const uint2*>(address - excess) + index * (kWords / 2);
  uint32_t words[kWords + 2];
#pragma unroll
  for (int i = 0; i <= kWords / 2; ++i) {
    const bool needed = (wanted << excess & ((1U << kPerLoad) - 1) << i * kPerLoad) != 0;
    const uint2 pair = needed ? aligned[i] : uint2{};
    words[2 * i] = pair.x;
    words[2 * i + 1] = pair.y;
  }
  // Selects and shifts, since registers cannot be indexed at run time.
  const uint32_t bits = 8 * sizeof(S) * excess;
  const auto word = [&](int i) { return bits >= 32 ? words[i + 1] : words[i]; };
  uint32_t result[kWords];
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    result[i] = sizeof(S) == 2 ? __funnelshift_r(word(i), word(i + 1), bits) : word(i);
  }
  return bit_cast<Bits>(result);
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
