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
using Word = std::tuple_element_t<std::countr_zero(kBytes) - 1,
                                  std::tuple<uint16_t, uint32_t, uint64_t, uint4>>;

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

// Reads the index-th pack after an address that need not be aligned, from the two packs around it.
// `wanted` has a bit per element; an aligned pack that holds none of those is not touched.
template <class Bits, class S>
__device__ __forceinline__ Bits load_straddling(const S* address, int index, uint32_t wanted) {
  constexpr int kWords = sizeof(Bits) / 4;
  const uint32_t excess = reinterpret_cast<uintptr_t>(address) % sizeof(Bits);
  const auto* aligned =
      reinterpret_cast<const Bits*>(reinterpret_cast<const char*>(address) - excess) + index;
  const uint32_t in_first = (sizeof(Bits) - excess) / sizeof(S);
  const Bits both[2] = {wanted % (1U << in_first) != 0 ? aligned[0] : Bits{},
                        wanted >> in_first != 0 ? aligned[1] : Bits{}};
  auto words = bit_cast<std::array<uint32_t, 2 * kWords>>(both);
  // A barrel shifter, since registers cannot be indexed at run time.
#pragma unroll
  for (int distance = kWords / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (int i = 0; i < kWords + distance; ++i) {
      words[i] = (excess & 4 * distance) != 0 ? words[i + distance] : words[i];
    }
  }
  uint32_t result[kWords];
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    result[i] = sizeof(S) >= 4 ? words[i] : __funnelshift_r(words[i], words[i + 1], 8 * excess);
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
