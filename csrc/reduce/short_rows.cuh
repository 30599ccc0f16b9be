// The traversal of rows.h for rows of a few packs, too few to share among threads. A block
// copies neighbouring rows to shared memory as one, and then a thread or a few take a row.
#pragma once

#include "core/banks.h"
#include "reduce/staged_rows.cuh"

namespace apex::reduce {

inline constexpr int kStagedPacks = kBatch * kBlockThreads;
// Longer rows do better unstaged (91% against 80% for the loss over 255 fp32 classes, on an H200).
inline constexpr int kMaxShortBytes = 640;
inline constexpr int kMaxBlockRows = 1024;
// Even a warp without a row would spend some 150 instructions on staging.
inline constexpr int kStagingThreads = 128;
inline constexpr int kHarmlessConflicts = 2;

// Teams are the smallest that keep so many at work. More lose in their teams' reductions what they
// gain (90% against 82% at 150 fp32 classes).
inline constexpr int kReducingThreads = 72;

// How far ahead of a block's own rows it prefetches.
inline int lead_rows_of(const Rows& rows) {
  constexpr int kOtherBytes = 16;  // a row's label and statistic, at most
  return kLeadBytes / (rows.length * size_of(rows.dtype) + kOtherBytes);
}

inline bool are_aligned(const Rows& rows) {
  return reinterpret_cast<uintptr_t>(rows.data) % kPackBytes == 0;
}

inline bool are_short(const Rows& rows) {
  return rows.stride == rows.length && rows.length > 0 &&
         rows.length * size_of(rows.dtype) <= kMaxShortBytes;
}

// A block's rows. Their number is a multiple of 8, so all blocks' rows are aligned alike.
struct RowBlocks {
  explicit RowBlocks(const Rows& rows) : rows(rows), lead_rows(lead_rows_of(rows)) {
    const int bytes = rows.length * size_of(rows.dtype);
    const int fitting = (kStagedPacks - (are_aligned(rows) ? 0 : 1)) * kPackBytes / bytes / 8 * 8;
    team_shift = ceil_log2(ceil_div(kReducingThreads, fitting));
    const int warp_rows = std::max(kWarpSize >> team_shift, 8);
    block_rows = std::min(fitting / warp_rows * warp_rows, kMaxBlockRows);
    by_packs = bytes % kPackBytes == 0 || bytes >= kLeastBytesByPacks;
    const auto first_byte = [&](int lane) {
      const int member = lane & ((1 << team_shift) - 1);
      return first_pack<kPackBytes>((lane >> team_shift) * bytes, bytes, member, team_shift) *
             kPackBytes;
    };
    const bool shuffled = by_packs && bank_conflicts<kPackBytes>(first_byte) > kHarmlessConflicts;
    shuffle_mask = shuffled ? Staged::kShuffle : 0;
  }

  [[nodiscard]] Grid grid(bool stages_labels = false) const {
    const unsigned threads = std::min(block_rows << team_shift, kStagingThreads);
    return {block_count(ceil_div(rows.count, block_rows)), threads,
            stages_labels ? block_rows * sizeof(int64_t) : 0};
  }
  [[nodiscard]] __device__ int64_t first_row() const { return int64_t{blockIdx.x} * block_rows; }
  [[nodiscard]] __device__ int count() const {
    return min(rows.count - first_row(), int64_t{block_rows});
  }

  // Starts to copy the block's labels, for visit() to await. Read row by row, many would have
  // left the L2 cache since their prefetch (100% against 88% for the loss over 7 classes).
  __device__ const int64_t* stage_labels(const int64_t* labels) const {
    int64_t* const staged = dynamic_shared<int64_t>();
    const int64_t* const own = labels + first_row();
#pragma unroll 4
    for (int i = threadIdx.x; i < count(); i += blockDim.x) copy_async<8>(staged + i, own + i);
    return staged;
  }

  // Stages the rows, and calls use(i, row, leads, look_up(first_row() + i)) on each. One
  // thread `leads` for each row. Teams shuffle, so a warp's threads past the last PackRow repeat
  // it.
  template <class S, class Row, class LookUp, class Use>
  __device__ Staged visit(LookUp look_up, Use use) const {
    __shared__ __align__(128) uint4 packs[kStagedPacks];
    constexpr bool kByPacks = std::same_as<Row, PackRow<S>>;
    const Staged staged{packs, kByPacks ? shuffle_mask : 0};
    const int length = rows.length;
    const int skew = staged.start_copies(rows.start<S>(first_row()), count() * length);
    if (const int64_t later = first_row() + lead_rows;
        threadIdx.x == 0 && later + block_rows <= rows.count)
      prefetch_range(rows.start<S>(0) + later * length, block_rows * length * sizeof(S));
    const int shift = kByPacks ? team_shift : 0;
    const int threads = count() << shift;
    const auto row_of = [&](int thread) { return min(thread, threads - 1) >> shift; };
    int thread = threadIdx.x;
    auto known = look_up(first_row() + row_of(thread));  // while the copies are in flight
    await_copies<0>();
    __syncthreads();
    for (; (kByPacks ? thread & -kWarpSize : thread) < threads; thread += blockDim.x) {
      const auto own = known;
      if (thread + blockDim.x < threads) known = look_up(first_row() + row_of(thread + blockDim.x));
      const int i = row_of(thread);
      use(i, Row{staged, skew + i * length, length}, !kByPacks || thread == i << shift, own);
    }
    return staged;
  }

  template <class S, class Row, class Use>
  __device__ void visit(Use use) const {
    visit<S, Row>([](int64_t) { return 0; },
                  [&](int i, const Row& row, bool leads, int) { use(i, row, leads); });
  }

  Rows rows;
  int lead_rows;
  int team_shift;
  int block_rows;
  int shuffle_mask;
  bool by_packs;
};

template <class Op>
struct ShortRowArguments {
  Op op;
  RowBlocks blocks;
};

template <class S, class Op, class Row>
__global__ void __launch_bounds__(kStagingThreads)
    short_row_kernel(const __grid_constant__ ShortRowArguments<Op> arguments) {
  const Op& op = arguments.op;
  const RowBlocks& blocks = arguments.blocks;
  await_prior_kernels();
  blocks.visit<S, Row>([&](int i, const Row& row, bool leads) {
    const auto state = row.reduce(op, blocks.team_shift);
    if (leads) op.finish(blocks.first_row() + i, state);
  });
}

template <class S, class Op>
void reduce_short_rows(const Cuda& cuda, const Op& op, const Rows& rows) {
  const RowBlocks blocks(rows);
  launch(cuda,
         blocks.by_packs ? short_row_kernel<S, Op, PackRow<S>>
                         : short_row_kernel<S, Op, ElementRow<S>>,
         blocks.grid(), {op, blocks});
}

}  // namespace apex::reduce
