// argmax on two 16-bit lanes at a time. Singly, they would keep the integer units too busy.
#pragma once

#include "reduce/argmax.h"
#include "reduce/pack_run.cuh"

namespace apex::reduce {

template <class S>
concept Paired = sizeof(S) == 2;

template <Paired S>
using KeyPair = std::conditional_t<std::same_as<S, Half>, __half2, __nv_bfloat162>;

template <Paired S>
using PackKeys = std::array<KeyPair<S>, kPackBytes / 4>;

template <Paired S>
__device__ PackKeys<S> keys_of(const ArgMax<float>& op, const uint4& bits) {
  const uint32_t signs = op.sign < 0 ? 0x80008000 : 0;
  return bit_cast<PackKeys<S>>(
      uint4{bits.x ^ signs, bits.y ^ signs, bits.z ^ signs, bits.w ^ signs});
}

template <Paired S>
__device__ KeyPair<S> peak_in_both(const PackKeys<S>& keys) {
  const auto peaks = __hmax2_nan(__hmax2_nan(keys[0], keys[1]), __hmax2_nan(keys[2], keys[3]));
  return __hmax2_nan(peaks, __lowhigh2highlow(peaks));
}

template <Paired S>
__device__ float peak_key(const ArgMax<float>& op, const PackRun<S>& run) {
  return __low2float(peak_in_both<S>(keys_of<S>(op, run.bits)));
}

// The peak is wanted as a pair, which the compiler still has from peak_key().
template <Paired S>
__device__ int first_lane_at(const ArgMax<float>& op, const PackRun<S>& run, float /*peak*/) {
  const PackKeys<S> keys = keys_of<S>(op, run.bits);
  const KeyPair<S> peak = peak_in_both<S>(keys);
  uint32_t found = 0;  // a bit for each lane: even ones in the low half, odd ones in the high
#pragma unroll
  for (int i = 0; i < keys.size(); ++i)
    found |= (__heq2_mask(keys[i], peak) | __hneu2_mask(keys[i], keys[i])) & 0x20001U << 2 * i;
  return __ffs(found | found >> 16) - 1;
}

}  // namespace apex::reduce
