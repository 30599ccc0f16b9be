// Along the last axis, argmax is a row reduction. Along any other, a thread follows kLanes
// neighbouring columns down the axis; blockDim.y threads and then slices share a long one.
#include "reduce/narrow_columns.cuh"

namespace apex::reduce {
namespace {

template <class T>
struct ColumnArguments {
  Results<ArgMax<T>> results;  // a "row" of which is one of our columns
  ArgMaxProblem problem;
  int64_t groups;  // of kLanes columns, along the inner axis; the last may have fewer
  int slice_length;
};

// Elements of a column that a thread has in flight.
template <int kLanes>
constexpr int kDepth = kLanes > 1 ? kBatch : 16;

// A block reads part of a row, and unaligned parts fetch the sectors at their ends twice. So those
// get blocks that are twice as wide.
template <bool kAligned>
constexpr int kWidening = kAligned ? 0 : 1;
template <bool kAligned>
constexpr int kThreads = kBlockThreads << kWidening<kAligned>;

template <class S, int kLanes, bool kAligned, class T = MathOf<S>>
__global__ void __launch_bounds__(kThreads<kAligned>, kColumnResidentBlocks >> kWidening<kAligned>)
    column_kernel(const __grid_constant__ ColumnArguments<T> arguments) {
  using Bits = Word<kLanes * sizeof(S)>;
  const auto& [results, problem, groups, slice_length] = arguments;
  const ArgMax<T>& op = results.op;
  const int slice = blockIdx.x % results.slices;
  const int64_t group = int64_t{blockIdx.x / results.slices} * blockDim.x + threadIdx.x;
  const int64_t outer = group / groups;
  const int64_t column = group % groups * kLanes;
  const int lanes = outer < problem.outer ? min(problem.inner - column, int64_t{kLanes}) : 0;
  const int64_t origin = int64_t{slice} * slice_length;
  const int length = lanes > 0 ? min(problem.length - origin, int64_t{slice_length}) : 0;
  const S* next = static_cast<const S*>(problem.data) + outer * problem.outer_stride + column +
                  (origin + threadIdx.y) * problem.length_stride;
  const int64_t step = blockDim.y * problem.length_stride;
  await_prior_kernels();

  Leaders<S, kLanes> leaders(op);
  const int turns = ceil_div(max(length - static_cast<int>(threadIdx.y), 0), blockDim.y);
  for (int first = 0; first < turns; first += kDepth<kLanes>) {
    Bits bits[kDepth<kLanes>];
#pragma unroll
    for (int k = 0; k < kDepth<kLanes>; ++k, next += step) {
      const bool exists = first + k < turns;
      if constexpr (!kAligned) {
        bits[k] = load_straddling<Bits>(next, 0, exists ? (1U << lanes) - 1 : 0);
      } else if (exists) {
        bits[k] = *reinterpret_cast<const Bits*>(next);
      }
    }
#pragma unroll
    for (int k = 0; k < kDepth<kLanes>; ++k) {
      if (first + k < turns) leaders.offer(bits[k], first + k);
    }
  }

  // Turning the block's results round in shared memory also makes their stores coalesce.
  __shared__ T all_keys[kThreads<kAligned> * kLanes];
  __shared__ int all_places[kThreads<kAligned> * kLanes];
  __shared__ int64_t all_columns[kThreads<kAligned>];
  __shared__ int all_lanes[kThreads<kAligned>];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    all_keys[thread * kLanes + i] = leaders.key(i);
    all_places[thread * kLanes + i] = leaders.turn(i) * blockDim.y + threadIdx.y;
  }
  all_columns[thread] = outer * problem.inner + column;
  all_lanes[thread] = lanes;
  __syncthreads();
  const int width = blockDim.x * kLanes;
  for (int i = thread; i < width; i += kThreads<kAligned>) {
    if (i % kLanes >= all_lanes[i / kLanes]) continue;
    typename ArgMax<T>::State state{origin + all_places[i], all_keys[i]};
    for (int j = i + width; j < kThreads<kAligned> * kLanes; j += width) {
      state = op(state, {origin + all_places[j], all_keys[j]});
    }
    results.put(all_columns[i / kLanes] + i % kLanes, slice, state);
  }
}

template <class S, int kLanes, bool kAligned, class T = MathOf<S>>
void reduce_columns(const Cuda& cuda, const ArgMaxProblem& problem) {
  constexpr int64_t kWantedThreads = kColumnBlocks * kBlockThreads;
  const int64_t groups = ceil_div(problem.inner, kLanes);
  const int64_t across = problem.outer * groups;
  const int64_t along =
      std::clamp<int64_t>(kWantedThreads / across, 1, ceil_div(problem.length, 2 * kDepth<kLanes>));
  const int x_shift = std::max(ceil_log2(kThreads<kAligned>) - ceil_log2(along),
                               std::min(ceil_log2(across), kWarpShift + kWidening<kAligned>));
  const dim3 threads(1 << x_shift, kThreads<kAligned> >> x_shift);
  const int slice_length = round_up(std::min(ceil_div(problem.length, ceil_div(along, threads.y)),
                                             int64_t{kMaxTurns} * threads.y),
                                    threads.y * kDepth<kLanes>);
  const Results results(cuda, ArgMax<T>(problem), problem.outer * problem.inner,
                        ceil_div(problem.length, slice_length));
  launch(cuda, column_kernel<S, kLanes, kAligned>,
         {block_count(ceil_div(across, threads.x) * results.slices), threads},
         {results, problem, groups, slice_length});
  finish(cuda, results);
}

}  // namespace

void run(const Cuda& cuda, const ArgMaxProblem& problem) {
  dispatch_number(problem.dtype, [&]<class S>(Type<S>) {
    if (problem.inner == 1) {
      const ArgMax<MathOf<S>> op(problem);
      const Rows rows = problem.rows();
      return are_short(rows) ? reduce_short_rows<S>(cuda, op, rows)
                             : reduce_long_rows<S>(cuda, op, rows);
    }
    constexpr int kLanes = Slice<S>::kLanes;
    const int64_t steps = problem.inner | problem.outer_stride | problem.length_stride;
    if ((reinterpret_cast<uintptr_t>(problem.data) | steps * sizeof(S)) % kPackBytes == 0) {
      return reduce_columns<S, kLanes, true>(cuda, problem);
    }
    if (are_narrow(problem)) return reduce_narrow_columns<S>(cuda, problem);
    // Single elements of 16 bits keep too few bytes in flight.
    if constexpr (sizeof(S) == 2) {
      if (problem.inner >= kWarpSize * 2) return reduce_columns<S, kLanes, false>(cuda, problem);
    }
    reduce_columns<S, 1, true>(cuda, problem);
  });
}

}  // namespace apex::reduce
