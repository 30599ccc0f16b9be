// For each of a thread's kLanes columns, the best value so far and the turn in which it came.
#pragma once

#include "core/pack.cuh"
#include "reduce/argmax.h"

namespace apex::reduce {

inline constexpr int kMaxTurns = 1 << 16;
// A block leaves a partial result for each of its columns, so few blocks do best.
inline constexpr int kColumnResidentBlocks = 4;
inline constexpr int64_t kColumnBlocks = 128 * kColumnResidentBlocks;  // fills an H100 once

template <class S, int kLanes>
class Leaders {
 public:
  using T = MathOf<S>;

  __device__ explicit Leaders(const ArgMax<T>& op) : op_(op) {
#pragma unroll
    for (T& key : keys_) key = -kInfinity<T>;
  }

  __device__ void offer(const Word<kLanes * sizeof(S)>& bits, int turn) {
    T values[kLanes];
    unpack<S, kLanes>(bits, values);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if (beats(op_.key(values[i]), keys_[i])) {
        keys_[i] = op_.key(values[i]);
        turns_[i] = turn;
      }
    }
  }

  [[nodiscard]] __device__ T key(int lane) const { return keys_[lane]; }
  [[nodiscard]] __device__ int turn(int lane) const { return turns_[lane]; }

 private:
  const ArgMax<T>& op_;
  T keys_[kLanes];
  int turns_[kLanes] = {};
};

// The same on two 16-bit lanes at a time. Singly, they would keep the integer units too busy.
template <class S>
  requires(sizeof(S) == 2)
class Leaders<S, 8> {
 public:
  __device__ explicit Leaders(const ArgMax<float>& op) : signs_(op.sign < 0 ? 0x80008000 : 0) {
    const float lowest[] = {-kInfinity<float>, -kInfinity<float>};
#pragma unroll
    for (Two& keys : keys_) keys = bit_cast<Two>(pack<S, 2>(lowest));
  }

  __device__ void offer(const uint4& bits, int turn) {
    const auto words = bit_cast<std::array<uint32_t, 4>>(bits);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto keys = bit_cast<Two>(words[i] ^ signs_);
      const uint32_t beaten = __hgtu2_mask(keys, keys_[i]) & __heq2_mask(keys_[i], keys_[i]);
      keys_[i] = __hmax2_nan(keys_[i], keys);
      turns_[i] = (turn * 0x10001U & beaten) | (turns_[i] & ~beaten);
    }
  }

  [[nodiscard]] __device__ float key(int lane) const {
    return lane % 2 == 0 ? __low2float(keys_[lane / 2]) : __high2float(keys_[lane / 2]);
  }
  [[nodiscard]] __device__ int turn(int lane) const {
    return turns_[lane / 2] >> lane % 2 * 16 & 0xffff;
  }

 private:
  using Two = std::conditional_t<std::same_as<S, Half>, __half2, __nv_bfloat162>;

  uint32_t signs_;
  Two keys_[4];
  uint32_t turns_[4] = {};
};

}  // namespace apex::reduce
