// Reductions over aligned runs of a warp's lanes. The whole warp calls, and each lane gets its
// run's result. CUB's give it to the first lane alone, and on part of a warp they check the member
// mask at every step, which costs more than the shuffle.
#pragma once

#include <array>

#include "core/launch.cuh"
#include "core/reduce.h"

namespace apex {

template <class Value>
__device__ __forceinline__ Value shuffle_xor(const Value& value, int distance) {
  auto words = bit_cast<std::array<uint32_t, sizeof(Value) / 4>>(value);
#pragma unroll
  for (uint32_t& word : words) word = __shfl_xor_sync(~0U, word, distance);
  return bit_cast<Value>(words);
}

template <int kLanes, class Value, class Combine = Sum>
__device__ __forceinline__ Value reduce_lanes(Value value, const Combine& combine = {}) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    value = combine(value, shuffle_xor(value, distance));
  return value;
}

// The same for runs of bit_ceil(lanes), up to a warp.
template <class Value, class Combine = Sum>
__device__ __forceinline__ Value reduce_lanes(int lanes, Value value, const Combine& combine = {}) {
  if (lanes >= kWarpSize) return reduce_lanes<kWarpSize>(value, combine);
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2)
    value = combine(value, shuffle_xor(value, distance));
  return value;
}

}  // namespace apex
