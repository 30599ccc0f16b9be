#include <cuda/std/utility>

#include "loss/cross_entropy.h"
#include "reduce/rows.cuh"

namespace apex::loss {
namespace {

using reduce::kBatch;

template <class T>
struct ShortLoss : RowLoss<T> {
  int* counts;  // null to leave a loss for each row; otherwise each warp leaves a sum and a count
};

// Beside a few logits, a second look at each row's loss and label would weigh.
template <class S, class Form, class T = MathOf<S>>
__global__ void __launch_bounds__(reduce::kBlockThreads)
    short_loss_kernel(const __grid_constant__ reduce::ShortRowArguments<ShortLoss<T>> arguments) {
  const ShortLoss<T>& op = arguments.op;
  T* const losses = static_cast<T*>(op.losses);
  await_prior_kernels();
  T sum = 0;
  int count = 0;
  const reduce::RowBlocks& blocks = arguments.blocks;
  blocks.prefetch(op.labels);
  blocks.visit<S, Form>([&](int64_t row) { return op.labels[row]; },
                        [&](int64_t row, const auto& run, int64_t label) {
                          typename RowLoss<T>::State state;
                          if (!reduce::reduce_run<Form>(op, blocks, run, state)) return;
                          const T loss = op.record(row, label, state, [&] { return run[label]; });
                          if (op.counts == nullptr) losses[row] = loss;
                          sum += loss;
                          count += label == op.ignore_index ? 0 : 1;
                        });
  if (op.counts == nullptr) return;
  sum = reduce_lanes<kWarpSize>(sum);
  count = __reduce_add_sync(~0U, count);
  if (threadIdx.x % kWarpSize != 0) return;
  const int64_t warp = (int64_t{blockIdx.x} * reduce::kBlockThreads + threadIdx.x) / kWarpSize;
  losses[warp] = sum;
  op.counts[warp] = count;
}

// Returns what is left to add up.
template <class S, class T = MathOf<S>>
TotalLoss<T> form_losses(const Cuda& cuda, const CrossEntropyForward& problem) {
  const reduce::Rows& logits = problem.logits;
  if (logits.count == 0 || !reduce::are_short(logits)) {
    reduce::reduce_long_rows<S>(cuda, RowLoss<T>{problem}, logits);
    return {problem};
  }
  const reduce::RowBlocks blocks(logits, reduce::kReducingThreads);
  const Grid grid = blocks.grid();
  const int64_t warps = int64_t{grid.blocks.x} * reduce::kBlockThreads / kWarpSize;
  ShortLoss<T> op{{problem}, nullptr};
  if (problem.total != nullptr) {
    op.losses = cuda.scratch.allocate<T>(warps);
    op.counts = cuda.scratch.allocate<int>(warps);
  }
  blocks.dispatch(
      [&]<class Form>(Form) { launch(cuda, short_loss_kernel<S, Form>, grid, {op, blocks}); });
  return {op, warps, op.counts};
}

template <class T, class Traversal>
struct GradientArguments {
  CrossEntropyBackward problem;
  Traversal traversal;
  RowGradient<T> unit{problem};
};

// A thread takes one batch. Packs follow the gradient's alignment, which the logits may not share.
template <class S, class T = MathOf<S>>
__global__ void __launch_bounds__(reduce::kBlockThreads)
    gradient_kernel(const __grid_constant__ GradientArguments<T, reduce::Split> arguments) {
  constexpr int kLanes = reduce::Slice<S>::kLanes;
  const CrossEntropyBackward& problem = arguments.problem;
  const reduce::Split& split = arguments.traversal;
  const reduce::Rows& rows = problem.logits;
  // Last rows first: the forward pass has left them in the L2 cache.
  const reduce::Place place(split, gridDim.x - 1 - blockIdx.x);
  S* out = static_cast<S*>(problem.dlogits) + place.row * rows.length;
  const reduce::Slice<S> slice(split, out, rows.length, place.slice);
  const S* in = rows.start<S>(place.row) + slice.column(0);
  out += slice.column(0);
  const auto pack_of = [&](int k) { return place.member + (k << split.team_shift); };
  await_prior_kernels();
  if (place.row >= rows.count) return;

  const int64_t label = problem.labels[place.row];
  const T upstream = problem.upstream_of<T>(place.row);
  const double log_sum_exp = problem.log_sum_exp[place.row];
  const bool ignored = label == problem.ignore_index;
  const auto reads = [&](int k) { return !ignored && slice.touches(pack_of(k)); };
  uint4 bits[kBatch];
  if (reinterpret_cast<uintptr_t>(in) % kPackBytes == 0) {
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (reads(k)) bits[k] = reinterpret_cast<const uint4*>(in)[pack_of(k)];
    }
  } else {
    // Without a branch for each pack, or each would wait for the one before it.
#pragma unroll
    for (int k = 0; k < kBatch; ++k)
      bits[k] = load_straddling<uint4>(in, pack_of(k), reads(k) ? slice.lanes(pack_of(k)) : 0);
  }

  const auto gradient = arguments.unit.times(problem.weight<T>() * upstream);
  const auto softmax = Softmax<T>::given(log_sum_exp);
  const auto label_place =
      static_cast<unsigned>(min(static_cast<uint64_t>(label - slice.column(0)), uint64_t{~0U}));
#pragma unroll
  for (int k = 0; k < kBatch; ++k) {
    const int pack = pack_of(k);
    if (!slice.touches(pack)) continue;
    T values[kLanes] = {};
    if (!ignored) {
      const unsigned label_lane = label_place - pack * kLanes;
      unpack<S, kLanes>(bits[k], values);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) values[i] = gradient(softmax(values[i]), i == label_lane);
    }
    store_lanes(out + pack * kLanes, apex::pack<S, kLanes>(values), slice.lanes(pack));
  }
}

// Turns the staged rows into their gradients. The logits must be aligned as the result is.
template <class S, class Form, class T = MathOf<S>>
__global__ void __launch_bounds__(reduce::kBlockThreads) short_gradient_kernel(
    const __grid_constant__ GradientArguments<T, reduce::RowBlocks> arguments) {
  constexpr int kLanes = reduce::Slice<S>::kLanes;
  const CrossEntropyBackward& problem = arguments.problem;
  const reduce::RowBlocks& blocks = arguments.traversal;
  const int length = blocks.rows.length;
  // So few logits give their softmax for less than it costs to read their log-sum-exp.
  const bool recomputes = !Form::kTeams && length * sizeof(S) <= 2 * kPackBytes;
  await_prior_kernels();
  const RowGradient<T> weighted = arguments.unit.times(problem.weight<T>());
  blocks.prefetch(problem.labels);
  if (!recomputes) blocks.prefetch(problem.log_sum_exp);
  struct Known {
    int64_t label;
    T upstream;
    double log_sum_exp;
  };
  const reduce::Staged staged = blocks.visit<S, Form>(
      [&](int64_t row) {
        return Known{problem.labels[row], problem.upstream_of<T>(row),
                     recomputes ? 0 : problem.log_sum_exp[row]};
      },
      [&](int64_t, const auto& run, const Known& known) {
        const bool ignored = known.label == problem.ignore_index;
        const int label = known.label - run.first;
        const RowGradient<T> gradient = weighted.times(known.upstream);
        const Softmax<T> softmax =
            recomputes ? Softmax<T>::of(run) : Softmax<T>::given(known.log_sum_exp);
        run.transform(
            [&](T logit, int i) { return ignored ? 0 : gradient(softmax(logit), i == label); });
      });
  __syncthreads();

  S* const out = static_cast<S*>(problem.dlogits) + blocks.first_row() * length;
  const int size = blocks.count() * length;
  uint4* const target = reinterpret_cast<uint4*>(out) + threadIdx.x;
  staged.for_own_packs(size / kLanes, [&](uint4* pack, int offset) { target[offset] = *pack; });
  if (const int i = size / kLanes * kLanes + threadIdx.x; i < size)
    out[i] = reinterpret_cast<const S*>(staged.packs)[i];
}

}  // namespace

void run(const Cuda& cuda, const CrossEntropyForward& problem) {
  dispatch_number(problem.logits.dtype, [&]<class S>(Type<S>) {
    using T = MathOf<S>;
    const TotalLoss<T> total = form_losses<S>(cuda, problem);
    if (problem.total != nullptr) reduce::reduce_long_rows<T>(cuda, total, total.rows());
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
    if (reduce::are_short(logits) && reduce::are_aligned(logits)) {
      const reduce::RowBlocks blocks(logits, reduce::kBlockThreads / 2);
      return blocks.dispatch([&]<class Form>(Form) {
        launch(cuda, short_gradient_kernel<S, Form>, blocks.grid(), {problem, blocks});
      });
    }
    launch(cuda, gradient_kernel<S>, split.grid(logits.count), {problem, split});
  });
}

}  // namespace apex::loss
