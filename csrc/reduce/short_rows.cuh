// The traversal of rows.h for rows of a few packs, most of which would straddle two rows. A block
// copies neighbouring rows to shared memory as one, and then a thread takes a row.
#pragma once

#include <cuda_pipeline.h>

#include "reduce/split.cuh"

namespace apex::reduce {

inline constexpr int kStagedPacks = kBatch * kBlockThreads;

// Rows of whole packs are left out: they straddle nothing, and would meet in a few memory banks.
inline bool are_short(const Rows& rows) {
  constexpr int64_t kMaxBytes = 384;
  const int64_t bytes = rows.length * size_of(rows.dtype);
  return rows.stride == rows.length && bytes <= kMaxBytes && bytes % kPackBytes != 0;
}

template <class S>
struct SharedRun {
  static constexpr int64_t first = 0;
  const S* values;
  int size;

  [[nodiscard]] __device__ SharedRun padded(MathOf<S> /*filler*/) const { return *this; }

  template <class Result, class Combine, class Term>
  __device__ Result fold(Result total, Combine combine, Term term) const {
#pragma unroll 4
    for (int i = 0; i < size; ++i) total = combine(total, term(widen(values[i]), i));
    return total;
  }
};

// A block's rows. Their number is a multiple of a warp, so all blocks' rows are aligned alike.
struct RowBlocks {
  explicit RowBlocks(const Rows& rows) : rows(rows) {
    const int fitting = (kStagedPacks - 1) * kPackBytes / (rows.length * size_of(rows.dtype));
    block_rows = std::min(fitting, kBatch * kBlockThreads) / kWarpSize * kWarpSize;
  }

  [[nodiscard]] Grid grid() const {
    return {block_count(ceil_div(rows.count, block_rows)), kBlockThreads};
  }
  [[nodiscard]] __device__ int64_t first_row() const { return int64_t{blockIdx.x} * block_rows; }
  [[nodiscard]] __device__ int count() const {
    return min(rows.count - first_row(), int64_t{block_rows});
  }

  // Returns where they start in shared memory.
  template <class S>
  __device__ S* stage() const {
    constexpr int kLanes = Slice<S>::kLanes;
    __shared__ uint4 staged[kStagedPacks];
    const S* start = rows.start<S>(first_row());
    const int skew = reinterpret_cast<uintptr_t>(start) % kPackBytes / sizeof(S);
    const int end = skew + count() * static_cast<int>(rows.length);
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const int pack = threadIdx.x + k * kBlockThreads;
      if (pack * kLanes < end)
        __pipeline_memcpy_async(&staged[pack], start - skew + pack * kLanes, kPackBytes);
    }
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();
    return reinterpret_cast<S*>(staged) + skew;
  }

  Rows rows;
  int block_rows;
};

template <class Op>
struct ShortRowArguments {
  Op op;
  RowBlocks blocks;
};

template <class S, class Op>
__global__ void __launch_bounds__(kBlockThreads)
    short_row_kernel(const __grid_constant__ ShortRowArguments<Op> arguments) {
  const auto& [op, blocks] = arguments;
  const int length = blocks.rows.length;
  await_prior_kernels();
  const S* staged = blocks.template stage<S>();
  for (int i = threadIdx.x; i < blocks.count(); i += kBlockThreads) {
    const int64_t row = blocks.first_row() + i;
    typename Op::State state;
    if (!op.skips(row)) op.add(state, SharedRun<S>{staged + i * length, length});
    op.finish(row, state);
  }
}

template <class S, class Op>
void reduce_short_rows(const Cuda& cuda, const Op& op, const Rows& rows) {
  const RowBlocks blocks(rows);
  launch(cuda, short_row_kernel<S, Op>, blocks.grid(), {op, blocks});
}

}  // namespace apex::reduce
