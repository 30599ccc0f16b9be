// Packs at the ends of rows that lie off the 16-byte grid. `lanes` has a bit for each element of a
// pack that belongs to the row.
#pragma once

#include "core/pack.cuh"

namespace apex {

// How many elements into its pack this one lies.
template <class S>
__device__ __forceinline__ int skew_of(const S* element) {
  return reinterpret_cast<uintptr_t>(element) % kPackBytes / sizeof(S);
}

// The lanes from `begin` up to `end`, which may reach past the pack on either side.
template <class S>
__device__ __forceinline__ uint32_t lanes_between(int begin, int end) {
  return (1U << min(end, int{kPackBytes / sizeof(S)})) - (1U << max(begin, 0));
}

// Ones in the bytes of `lanes`' elements, over the pack's index-th 32 bits.
template <class S>
__device__ __forceinline__ uint32_t bytes_of_lanes(uint32_t lanes, int index) {
  constexpr int kSize = sizeof(S);
  static_assert(kSize >= 2);
  const int low = 4 * index / kSize;
  const int high = (4 * index + 2) / kSize;
  // The product has four lanes' bits at the tops of its bytes, which prmt can sign-extend.
  const uint32_t signs = (lanes >> (low & 4) & 0xf) * 0x10204080;
  uint32_t mask;
  asm("prmt.b32 %0, %1, 0, %2;"
      : "=r"(mask)
      : "r"(signs), "r"(0x8888 + low % 4 * 0x11 + high % 4 * 0x1100));
  return mask;
}

// Takes the elements outside `lanes` from `others`.
template <class S, class Bits>
__device__ __forceinline__ Bits keep_lanes(const Bits& bits, uint32_t lanes, const Bits& others) {
  using Words = std::array<uint32_t, sizeof(Bits) / 4>;
  auto words = bit_cast<Words>(bits);
#pragma unroll
  for (int i = 0; i < words.size(); ++i) {
    const uint32_t kept = bytes_of_lanes<S>(lanes, i);
    words[i] = (words[i] & kept) | (bit_cast<Words>(others)[i] & ~kept);
  }
  return bit_cast<Bits>(words);
}

// To global memory.
template <class S, class Bits>
__device__ __forceinline__ void store_lanes(S* address, const Bits& bits, uint32_t lanes) {
  constexpr int kLanes = sizeof(Bits) / sizeof(S);
  if (lanes == (1U << kLanes) - 1) {
    // Beside the other branch, nvcc 13.0 compiles an assignment to four stores of 32 bits.
    __stwb(reinterpret_cast<Bits*>(address), bits);
    return;
  }
  const auto elements = bit_cast<std::array<S, kLanes>>(bits);
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    if ((lanes >> i & 1) != 0) address[i] = elements[i];
  }
}

// Reads the index-th pack after an address that is aligned only to its elements, 8 bytes at a time.
// 8 aligned bytes that hold none of `lanes` are not touched.
template <class Bits, class S>
__device__ __forceinline__ Bits load_straddling(const S* address, int index, uint32_t lanes) {
  constexpr int kWords = sizeof(Bits) / 4;
  constexpr int kPerLoad = 8 / sizeof(S);
  const uint32_t excess_bytes = reinterpret_cast<uintptr_t>(address) & (8 - sizeof(S));
  const uint2* aligned =
      reinterpret_cast<const uint2*>(reinterpret_cast<const char*>(address) - excess_bytes) +
      index * (kWords / 2);
  const uint32_t wanted = lanes << excess_bytes / sizeof(S);
  uint32_t words[kWords + 2];
#pragma unroll
  for (int i = 0; i <= kWords / 2; ++i) {
    const bool needed = (wanted & ((1U << kPerLoad) - 1) << i * kPerLoad) != 0;
    const uint2 pair = needed ? aligned[i] : uint2{};
    words[2 * i] = pair.x;
    words[2 * i + 1] = pair.y;
  }
  // Selects and shifts, since registers cannot be indexed at run time.
  const auto word = [&](int i) { return excess_bytes >= 4 ? words[i + 1] : words[i]; };
  uint32_t result[kWords];
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    result[i] = sizeof(S) == 2 ? __funnelshift_r(word(i), word(i + 1), 8 * excess_bytes) : word(i);
  }
  return bit_cast<Bits>(result);
}

}  // namespace apex
