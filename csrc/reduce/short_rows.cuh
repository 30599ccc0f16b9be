// The traversal of rows.h for rows of a few packs, most of which would straddle two rows. A block
// copies neighbouring rows to shared memory as one, and then a thread takes a row.
#pragma once

#include <cuda_pipeline.h>

#include "reduce/split.cuh"

namespace apex::reduce {

inline constexpr int kStagedPacks = kBatch * kBlockThreads;

// Rows of whole packs are left out: they straddle nothing, and would meet in a few memory banks.
inline bool are_short(const Rows& rows) {
  const int64_t kMaxBytes = knob("K_SHORT", 256);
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

template <class Op>
struct ShortRowArguments {
  Op op;
  Rows rows;
  int block_rows;
};

template <class S, class Op>
__global__ void __launch_bounds__(kBlockThreads)
    short_row_kernel(const __grid_constant__ ShortRowArguments<Op> arguments) {
  constexpr int kLanes = Slice<S>::kLanes;
  const auto& [op, rows, block_rows] = arguments;
  const int64_t first_row = int64_t{blockIdx.x} * block_rows;
  const int count = min(rows.count - first_row, int64_t{block_rows});
  const int length = rows.length;
  const S* start = rows.template start<S>(first_row);
  const int skew = reinterpret_cast<uintptr_t>(start) % kPackBytes / sizeof(S);
  await_prior_kernels();

  __shared__ uint4 staged[kStagedPacks];
#pragma unroll
  for (int k = 0; k < kBatch; ++k) {
    const int pack = threadIdx.x + k * kBlockThreads;
    if (pack * kLanes < skew + count * length) {
      __pipeline_memcpy_async(&staged[pack], start - skew + pack * kLanes, kPackBytes);
    }
  }
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();

  for (int i = threadIdx.x; i < count; i += kBlockThreads) {
    const SharedRun<S> run{reinterpret_cast<const S*>(staged) + skew + i * length, length};
    typename Op::State state;
    if (!op.skips(first_row + i)) op.add(state, run);
    op.finish(first_row + i, state);
  }
}

template <class S, class Op>
void reduce_short_rows(const Cuda& cuda, const Op& op, const Rows& rows) {
  const int fitting = (kStagedPacks - 1) * Slice<S>::kLanes / rows.length;
  const int block_rows = std::min(fitting, kBatch * kBlockThreads) / kWarpSize * kWarpSize;
  launch(cuda, short_row_kernel<S, Op>,
         {block_count(ceil_div(rows.count, block_rows)), kBlockThreads}, {op, rows, block_rows});
}

}  // namespace apex::reduce
