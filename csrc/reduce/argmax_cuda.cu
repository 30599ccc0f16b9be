// Along the last axis, argmax is a row reduction. Along any other, a thread follows kLanes
// neighbouring columns down the axis; blockDim.y threads and then slices share a long one.
#include "reduce/argmax.h"
#include "reduce/rows.cuh"

namespace apex::reduce {
namespace {

template <class T>
struct ColumnArguments {
  Results<ArgMax<T>> results;  // a "row" of which is one of our columns
  ArgMaxProblem problem;
  int slice_length;
};

// Elements of a column that a thread has in flight.
template <int kLanes>
constexpr int kDepth = kLanes > 1 ? kBatch : 16;

template <class S, int kLanes, class T = MathOf<S>>
__global__ void __launch_bounds__(kBlockThreads, 4)
    column_kernel(const __grid_constant__ ColumnArguments<T> arguments) {
  using Bits = Word<kLanes * sizeof(S)>;
  const auto& [results, problem, slice_length] = arguments;
  const ArgMax<T>& op = results.op;
  const int width = blockDim.x * kLanes;
  const int slice = blockIdx.x % results.slices;
  const int64_t first_column = int64_t{blockIdx.x / results.slices} * width;
  const int64_t column = first_column + threadIdx.x * kLanes;
  const int64_t origin = int64_t{slice} * slice_length;
  const int length =
      column < results.rows ? min(problem.length - origin, int64_t{slice_length}) : 0;
  const S* next = static_cast<const S*>(problem.data) +
                  column / problem.inner * problem.outer_stride + column % problem.inner +
                  (origin + threadIdx.y) * problem.length_stride;
  const int64_t step = blockDim.y * problem.length_stride;
  await_prior_kernels();

  T keys[kLanes];
  int places[kLanes] = {};
#pragma unroll
  for (T& key : keys) key = -kInfinity<T>;
  for (int first = threadIdx.y; first < length; first += kDepth<kLanes> * blockDim.y) {
    Bits bits[kDepth<kLanes>];
#pragma unroll
    for (int k = 0; k < kDepth<kLanes>; ++k, next += step) {
      if (first + k * blockDim.y < length) bits[k] = *reinterpret_cast<const Bits*>(next);
    }
#pragma unroll
    for (int k = 0; k < kDepth<kLanes>; ++k) {
      const int place = first + k * blockDim.y;
      T values[kLanes];
      unpack<S, kLanes>(bits[k], values);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        if ((place < length) & beats(op.key(values[i]), keys[i])) {
          keys[i] = op.key(values[i]);
          places[i] = place;
        }
      }
    }
  }

  // Turning the block's results round in shared memory also makes their stores coalesce.
  __shared__ T all_keys[kBlockThreads * kLanes];
  __shared__ int all_places[kBlockThreads * kLanes];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    all_keys[thread * kLanes + i] = keys[i];
    all_places[thread * kLanes + i] = places[i];
  }
  __syncthreads();
  for (int i = thread; i < width && first_column + i < results.rows; i += kBlockThreads) {
    typename ArgMax<T>::State state{origin + all_places[i], all_keys[i]};
    for (int j = i + width; j < kBlockThreads * kLanes; j += width) {
      state = op(state, {origin + all_places[j], all_keys[j]});
    }
    results.put(first_column + i, slice, state);
  }
}

template <class S, int kLanes, class T = MathOf<S>>
void reduce_columns(const Cuda& cuda, const ArgMaxProblem& problem) {
  const int64_t kWantedThreads = knob("K_THREADS", 1 << 17);  // fills an H100 once
  constexpr int64_t kMaxSliceLength = 1 << 30;
  const int64_t columns = problem.outer * problem.inner;
  const int64_t across = columns / kLanes;
  const int64_t along =
      std::clamp<int64_t>(kWantedThreads / across, 1, ceil_div(problem.length, 2 * kDepth<kLanes>));
  const int x_shift =
      std::max(kBlockShift - ceil_log2(along), std::min(ceil_log2(across), kWarpShift));
  const dim3 threads(1 << x_shift, kBlockThreads >> x_shift);
  const int slice_length =
      round_up(std::min(ceil_div(problem.length, ceil_div(along, threads.y)), kMaxSliceLength),
               threads.y * kDepth<kLanes>);
  const Results results(cuda, ArgMax<T>(problem), columns, ceil_div(problem.length, slice_length));
  launch(cuda, column_kernel<S, kLanes>,
         {block_count(ceil_div(across, threads.x) * results.slices), threads},
         {results, problem, slice_length});
  finish(cuda, results);
}

}  // namespace

void run(const Cuda& cuda, const ArgMaxProblem& problem) {
  dispatch_number(problem.dtype, [&]<class S>(Type<S>) {
    if (problem.inner == 1) return reduce_rows<S>(cuda, ArgMax<MathOf<S>>(problem), problem.rows());
    const int64_t steps = problem.inner | problem.outer_stride | problem.length_stride;
    if ((reinterpret_cast<uintptr_t>(problem.data) | steps * sizeof(S)) % kPackBytes == 0) {
      reduce_columns<S, kPackBytes / sizeof(S)>(cuda, problem);
    } else {
      reduce_columns<S, 1>(cuda, problem);
    }
  });
}

}  // namespace apex::reduce
