// For each of a thread's kLanes columns, the best value so far and the turn in which it came.
#pragma once

#include "reduce/paired_keys.cuh"

namespace apex::reduce {

inline constexpr int kMaxTurns = 1 << 16;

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

template <Paired S>
class Leaders<S, 8> {
 public:
  __device__ explicit Leaders(const ArgMax<float>& op)
      : op_(op), keys_(bit_cast<PackKeys<S>>(splat<S>(-kInfinity<float>))) {}

  __device__ void offer(const uint4& bits, int turn) {
    const PackKeys<S> keys = keys_of<S>(op_, bits);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t beaten = __hgtu2_mask(keys[i], keys_[i]) & __heq2_mask(keys_[i], keys_[i]);
      keys_[i] = __hmax2_nan(keys_[i], keys[i]);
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
  const ArgMax<float>& op_;
  PackKeys<S> keys_;
  uint32_t turns_[4] = {};
};

template <class Value, int kLanes>
struct alignas(std::min<int>(kLanes * sizeof(Value), kPackBytes)) Lanes {
  Value values[kLanes];
};

// Puts a thread's leaders in shared memory, with place_of(turn, lane). Stored one by one, up to
// eight threads' would meet in a bank.
template <class S, int kLanes, class T, class PlaceOf>
__device__ void share_leaders(const Leaders<S, kLanes>& leaders, T* keys, int* places, int thread,
                              PlaceOf place_of) {
  Lanes<T, kLanes> own_keys;
  Lanes<int, kLanes> own_places;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    own_keys.values[i] = leaders.key(i);
    own_places.values[i] = place_of(leaders.turn(i), i);
  }
  reinterpret_cast<Lanes<T, kLanes>*>(keys)[thread] = own_keys;
  reinterpret_cast<Lanes<int, kLanes>*>(places)[thread] = own_places;
}

// The same for a thread whose pack starts `skew` elements before its columns, so that its first
// lanes are those of the thread before it, if that is in the same row.
template <class S, int kLanes, class T, class PlaceOf>
__device__ void share_skewed_leaders(const Leaders<S, kLanes>& leaders, T* keys, int* places,
                                     int thread, int skew, bool starts_row, PlaceOf place_of) {
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    if (starts_row && i < skew) continue;
    keys[thread * kLanes + i - skew] = leaders.key(i);
    places[thread * kLanes + i - skew] = place_of(leaders.turn(i), i);
  }
}

// A block's leaders in shared memory, as `rows` of `width` columns, are folded in half until the
// first row has the best of each column.
template <class T>
__device__ void fold_leaders(const ArgMax<T>& op, T* keys, int* places, int rows, int width,
                             int thread) {
  for (; rows > 1; rows -= rows / 2) {
    __syncthreads();
    const int distance = (rows - rows / 2) * width;
#pragma unroll 1
    for (int i = thread; i < rows / 2 * width; i += blockDim.x * blockDim.y) {
      const auto best = op({places[i], keys[i]}, {places[i + distance], keys[i + distance]});
      keys[i] = best.key;
      places[i] = best.index;
    }
  }
  __syncthreads();
}

}  // namespace apex::reduce
