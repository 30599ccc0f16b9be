// The traversal of rows.h for rows of a few packs, most of which would straddle two rows. A block
// copies neighbouring rows to shared memory as one, and then a thread or a few take a row.
#pragma once

#include "core/async_copy.cuh"
#include "reduce/split.cuh"

namespace apex::reduce {

inline constexpr int kStagedPacks = kBatch * kBlockThreads;
inline constexpr int kMaxShortBytes = (kStagedPacks - 1) * kPackBytes / kWarpSize;
// Larger teams lose more in their reduction than they gain (80% against 90% at 250 columns).
inline constexpr int kShortTeamShift = 1;

// Rows of whole packs are left out: they straddle nothing, and would meet in a few memory banks.
inline bool are_short(const Rows& rows) {
  const int64_t bytes = rows.length * size_of(rows.dtype);
  return rows.stride == rows.length && bytes <= kMaxShortBytes && bytes % kPackBytes != 0;
}

// A thread's part of a staged row.
template <class S>
struct SharedRun {
  S* values;
  int size;
  int first;

  template <class Body>
  __device__ void each(Body body) const {
#pragma unroll 4
    for (int i = 0; i < size; ++i) body(values[i], i);
  }

  [[nodiscard]] __device__ SharedRun padded(MathOf<S> /*filler*/) const { return *this; }

  template <class Result, class Combine, class Term>
  __device__ Result fold(Result total, Combine combine, Term term) const {
    each([&](S value, int i) { total = combine(total, term(widen(value), i)); });
    return total;
  }
};

// A block's rows. Their number is a multiple of 16, so all blocks' rows are aligned alike.
struct RowBlocks {
  RowBlocks(const Rows& rows, int largest_team_shift) : rows(rows) {
    const int fitting = (kStagedPacks - 1) * kPackBytes / (rows.length * size_of(rows.dtype));
    team_shift = std::min(ceil_log2(ceil_div(kBlockThreads, fitting)), largest_team_shift);
    const int most = team_shift > 0 ? kBlockThreads >> team_shift : kBatch * kBlockThreads;
    block_rows = std::min(fitting, most) / 16 * 16;
    lead_rows = kLeadBytes / (rows.length * size_of(rows.dtype));
  }

  [[nodiscard]] Grid grid() const {
    return {block_count(ceil_div(rows.count, block_rows)), kBlockThreads};
  }
  [[nodiscard]] __device__ int64_t first_row() const { return int64_t{blockIdx.x} * block_rows; }
  [[nodiscard]] __device__ int count() const {
    return min(rows.count - first_row(), int64_t{block_rows});
  }

  // Stages the rows, and calls use(row, run, look_up(row)) for each. Returns where they start in
  // shared memory. Teams have one row each, and all call: those past the last, with an empty run.
  template <class S, bool kTeams, class LookUp, class Use>
  __device__ S* visit(LookUp look_up, Use use) const {
    S* const staged = start_copies<S>();
    const int length = rows.length;
    int i = threadIdx.x >> (kTeams ? team_shift : 0);
    auto known = look_up(first_row() + min(i, count() - 1));  // while the copies are in flight
    await_copies<0>();
    __syncthreads();
    if constexpr (kTeams) {
      const int member = threadIdx.x & ((1 << team_shift) - 1);
      const int first = member * length >> team_shift;
      const int size = i < count() ? ((member + 1) * length >> team_shift) - first : 0;
      use(first_row() + i, SharedRun<S>{staged + i * length + first, size, first}, known);
    } else {
      while (i < count()) {
        use(first_row() + i, SharedRun<S>{staged + i * length, length, 0}, known);
        i += kBlockThreads;
        if (i < count()) known = look_up(first_row() + i);
      }
    }
    return staged;
  }

  Rows rows;
  int team_shift;
  int block_rows;
  int lead_rows;

 private:
  template <class S>
  __device__ S* start_copies() const {
    constexpr int kLanes = Slice<S>::kLanes;
    __shared__ __align__(128) uint4 staged[kStagedPacks];
    const S* start = rows.start<S>(first_row());
    const int skew = reinterpret_cast<uintptr_t>(start) % kPackBytes / sizeof(S);
    const int end = skew + count() * static_cast<int>(rows.length);
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const int pack = threadIdx.x + k * kBlockThreads;
      if (pack * kLanes < end) copy_async<kPackBytes>(&staged[pack], start - skew + pack * kLanes);
    }
    commit_copies();
    if (threadIdx.x == 0 && first_row() + lead_rows + block_rows <= rows.count)
      prefetch_range(rows.start<S>(first_row() + lead_rows), block_rows * rows.length * sizeof(S));
    return reinterpret_cast<S*>(staged) + skew;
  }
};

// Calls finish(row, state) for each of the block's rows, in one of its threads.
template <class S, bool kTeams, class Op, class Finish>
__device__ void reduce_block_rows(const Op& op, const RowBlocks& blocks, Finish finish) {
  blocks.visit<S, kTeams>([&](int64_t row) { return op.skips(row); },
                          [&](int64_t row, const SharedRun<S>& run, bool skipped) {
                            typename Op::State state;
                            if (!skipped) op.add(state, run);
                            if (kTeams)
                              state = reduce_lanes<kShortTeamShift>(op, state, blocks.team_shift);
                            if (!kTeams || (run.first == 0 && run.size > 0)) finish(row, state);
                          });
}

template <class Op>
struct ShortRowArguments {
  Op op;
  RowBlocks blocks;
};

template <class S, class Op, bool kTeams>
__global__ void __launch_bounds__(kBlockThreads)
    short_row_kernel(const __grid_constant__ ShortRowArguments<Op> arguments) {
  const Op& op = arguments.op;
  await_prior_kernels();
  reduce_block_rows<S, kTeams>(op, arguments.blocks,
                               [&](int64_t row, const auto& state) { op.finish(row, state); });
}

template <class S, class Op>
void reduce_short_rows(const Cuda& cuda, const Op& op, const Rows& rows) {
  const RowBlocks blocks(rows, kShortTeamShift);
  launch(cuda,
         blocks.team_shift > 0 ? short_row_kernel<S, Op, true> : short_row_kernel<S, Op, false>,
         blocks.grid(), {op, blocks});
}

}  // namespace apex::reduce
