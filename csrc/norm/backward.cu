// The backward pass reads its inputs once. Its grid stays resident, so that each thread can sum
// its columns' weight gradients in registers and each block writes just one row of partial sums.
#include <utility>

#include "norm/launcher.cuh"
#include "norm/prefetch.cuh"

namespace apex::norm {
namespace {

// Adds up the block's teams, column by column, into `partial`.
template <class F, class T = typename F::T>
__device__ void write_partial_row(const F& fragment, const typename F::Values& sums, int64_t width,
                                  T* partial) {
  constexpr int kStep = kPackBytes / sizeof(T);
  T* const shared = dynamic_shared<T>();
  __syncthreads();
#pragma unroll
  for (int i = 0; i < F::kSize; i += kStep) {
    const int position = F::pack_offset(i / F::kLanes) + threadIdx.x * F::kLanes + i % F::kLanes;
    store_pack<kStep>(shared + threadIdx.y * F::span() + position, &sums[i]);
  }
  __syncthreads();

  // Teams differ in their shift only where a row is a single slice, which covers every column.
  const int64_t first_row = fragment.first_row - threadIdx.y;
  const int64_t begin = fragment.slice_begin(fragment.slice, first_row);
  const int64_t end = min(begin + F::span(), width);
  const int threads = blockDim.x * blockDim.y;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  for (int64_t column = max(begin, int64_t{0}) + thread; column < end; column += threads) {
    T total = 0;
    for (int team = 0; team < blockDim.y; ++team) {
      const int position = column - fragment.slice_begin(fragment.slice, first_row + team);
      total += shared[team * F::span() + position];
    }
    partial[column] = total;
  }
}

// X is how the normalised input and its gradients are stored, and Y the output and its gradient.
template <class X, class Y, bool kFromOutput>
__global__ void __launch_bounds__(kMaxBlockThreads, 1)
    backward_kernel(const __grid_constant__ Arguments<Backward> arguments) {
  using F = Fragment<sizeof(X), backward_packs(sizeof(X))>;
  using T = typename F::T;
  const Backward& problem = arguments.problem;
  const Layout& layout = arguments.layout;
  F fragment(problem, layout);
  Team<T> team(layout, arguments.exchange, fragment.slice);
  const int row_step = layout.row_blocks * blockDim.y;

  char* shared = dynamic_shared<char>();
  const Ring<F, std::conditional_t<kFromOutput, Y, X>> saved(fragment, problem.saved, layout.stages, shared);
  const Ring<F, Y> dy(fragment, problem.dy, layout.stages, shared);
  const Ring<F, X> dsum(fragment, problem.dsum, layout.stages, shared);
  const bool has_dsum = !kFromOutput && problem.dsum;
  const auto fetch = [&](int stage, int64_t row) {
    if (row < problem.rows) {
      saved.fetch(stage, row);
      dy.fetch(stage, row);
      if (has_dsum) dsum.fetch(stage, row);
    }
    commit_copies();
  };
  const auto statistic = [&](const void* values, int64_t row) {
    return values != nullptr && row < problem.rows ? static_cast<const T*>(values)[row] : 0;
  };

  await_prior_kernels();
#pragma unroll 1
  for (int stage = 0; stage < layout.stages; ++stage) fetch(stage, fragment.first_row + stage * row_step);
  T next_mean = statistic(problem.mean, fragment.first_row);
  T next_rstd = statistic(problem.rstd, fragment.first_row);
  typename F::Values scale;
  typename F::Values dweight = {};
  typename F::Values dbias = {};
#pragma unroll
  for (T& value : scale) value = problem.zero_centered || !problem.weight ? 1 : 0;
  fragment.read(problem.weight, [&](int i, T weight) { scale[i] += weight; });
  fragment.mask(scale);
  team.join();

  // All teams of a block go on until its first is done, since they share barriers.
  int stage = 0;
  for (int64_t row = fragment.first_row; row - threadIdx.y < problem.rows; row += row_step) {
    if (row >= problem.rows) fragment.retire();
    const T mean = std::exchange(next_mean, statistic(problem.mean, row + row_step));
    const T rstd = std::exchange(next_rstd, statistic(problem.rstd, row + row_step));

    typename F::Values normalized;
    await_copies(layout.stages - 1);
    saved.read(stage, normalized);
    if constexpr (kFromOutput) {
      fragment.read(problem.bias, [&](int i, T bias) { normalized[i] -= bias; });
#pragma unroll
      for (int i = 0; i < F::kSize; ++i) normalized[i] = unscale<T>(normalized[i], scale[i], problem.eps);
      fragment.mask(normalized);
    } else {
#pragma unroll
      for (T& value : normalized) value = (value - mean) * rstd;
    }

    // dy is zero outside the row, so nothing there reaches a sum.
    typename F::Values h;
    dy.read(stage, h);
#pragma unroll
    for (int i = 0; i < F::kSize; ++i) {
      dweight[i] += h[i] * normalized[i];
      dbias[i] += h[i];
      h[i] *= scale[i];
    }
    Pair<T> sums = team.sum(Pair<T>{sum_of<F::kSize>([&](int i) { return h[i]; }),
                                    sum_of<F::kSize>([&](int i) { return h[i] * normalized[i]; })});
    if (layout.slices == 1 || team.share(row, sums)) {
      if (layout.slices > 1) sums = team.sum_slices(row, [](int, Pair<T> other) { return other; });
      const T per_column = arguments.per_column;
      const InputGradient<T> gradient(problem.centered, rstd, sums.first * per_column,
                                      sums.second * per_column);
#pragma unroll
      for (int i = 0; i < F::kSize; ++i) h[i] = gradient(h[i], normalized[i]);
      if (has_dsum) {
        typename F::Values passed;
        dsum.read(stage, passed);
#pragma unroll
        for (int i = 0; i < F::kSize; ++i) h[i] += passed[i];
      }
      if (problem.dx) fragment.template write<X>(problem.dx, row, h);
      if (sizeof(Y) < sizeof(X) && problem.dx_narrow) {
        fragment.template write<Y>(problem.dx_narrow, row, h);
      }
    }
    fetch(stage, row + layout.stages * row_step);
    stage = stage + 1 == layout.stages ? 0 : stage + 1;
  }

  if (arguments.exchange.phase == Phase::kPublish) return;
  T* partial = static_cast<T*>(arguments.partials) + fragment.row_block * 2 * problem.width;
  if (problem.dweight) write_partial_row(fragment, dweight, problem.width, partial);
  if (problem.dbias) write_partial_row(fragment, dbias, problem.width, partial + problem.width);
}

struct ColumnSums {
  const void* partials;
  int rows;
  int64_t width;
  Vector results[2];
};

constexpr int kSumRows = 16;

template <class T>
__global__ void __launch_bounds__(kWarpSize* kSumRows)
    column_sum_kernel(const __grid_constant__ ColumnSums sums) {
  __shared__ T totals[kSumRows][kWarpSize];
  const Vector& result = sums.results[blockIdx.y];
  const int64_t column = int64_t{blockIdx.x} * kWarpSize + threadIdx.x;
  const bool active = result && column < sums.width;
  const T* partials = static_cast<const T*>(sums.partials) + blockIdx.y * sums.width + column;

  await_prior_kernels();
  T total = 0;
  if (active) {
    constexpr int kBatch = 9;  // one batch of loads covers the rows of an H100's 132 blocks
    for (int first = threadIdx.y; first < sums.rows; first += kBatch * kSumRows) {
      total += sum_of<kBatch>([&](int i) {
        const int row = first + i * kSumRows;
        return row < sums.rows ? partials[row * 2 * sums.width] : 0;
      });
    }
  }
  totals[threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  if (!active || threadIdx.y != 0) return;
  total = sum_of<kSumRows>([&](int i) { return totals[i][threadIdx.x]; });
  store_element(result.data, result.dtype, column, total);
}

Kernel<Backward> choose_kernel(const Backward& problem) {
  Kernel<Backward> kernel = nullptr;
  dispatch(problem.input_dtype, [&]<class X>(Type<X>) {
    dispatch(problem.dy.dtype, [&]<class Y>(Type<Y>) {
      if constexpr (has_backward(kDTypeOf<X>, kDTypeOf<Y>)) {
        kernel = problem.from_output ? backward_kernel<X, Y, true> : backward_kernel<X, Y, false>;
      }
    });
  });
  return kernel;
}

}  // namespace

void run(const Cuda& cuda, const Backward& problem) {
  const Workload work = {problem.rows, problem.width, size_of(problem.input_dtype)};
  const int input_bytes =
      size_of(problem.saved.dtype) + size_of(problem.dy.dtype) + size_of(problem.dsum.dtype);
  const Gpu gpu = current_gpu();
  Launcher launcher(cuda, gpu, choose_kernel(problem), backward_layout(work, input_bytes, gpu));
  Layout& layout = launcher.layout;
  if (layout.clustered) {
    const int limit = launcher.resident_clusters();
    if (limit < layout.row_blocks) layout.row_blocks = resident_row_blocks(work, 1, limit);
  }
  if (!problem.dweight && !problem.dbias) return launcher.run(problem);

  dispatch_math(problem.dy.dtype, [&]<class T>(Type<T>) {
    const int rows = layout.row_blocks;
    T* partials = cuda.scratch.allocate<T>(rows * 2 * problem.width);
    launcher.run(problem, partials);
    const dim3 blocks(ceil_div(problem.width, kWarpSize), problem.dbias ? 2 : 1);
    launch(cuda, column_sum_kernel<T>, {blocks, dim3(kWarpSize, kSumRows)},
           {partials, rows, problem.width, {problem.dweight, problem.dbias}});
  });
}

}  // namespace apex::norm
