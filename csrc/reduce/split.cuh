// How GPU threads share out the rows of a matrix, in aligned 16-byte packs at any row length.
#pragma once

#include <algorithm>
#include <cub/block/block_reduce.cuh>

#include "core/lanes.cuh"
#include "core/partial_pack.cuh"
#include "reduce/rows.h"

namespace apex::reduce {

inline constexpr int kWarpShift = 5;
inline constexpr int kBlockShift = 8;
inline constexpr int kBlockThreads = 1 << kBlockShift;
inline constexpr int kBatch = 4;  // packs that a thread has in flight

inline int ceil_log2(int64_t value) {
  return std::bit_width<uint64_t>(std::max<int64_t>(value, 1) - 1);
}

// A team of threads takes one slice of one row.
struct Split {
  int team_shift;
  unsigned slices = 1;
  int slice_packs = 0;

  [[nodiscard]] __host__ __device__ int team_size() const { return 1 << team_shift; }

  // A whole block starts on a cache line, so that its warps share none.
  [[nodiscard]] __host__ __device__ int alignment() const {
    return team_shift == kBlockShift ? 128 : kPackBytes;
  }

  // The most packs that a row can touch.
  [[nodiscard]] int64_t packs(const Rows& rows) const {
    const int bytes = size_of(rows.dtype);
    const uintptr_t places = reinterpret_cast<uintptr_t>(rows.data) | rows.stride * bytes;
    const int64_t greatest_skew = alignment() - (1 << std::countr_zero(places | alignment()));
    return ceil_div(greatest_skew + rows.length * bytes, kPackBytes);
  }

  // The smallest team that holds a row in one batch, up to a block.
  static Split fitting(const Rows& rows) {
    return {std::min(ceil_log2(ceil_div(Split{}.packs(rows), kBatch)), kBlockShift)};
  }

  // Cuts rows into at most `wanted` slices of whole batches, or as many more as int offsets need.
  void cut(const Rows& rows, int64_t wanted) {
    constexpr int64_t kMaxSlicePacks = 1 << 26;
    const int64_t total = std::max<int64_t>(packs(rows), 1);
    slice_packs = round_up(std::min(ceil_div(total, wanted), kMaxSlicePacks), kBatch << team_shift);
    slices = ceil_div(total, slice_packs);
  }

  [[nodiscard]] Grid grid(int64_t rows) const {
    return {block_count(ceil_div(rows, kBlockThreads >> team_shift) * slices), kBlockThreads};
  }
};

struct Place {
  __device__ Place(const Split& split, unsigned block)
      : row((int64_t{block / split.slices} * kBlockThreads + threadIdx.x) >> split.team_shift),
        slice(block % split.slices),
        member(threadIdx.x & (split.team_size() - 1)) {}

  int64_t row;
  int slice;
  int member;
};

// For teams of up to a warp, and of a block. The result is valid in the team's first thread.
template <class Op, class State>
__device__ __forceinline__ State reduce_team(const Op& op, const State& state, int team_shift) {
  if (team_shift <= kWarpShift) return reduce_lanes(1 << team_shift, state, op);
  using BlockReduce = cub::BlockReduce<State, kBlockThreads>;
  __shared__ typename BlockReduce::TempStorage storage;
  return BlockReduce(storage).Reduce(state, op);
}

// The packs of one slice. Those at the row's two ends also hold elements that are not the row's.
template <class S>
class Slice {
 public:
  static constexpr int kLanes = kPackBytes / sizeof(S);
  static constexpr uint32_t kAllLanes = (1U << kLanes) - 1;

  __device__ Slice(const Split& split, const S* row, int64_t length, int index) {
    const int skew = (reinterpret_cast<uintptr_t>(row) & (split.alignment() - 1)) / sizeof(S);
    const int64_t size = int64_t{split.slice_packs} * kLanes;
    origin_ = index * size - skew;
    begin_ = index == 0 ? skew : 0;
    end_ = static_cast<int>(min(length - origin_, size));
  }

  [[nodiscard]] __device__ int64_t column(int pack) const { return origin_ + pack * kLanes; }
  // The first after those that it fills.
  [[nodiscard]] __device__ int end_pack() const { return end_ / kLanes; }
  [[nodiscard]] __device__ bool reaches(int pack) const { return pack * kLanes < end_; }
  [[nodiscard]] __device__ bool touches(int pack) const {
    return reaches(pack) && (pack + 1) * kLanes > begin_;
  }
  [[nodiscard]] __device__ bool fills(int pack) const {
    return pack * kLanes >= begin_ && (pack + 1) * kLanes <= end_;
  }

  // A bit for each of the row's elements in a pack that it touches.
  [[nodiscard]] __device__ uint32_t lanes(int pack) const {
    return lanes_between<S>(begin_ - pack * kLanes, end_ - pack * kLanes);
  }

 private:
  int64_t origin_;
  int begin_;
  int end_;
};

}  // namespace apex::reduce
