// The backward pass reads its inputs once. Each block takes many rows, so that a thread can sum its
// columns' weight gradients in registers and the block writes just one row of partial sums.
#pragma once

#include "norm/column_sums.cuh"
#include "norm/cuda.h"
#include "norm/launcher.cuh"
#include "norm/prefetch.cuh"

namespace apex::norm {

// Gives vector + offset; outside the row, just the offset. Calls meanwhile() between load and use.
template <class F, class Meanwhile, class T = typename F::T>
__device__ void read_vector(const F& fragment, const Vector& vector, T offset,
                            T (&values)[F::kSize], Meanwhile meanwhile) {
  dispatch_operand<T>(vector ? vector.dtype : kDTypeOf<T>, [&]<class S>(Type<S>) {
    const S* first = fragment.template address<S>(vector);
    typename F::template Columns<S> columns[F::kPacks] = {};
#pragma unroll
    for (int p = 0; p < F::kPacks; ++p) {
      if (vector && fragment.holds(p)) columns[p] = fragment.read(first, p);
    }
    meanwhile();
#pragma unroll
    for (int p = 0; p < F::kPacks; ++p) {
      T* lanes = &values[p * F::kLanes];
      unpack<S, F::kLanes>(columns[p], lanes);
#pragma unroll
      for (int i = 0; i < F::kLanes; ++i)
        lanes[i] = fragment.in_row(p, i) ? lanes[i] + offset : offset;
    }
  });
}

template <class S, class F>
__device__ void write_row(const F& fragment, const Matrix& matrix, int64_t offset,
                          const typename F::T (&values)[F::kSize]) {
  S* first = static_cast<S*>(matrix.data) + offset;
  fragment.for_each_held(
      [&](int p) { fragment.write(first, p, pack<S, F::kLanes>(&values[p * F::kLanes])); });
}

enum class Form { kRegular, kRagged, kFromOutput };

// The rarer forms have fewer kernels, to keep the build short.
constexpr int most_shares(Form form, int element_bytes) {
  return form == Form::kFromOutput || element_bytes == 8 ? 2 : 3;
}

constexpr int register_limit(int shares) { return kRegisters / backward_threads(shares) / 8 * 8; }

template <class X, class Y, Form kForm, int kShares, bool kSliced>
__global__ void __maxnreg__(register_limit(kShares))
    backward_kernel(const __grid_constant__ Arguments<Backward> arguments) {
  constexpr bool kFromOutput = kForm == Form::kFromOutput;
  constexpr bool kInClasses = kSliced && kForm != Form::kRegular;
  using F = Fragment<X, kShares * packs_per_share(sizeof(X)), kForm != Form::kRegular>;
  using T = typename F::T;
  using Values = T[F::kSize];
  const Backward& problem = arguments.problem;
  const Layout& layout = arguments.layout;
  F fragment(problem, layout, Order::kDescending, /*by_classes=*/kInClasses);
  Team<T> team(layout, arguments.exchange, fragment.slice, kSliced);
  const int row_step =
      kInClasses ? layout.classes.row_step(fragment.row_block) : layout.row_blocks * blockDim.y;
  const bool has_dsum = !kFromOutput && problem.dsum;
  int shared_offset = 0;
  Stream<F, std::conditional_t<kFromOutput, Y, X>, kStages> saved(fragment, problem.saved,
                                                                  shared_offset);
  Stream<F, Y, kStages> dy(fragment, problem.dy, shared_offset);
  Stream<F, X, 1> dsum(fragment, problem.dsum, shared_offset);

  const auto refill_inputs = [&](int64_t row) {
    saved.refill(row >= 0, row_step);
    dy.refill(row >= 0, row_step);
    commit_copies();
  };
  const auto refill_dsum = [&](int64_t row) {
    dsum.refill(row >= 0, row_step);
    commit_copies();
  };
  const auto statistics = [&](int64_t row) {
    return row >= 0 ? statistics_of<T>(problem, row) : Pair<T>{};
  };

  saved.prefetch();
  dy.prefetch();
  await_prior_kernels();
  // Rows go from last to first: the kernel that wrote dy has left its end in the L2 cache.
  int64_t row = fragment.first_row;
  Pair<T> next_statistics = statistics(row);
  // Loads return in order, so the small ones that every row needs go first.
  Values scale;
  read_vector(fragment, problem.weight, T{problem.scale_offset()}, scale, [&] {
    refill_inputs(row);
    refill_inputs(row - row_step);
    if (has_dsum) refill_dsum(row);
  });
  Values dweight = {};
  Values dbias = {};
  int64_t dx_offset = fragment.offset(row, problem.width);
  team.join();

  // All teams of a block go on until its first is done, since they share barriers.
  for (int64_t left = problem.rows - fragment.first_team; left > 0; left -= row_step) {
    if (row < 0) fragment.retire();
    const auto [mean, rstd] = next_statistics;
    Values normalized;
    Values h;
    // Still in flight: the next row, and this row of dsum.
    has_dsum ? await_copies<2>() : await_copies<1>();
    saved.read(normalized);
    dy.read(h);
    if constexpr (kFromOutput) {
      const Unscale<T> unscale(problem);
      Values bias;
      read_vector(fragment, problem.bias, T{0}, bias, [] {});
#pragma unroll
      for (int i = 0; i < F::kSize; ++i) {
        normalized[i] = unscale(normalized[i] - bias[i], scale[i]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < F::kSize; ++i) normalized[i] = (normalized[i] - mean) * rstd;
    }
    // Before the copies, or this load would wait in line behind them.
    row -= row_step;
    next_statistics = statistics(row);
    refill_inputs(row - row_step);

    Pair<T> sums = team.sum(take_gradient(normalized, scale, h, dweight, dbias));
    const bool complete = !kSliced || team.share(row + row_step, sums);
    if (kSliced && complete)
      sums = team.sum_slices(row + row_step, [](int, Pair<T> other) { return other; });

    const T per_column = arguments.template per_column<T>();
    const InputGradient<T> gradient(problem.centered, rstd, sums.first * per_column,
                                    sums.second * per_column);
#pragma unroll
    for (int i = 0; i < F::kSize; ++i) h[i] = gradient(h[i], normalized[i]);
    if (has_dsum) {
      Values passed;
      await_copies<1>();
      dsum.read(passed);
#pragma unroll
      for (int i = 0; i < F::kSize; ++i) h[i] += passed[i];
      refill_dsum(row);
    }
    if (complete && problem.dx) write_row<X>(fragment, problem.dx, dx_offset, h);
    if (complete && sizeof(Y) < sizeof(X) && problem.dx_narrow)
      write_row<Y>(fragment, problem.dx_narrow, dx_offset, h);
    dx_offset -= row_step * problem.width;
  }

  if ((problem.dweight || problem.dbias) && arguments.exchange.phase != Phase::kPublish) {
    write_partial_sums(fragment, problem, dweight, dbias, static_cast<T*>(arguments.partials));
  }
}

template <class X, class Y, Form kForm>
Kernel<Backward> choose_kernel(const Layout& layout) {
  constexpr int kMost = most_shares(kForm, sizeof(X));
  const bool sliced = layout.slices > 1;
  if (layout.packs == 2 * packs_per_share(sizeof(X)))
    return sliced ? backward_kernel<X, Y, kForm, 2, true> : backward_kernel<X, Y, kForm, 2, false>;
  return sliced ? backward_kernel<X, Y, kForm, kMost, true>
                : backward_kernel<X, Y, kForm, kMost, false>;
}

template <class X, class Y>
void run_backward(const Cuda& cuda, const Gpu& gpu, const Backward& problem) {
  using T = decltype(widen(X{}));
  const Workload work{problem.rows, problem.width, sizeof(X)};
  const Form form = problem.from_output                          ? Form::kFromOutput
                    : is_ragged(problem, kPackBytes / sizeof(X)) ? Form::kRagged
                                                                 : Form::kRegular;
  const int staged_bytes = kStages * (size_of(problem.saved.dtype) + size_of(problem.dy.dtype)) +
                           size_of(problem.dsum.dtype);
  const Layout chosen = backward_layout(work, most_shares(form, sizeof(X)), staged_bytes, gpu);
  Launcher launcher(cuda, gpu,
                    form == Form::kRegular  ? choose_kernel<X, Y, Form::kRegular>(chosen)
                    : form == Form::kRagged ? choose_kernel<X, Y, Form::kRagged>(chosen)
                                            : choose_kernel<X, Y, Form::kFromOutput>(chosen),
                    chosen);
  Layout& layout = launcher.layout;
  if (layout.clustered) {
    const int resident = launcher.resident_clusters();
    deal_rows(layout, work, resident);
    // Clusters that share multiprocessors all fit only if the GPU is empty when they are placed.
    // One that is left over runs after the rest (50% against 69% at width 12290, on an H200).
    launcher.overlaps =
        std::min(layout.row_blocks, resident) * layout.slices <= gpu.multiprocessors;
  }
  if (layout.row_blocks == 1 || (!problem.dweight && !problem.dbias)) return launcher.run(problem);

  T* partials = cuda.scratch.allocate<T>(layout.row_blocks * 2 * problem.width);
  launcher.run(problem, partials);
  finish_column_sums(cuda, problem, partials, layout.row_blocks);
}

}  // namespace apex::norm
