#include <cuda/std/utility>

#include "loss/cross_entropy.h"
#include "reduce/rows.cuh"

namespace apex::loss {
namespace {

using reduce::kBatch;

template <class T>
struct ShortTotalArguments {
  RowLoss<T> op;
  reduce::RowBlocks blocks;
  int* counts;
};

// Leaves one loss for each block. Beside a few logits, a second look at each row would weigh.
template <class S, class T = MathOf<S>>
__global__ void __launch_bounds__(reduce::kBlockThreads)
    short_total_kernel(const __grid_constant__ ShortTotalArguments<T> arguments) {
  using Totals = cuda::std::pair<T, int>;
  const RowLoss<T>& op = arguments.op;
  const auto add = [](Totals a, Totals b) {
    return Totals{a.first + b.first, a.second + b.second};
  };
  await_prior_kernels();
  Totals totals{};
  reduce::reduce_block_rows<S, false>(op, arguments.blocks, [&](int64_t row, const auto& state) {
    const int count = op.ignores(row) ? 0 : 1;
    totals = add(totals, {op.record(row, state), count});
  });
  totals = reduce::reduce_team(add, totals, reduce::kBlockShift);
  if (threadIdx.x != 0) return;
  static_cast<T*>(op.losses)[blockIdx.x] = totals.first;
  arguments.counts[blockIdx.x] = totals.second;
}

// Returns what is left to add up.
template <class S, class T = MathOf<S>>
TotalLoss<T> form_losses(const Cuda& cuda, const CrossEntropyForward& problem) {
  constexpr int kMaxTinyBytes = 64;  // at 200, the block's sum costs more than it saves
  const reduce::Rows& logits = problem.logits;
  const bool is_tiny = reduce::are_short(logits) && logits.length * sizeof(S) < kMaxTinyBytes;
  if (problem.total == nullptr || logits.count == 0 || !is_tiny) {
    reduce::reduce_rows<S>(cuda, RowLoss<T>{problem}, logits);
    return {problem};
  }
  const reduce::RowBlocks blocks(logits, 0);
  const Grid grid = blocks.grid();
  CrossEntropyForward by_block = problem;
  by_block.losses = cuda.scratch.allocate<T>(grid.blocks.x);
  int* const counts = cuda.scratch.allocate<int>(grid.blocks.x);
  launch(cuda, short_total_kernel<S>, grid, {{by_block}, blocks, counts});
  return {by_block, grid.blocks.x, counts};
}

struct GradientArguments {
  CrossEntropyBackward problem;
  reduce::Split split;
};

// A thread takes one batch. Packs follow the gradient's alignment, which the logits may not share.
template <class S, class T = MathOf<S>>
__global__ void __launch_bounds__(reduce::kBlockThreads)
    gradient_kernel(const __grid_constant__ GradientArguments arguments) {
  constexpr int kLanes = reduce::Slice<S>::kLanes;
  const auto& [problem, split] = arguments;
  const reduce::Rows& rows = problem.logits;
  // Last rows first: the forward pass has left them in the L2 cache.
  const reduce::Place place(split, gridDim.x - 1 - blockIdx.x);
  S* out = static_cast<S*>(problem.dlogits) + place.row * rows.length;
  const reduce::Slice<S> slice(split, out, rows.length, place.slice);
  const S* in = rows.start<S>(place.row) + slice.column(0);
  const auto pack_of = [&](int k) { return place.member + (k << arguments.split.team_shift); };
  await_prior_kernels();
  if (place.row >= rows.count) return;

  const int64_t label = problem.labels[place.row];
  const bool ignored = label == problem.ignore_index;
  uint4 bits[kBatch];
  const auto load = [&](auto read) {
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (!ignored && slice.touches(pack_of(k))) bits[k] = read(pack_of(k));
    }
  };
  if (reinterpret_cast<uintptr_t>(in) % kPackBytes == 0) {
    load([&](int pack) { return reinterpret_cast<const uint4*>(in)[pack]; });
  } else {
    load([&](int pack) { return load_straddling<uint4>(in, pack, slice.lanes(pack)); });
  }

  const RowGradient<T> gradient(problem, place.row);
#pragma unroll
  for (int k = 0; k < kBatch; ++k) {
    const int pack = pack_of(k);
    if (!slice.touches(pack)) continue;
    const int64_t column = slice.column(pack);
    T values[kLanes] = {};
    if (!ignored) {
      const auto label_lane =
          static_cast<int>(min(static_cast<uint64_t>(label - column), uint64_t{kLanes}));
      unpack<S, kLanes>(bits[k], values);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) values[i] = gradient(values[i], i == label_lane);
    }
    if (slice.fills(pack)) {
      store_pack<kLanes>(out + column, values);
    } else {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        if ((slice.lanes(pack) >> i & 1) != 0) out[column + i] = narrow<S>(values[i]);
      }
    }
  }
}

struct ShortGradientArguments {
  CrossEntropyBackward problem;
  reduce::RowBlocks blocks;
};

// Turns the staged rows into their gradients. The logits must be aligned as the result is.
template <class S, bool kTeams, class T = MathOf<S>>
__global__ void __launch_bounds__(reduce::kBlockThreads)
    short_gradient_kernel(const __grid_constant__ ShortGradientArguments arguments) {
  constexpr int kLanes = reduce::Slice<S>::kLanes;
  const CrossEntropyBackward& problem = arguments.problem;
  const reduce::RowBlocks& blocks = arguments.blocks;
  const int length = blocks.rows.length;
  await_prior_kernels();
  struct Known {
    int64_t label;
    RowGradient<T> gradient;
  };
  const S* staged = blocks.visit<S, kTeams>(
      [&](int64_t row) { return Known{problem.labels[row], {problem, row}}; },
      [&](int64_t, const reduce::SharedRun<S>& run, const Known& known) {
        const bool ignored = known.label == problem.ignore_index;
        const int label = known.label - run.first;
        run.each([&](S& value, int i) {
          value = narrow<S>(ignored ? 0 : known.gradient(widen(value), i == label));
        });
      });
  __syncthreads();

  S* const out = static_cast<S*>(problem.dlogits) + blocks.first_row() * length;
  const int size = blocks.count() * length;
  for (int pack = threadIdx.x; pack < size / kLanes; pack += reduce::kBlockThreads) {
    reinterpret_cast<uint4*>(out)[pack] = reinterpret_cast<const uint4*>(staged)[pack];
  }
  if (const int i = size / kLanes * kLanes + threadIdx.x; i < size) out[i] = staged[i];
}

}  // namespace

void run(const Cuda& cuda, const CrossEntropyForward& problem) {
  dispatch_number(problem.logits.dtype, [&]<class S>(Type<S>) {
    using T = MathOf<S>;
    const TotalLoss<T> total = form_losses<S>(cuda, problem);
    if (problem.total != nullptr) reduce::reduce_rows<T>(cuda, total, total.rows());
  });
}

void run(const Cuda& cuda, const CrossEntropyBackward& problem) {
  const reduce::Rows& logits = problem.logits;
  if (logits.count == 0) return;
  const reduce::Rows written{problem.dlogits, logits.dtype, logits.count, logits.length,
                             logits.length};
  reduce::Split split = reduce::Split::fitting(written);
  // Short rows get larger teams, whose stores cover up to a cache line (89% of the bandwidth
  // against 31% at 64 classes).
  constexpr int kLineShift = 3;
  const int row_shift = reduce::ceil_log2(split.packs(written));
  split.team_shift =
      std::max(split.team_shift, std::min({row_shift, row_shift / 2 + 1, kLineShift}));
  split.cut(written, split.packs(written));
  dispatch_number(logits.dtype, [&]<class S>(Type<S>) {
    if (reduce::are_short(logits) && reinterpret_cast<uintptr_t>(logits.data) % kPackBytes == 0) {
      const reduce::RowBlocks blocks(logits, reduce::kWarpShift);
      return launch(
          cuda,
          blocks.team_shift > 0 ? short_gradient_kernel<S, true> : short_gradient_kernel<S, false>,
          blocks.grid(), {problem, blocks});
    }
    launch(cuda, gradient_kernel<S>, split.grid(logits.count), {problem, split});
  });
}

}  // namespace apex::loss
