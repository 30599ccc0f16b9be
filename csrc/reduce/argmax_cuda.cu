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

// How a thread reads its columns: kLanes side by side, with kDepth elements of each in flight.
// kResidentBlocks of such threads fill a multiprocessor's registers.
template <int lanes, int depth, int resident_blocks, bool aligned = true>
struct ColumnReading {
  static constexpr int kLanes = lanes, kDepth = depth, kResidentBlocks = resident_blocks;
  static constexpr bool kAligned = aligned;
};

template <class S, class Reading, class T = MathOf<S>>
__global__ void __launch_bounds__(kBlockThreads, Reading::kResidentBlocks)
    column_kernel(const __grid_constant__ ColumnArguments<T> arguments) {
  constexpr int kLanes = Reading::kLanes;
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
  for (int first = 0; first < turns; first += Reading::kDepth) {
    Bits bits[Reading::kDepth];
#pragma unroll
    for (int k = 0; k < Reading::kDepth; ++k, next += step) {
      const bool exists = first + k < turns;
      if constexpr (!Reading::kAligned) {
        bits[k] = load_straddling<Bits>(next, 0, exists ? (1U << lanes) - 1 : 0);
      } else if (exists) {
        bits[k] = *reinterpret_cast<const Bits*>(next);
      }
    }
#pragma unroll
    for (int k = 0; k < Reading::kDepth; ++k) {
      if (first + k < turns) leaders.offer(bits[k], first + k);
    }
  }

  // Turning the block's results round in shared memory also makes their stores coalesce.
  __shared__ T all_keys[kBlockThreads * kLanes];
  __shared__ int all_places[kBlockThreads * kLanes];
  __shared__ int64_t all_columns[kBlockThreads];
  __shared__ int all_lanes[kBlockThreads];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    all_keys[thread * kLanes + i] = leaders.key(i);
    all_places[thread * kLanes + i] = leaders.turn(i) * blockDim.y + threadIdx.y;
  }
  all_columns[thread] = outer * problem.inner + column;
  all_lanes[thread] = lanes;
  const int width = blockDim.x * kLanes;
  fold_leaders(op, all_keys, all_places, blockDim.y, width, thread);
  for (int i = thread; i < width; i += kBlockThreads) {
    if (i % kLanes >= all_lanes[i / kLanes]) continue;
    results.put(all_columns[i / kLanes] + i % kLanes, slice, {origin + all_places[i], all_keys[i]});
  }
}

// The fewest slices whose blocks come in nearly full waves.
int64_t slices_that_fill(int64_t blocks_across, int64_t resident) {
  constexpr int kMostWaves = 4;
  for (int waves = 1; waves <= kMostWaves; ++waves) {
    const int64_t slices = waves * resident / blocks_across;
    if (5 * slices * blocks_across >= 4 * waves * resident) return slices;
  }
  return 1;
}

template <class S, class Reading, class T = MathOf<S>>
void reduce_columns(const Cuda& cuda, const ArgMaxProblem& problem) {
  constexpr int64_t kResident = kMultiprocessors * Reading::kResidentBlocks;
  constexpr int kWantedWaves = 8;
  // What repays a thread's share of the block's results, and a slice's partial results.
  constexpr int kLeastTurns = 32;
  constexpr int kLeastSliceLength = 256;
  const int64_t groups = ceil_div(problem.inner, Reading::kLanes);
  const int64_t across = problem.outer * groups;
  // Threads share a column to fill the GPU, and a long one also so that the last wave weighs less.
  const int64_t to_fill = kResident * kBlockThreads / across;
  const int64_t needed =
      std::clamp<int64_t>(to_fill, 1, ceil_div(problem.length, 2 * Reading::kDepth));
  const int64_t wanted =
      std::min(kWantedWaves * kResident * kBlockThreads / across, problem.length / kLeastTurns);
  const int x_shift = std::max(kBlockShift - ceil_log2(std::max(needed, wanted)),
                               std::min(ceil_log2(across), kWarpShift));
  const dim3 threads(1 << x_shift, kBlockThreads >> x_shift);
  const int64_t blocks_across = ceil_div(across, threads.x);
  const int64_t most_slices =
      std::max(ceil_div(needed, threads.y), problem.length / kLeastSliceLength);
  const int64_t slices = std::min(slices_that_fill(blocks_across, kResident), most_slices);
  const int slice_length = std::min(round_up(ceil_div(problem.length, slices), threads.y),
                                    int64_t{kMaxTurns} * threads.y);
  const Results results(cuda, ArgMax<T>(problem), problem.outer * problem.inner,
                        ceil_div(problem.length, slice_length));
  launch(cuda, column_kernel<S, Reading>, {block_count(blocks_across * results.slices), threads},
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
      using Shallow =
          ColumnReading<kLanes, 3, 6>;  // 99% against 85% for 3 fp32 classes, on an H200
      return problem.length <= Shallow::kDepth
                 ? reduce_columns<S, Shallow>(cuda, problem)
                 : reduce_columns<S, ColumnReading<kLanes, 6, 4>>(cuda, problem);
    }
    if (are_narrow(problem)) return reduce_narrow_columns<S>(cuda, problem);
    // So few columns would leave much of each pack idle.
    if constexpr (kLanes > 2) {
      if (problem.inner < 8) return reduce_columns<S, ColumnReading<1, 8, 6>>(cuda, problem);
    }
    reduce_columns<S, ColumnReading<kLanes, 4, 4, false>>(cuda, problem);
  });
}

}  // namespace apex::reduce
