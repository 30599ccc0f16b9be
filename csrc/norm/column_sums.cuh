// The weight and bias gradients: from each thread's sums to a partial row per block, and from those
// to the results. The order is fixed, so reruns are bitwise equal.
#pragma once

#include "core/launch.cuh"
#include "norm/prefetch.cuh"

namespace apex::norm {

// Adds up the block's teams in the memory that its stages no longer need.
// `partials` is [row blocks][2][width], or null if the one row block's sums are the results.
template <class F, class T>
__device__ void write_partial_sums(const F& fragment, const Backward& problem,
                                   const T (&dweight)[F::kSize], const T (&dbias)[F::kSize],
                                   T* partials) {
  constexpr int kStep = kPackBytes / sizeof(T);
  const int teams = blockDim.y;
  T* const shared = dynamic_shared<T>();
  __syncthreads();
#pragma unroll
  for (int i = 0; i < F::kSize; i += kStep) {
    const int position =
        F::pack_offset(i / F::kLanes) + fragment.member * F::kLanes + i % F::kLanes;
    store_pack<kStep>(shared + threadIdx.y * F::span() + position, &dweight[i]);
    store_pack<kStep>(shared + (teams + threadIdx.y) * F::span() + position, &dbias[i]);
  }
  __syncthreads();

  // Teams differ in their shift only where a row is a single slice, which covers every column.
  constexpr int kJob = F::kRagged ? 1 : kStep;
  const int64_t first_row = fragment.first_row + threadIdx.y;
  const int64_t begin = fragment.slice_begin(fragment.slice, first_row);
  const int first = static_cast<int>(max(-begin, int64_t{0}));
  const int count = static_cast<int>(min(problem.width - begin, int64_t{F::span()})) - first;
  const int end = problem.dbias ? 2 * count : count;
  for (int job = thread_in_block() * kJob; job < end; job += block_threads() * kJob) {
    const int array = job < count ? 0 : 1;
    const int position = first + job - array * count;
    const T* source = shared + array * teams * F::span() + position - fragment.shift(first_row);
    T totals[kJob] = {};
#pragma unroll 4
    for (int team = 0; team < teams; ++team) {
      T values[kJob];
      load_pack<kJob>(source + team * F::span() + fragment.shift(first_row - team), values);
#pragma unroll
      for (int i = 0; i < kJob; ++i) totals[i] += values[i];
    }
    const int64_t column = begin + position;
    if (partials != nullptr) {
      store_pack<kJob>(partials + (fragment.row_block * 2 + array) * problem.width + column,
                       totals);
    } else {
      const Vector& result = array == 0 ? problem.dweight : problem.dbias;
      if (!result) continue;
      dispatch_operand<T>(result.dtype, [&]<class S>(Type<S>) {
        store_pack<kJob>(static_cast<S*>(result.data) + column, totals);
      });
    }
  }
}

template <class T>
struct ColumnSums {
  const T* partials;
  int rows;
  int64_t width;
  Vector results[2];
};

// Each thread's loads go out as one batch; the block has as many rows of threads as that takes.
inline constexpr int kColumnBatch = 12;

template <class T>
__global__ void __launch_bounds__(kWarpSize* kWarpSize)
    column_sum_kernel(const __grid_constant__ ColumnSums<T> sums) {
  __shared__ T totals[kWarpSize][kWarpSize];
  const Vector& result = sums.results[blockIdx.y];
  const int64_t column = int64_t{blockIdx.x} * kWarpSize + threadIdx.x;
  const bool active = result && column < sums.width;
  const T* partials = sums.partials + blockIdx.y * sums.width + column;

  await_prior_kernels();
  T total = 0;
  for (int first = threadIdx.y; active && first < sums.rows; first += kColumnBatch * blockDim.y) {
    T batch[kColumnBatch];
#pragma unroll
    for (int i = 0; i < kColumnBatch; ++i) {
      const int row = first + i * blockDim.y;
      batch[i] = row < sums.rows ? partials[row * 2 * sums.width] : 0;
    }
#pragma unroll
    for (int i = 0; i < kColumnBatch; ++i) total += batch[i];
  }
  totals[threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  if (!active || threadIdx.y != 0) return;
  for (int y = 1; y < blockDim.y; ++y) total += totals[y][threadIdx.x];
  store_element(result.data, result.dtype, column, total);
}

template <class T>
void finish_column_sums(const Cuda& cuda, const Backward& problem, const T* partials, int rows) {
  const dim3 blocks(ceil_div(problem.width, kWarpSize), problem.dbias ? 2 : 1);
  const dim3 threads(kWarpSize, std::min(ceil_div(rows, kColumnBatch), kWarpSize));
  launch(cuda, column_sum_kernel<T>, {blocks, threads},
         {partials, rows, problem.width, {problem.dweight, problem.dbias}});
}

}  // namespace apex::norm
