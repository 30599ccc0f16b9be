// Along the last axis, argmax is a row reduction. Along any other, small and narrow matrices have
// kernels of their own. In the rest, a thread follows kLanes neighbouring columns down the axis;
// blockDim.y threads and then slices share a long one.
#include <cstdlib>

#include "reduce/narrow_columns.cuh"
#include "reduce/small_matrices.cuh"

namespace apex::reduce {
namespace {

template <class T>
struct ColumnArguments {
  Results<ArgMax<T>> results;  // a "row" of which is one of our columns
  ArgMaxProblem problem;
  int64_t groups;  // of kLanes columns, along the inner axis; the last may have fewer
  int full_turns;
  int last_turn_rows;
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
  const auto& [results, problem, groups, full_turns, last_turn_rows] = arguments;
  const ArgMax<T>& op = results.op;
  const int slice = blockIdx.x % results.slices;
  const int64_t group = int64_t{blockIdx.x / results.slices} * blockDim.x + threadIdx.x;
  const int64_t outer = group / groups;
  const int64_t column = group % groups * kLanes;
  const int lanes = outer < problem.outer ? min(problem.inner - column, int64_t{kLanes}) : 0;
  // Slices take turns, so that the whole GPU reads near one place in memory.
  const int origin = slice * blockDim.y;
  const unsigned turn_rows = results.slices * blockDim.y;
  const auto first_element = [&](int64_t matrix, int64_t in_row) {
    return static_cast<const S*>(problem.data) + matrix * problem.outer_stride + in_row +
           (origin + threadIdx.y) * problem.length_stride;
  };
  const S* next = first_element(outer, column);
  const int64_t step = turn_rows * problem.length_stride;
  await_prior_kernels();

  Leaders<S, kLanes> leaders(op);
  const int turns = lanes > 0 ? full_turns + (origin + threadIdx.y < last_turn_rows ? 1 : 0) : 0;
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

  // While this block writes, the one that takes its place can have its first batch on the way. Only
  // unaligned packs gain, as fewer fit in flight (92% against 79% at 3 classes).
  if constexpr (!Reading::kAligned) {
    const int64_t later = group + kMultiprocessors * Reading::kResidentBlocks * blockDim.x;
    if (results.slices == 1 && later < problem.outer * groups) {
      next = first_element(later / groups, later % groups * kLanes);
#pragma unroll
      for (int k = 0; k < Reading::kDepth; ++k, next += step) {
        if (k < turns) prefetch_to_l2(next);
      }
    }
  }

  // Turning the block's results round in shared memory also makes their stores coalesce.
  __shared__ __align__(kPackBytes) T all_keys[kBlockThreads * kLanes];
  __shared__ __align__(kPackBytes) int all_places[kBlockThreads * kLanes];
  __shared__ int64_t all_columns[kBlockThreads];
  __shared__ int all_lanes[kBlockThreads];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  const auto in_row_order = [](int turn, int) -> int { return turn * kBlockThreads + threadIdx.y; };
  share_leaders(leaders, all_keys, all_places, thread, in_row_order);
  all_columns[thread] = outer * problem.inner + column;
  all_lanes[thread] = lanes;
  const int width = blockDim.x * kLanes;
  fold_leaders(op, all_keys, all_places, blockDim.y, width, thread);
  for (unsigned i = thread; i < width; i += blockDim.x * blockDim.y) {
    if (i % kLanes >= all_lanes[i / kLanes]) continue;
    const unsigned place = all_places[i];
    const int64_t row =
        int64_t{place / kBlockThreads} * turn_rows + (origin + place % kBlockThreads);
    results.put(all_columns[i / kLanes] + i % kLanes, slice, {row, all_keys[i]});
  }
}

template <class S, class Reading, class T = MathOf<S>>
void reduce_columns(const Cuda& cuda, const ArgMaxProblem& problem) {
  constexpr int64_t kResident = kMultiprocessors * Reading::kResidentBlocks;
  constexpr int kWantedWaves = 8;
  // What repays a thread's share of the block's results, and a slice's partial results.
  constexpr int kLeastTurns = 64;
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
  // Blocks of equal width, or the last could be mostly idle; and one, if it holds three whole rows.
  const int64_t blocks_across = 3 * across <= kBlockThreads ? 1 : ceil_div(across, 1 << x_shift);
  const unsigned width = ceil_div(across, blocks_across);
  const dim3 threads(width, kBlockThreads / width);
  const int64_t most_slices =
      std::max(ceil_div(needed, threads.y), problem.length / kLeastSliceLength);
  const int64_t slices = std::max(std::min(slices_that_fill(blocks_across, kResident), most_slices),
                                  ceil_div(problem.length, kMaxTurns * threads.y));
  const auto [full_turns, last_turn_rows] = std::div(problem.length, slices * threads.y);
  const Results results(cuda, ArgMax<T>(problem), problem.outer * problem.inner, slices);
  launch(
      cuda, column_kernel<S, Reading>, {block_count(blocks_across * results.slices), threads},
      {results, problem, groups, static_cast<int>(full_turns), static_cast<int>(last_turn_rows)});
  finish(cuda, results);
}

template <class S>
void reduce_aligned_columns(const Cuda& cuda, const ArgMaxProblem& problem) {
  constexpr int kLanes = Slice<S>::kLanes;
  // Short rows that share cache lines do better as one stream (91% against 79% at 5000 x 200).
  const int64_t row_packs = problem.inner / kLanes;
  if (are_narrow(problem) && row_packs < 64 && row_packs % 8 != 0)
    return reduce_narrow_columns<S>(cuda, problem);
  using Shallow = ColumnReading<kLanes, 3, 6>;  // 99% against 85% for 3 fp32 classes, on an H200
  if (problem.length <= Shallow::kDepth) return reduce_columns<S, Shallow>(cuda, problem);
  reduce_columns<S, ColumnReading<kLanes, 6, 4>>(cuda, problem);
}

template <class S>
void reduce_unaligned_columns(const Cuda& cuda, const ArgMaxProblem& problem) {
  constexpr int kLanes = Slice<S>::kLanes;
  if (are_narrow(problem)) return reduce_narrow_columns<S>(cuda, problem);
  // So few columns would leave much of each pack idle.
  if constexpr (kLanes > 2) {
    if (problem.inner < 8) return reduce_columns<S, ColumnReading<1, 8, 6>>(cuda, problem);
  }
  // Tall matrices want the most loads in flight that the registers allow, and others a last batch
  // that is nearly full. Each choice is worth about 5%.
  const int64_t length = problem.length;
  if (length >= 2048) return reduce_columns<S, ColumnReading<kLanes, 5, 4, false>>(cuda, problem);
  if (length >= 256 || round_up(length, 6) <= round_up(length, 4))
    return reduce_columns<S, ColumnReading<kLanes, 6, 3, false>>(cuda, problem);
  reduce_columns<S, ColumnReading<kLanes, 4, 4, false>>(cuda, problem);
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
    if (are_small(problem)) return reduce_small_matrices<S>(cuda, problem);
    const int64_t steps = problem.inner | problem.outer_stride | problem.length_stride;
    const bool aligned =
        (reinterpret_cast<uintptr_t>(problem.data) | steps * sizeof(S)) % kPackBytes == 0;
    aligned ? reduce_aligned_columns<S>(cuda, problem) : reduce_unaligned_columns<S>(cuda, problem);
  });
}

}  // namespace apex::reduce
