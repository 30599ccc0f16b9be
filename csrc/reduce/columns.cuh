// argmax down the columns of any matrices. A thread follows neighbouring columns down the axis;
// blockDim.y threads and then slices share a long one.
#pragma once

#include <cstdlib>

#include "reduce/column_layout.cuh"
#include "reduce/rows.cuh"

namespace apex::reduce {

template <class T>
struct ColumnArguments {
  Results<ArgMax<T>> results;  // a "row" of which is one of our columns
  ArgMaxProblem problem;
  int64_t groups;
  int block_groups;
  int wave_blocks;
  int full_turns;
  int last_turn_rows;
};

// A miss brings the whole cache line, whose rest a neighbouring block is about to read.
__device__ __forceinline__ uint4 load_with_line(const void* address) {
  uint4 bits;
  asm volatile("ld.global.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "l"(address));
  return bits;
}

template <class S, class Reading, bool kWholeLines, class T = MathOf<S>>
__global__ void __launch_bounds__(Reading::kMostThreads,
                                  Reading::kResidentThreads / Reading::kMostThreads)
    column_kernel(const __grid_constant__ ColumnArguments<T> arguments) {
  constexpr int kLanes = Reading::kLanes, kDepth = Reading::kDepth;
  constexpr Loads kLoads = Reading::kLoads;
  using Bits = Word<kLanes * sizeof(S)>;
  const auto& [results, problem, groups, block_groups, wave_blocks, full_turns, last_turn_rows] =
      arguments;
  const ArgMax<T>& op = results.op;
  const int slice = blockIdx.x % results.slices;
  const int64_t group = int64_t{blockIdx.x / results.slices} * block_groups + threadIdx.x;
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
  const int skew = kLoads == Loads::kSkewed ? skew_of(first_element(outer, column)) : 0;
  const S* next = first_element(outer, column - skew);
  const int64_t step = turn_rows * problem.length_stride;
  await_prior_kernels();

  Leaders<S, kLanes> leaders(op);
  const bool reads = outer < problem.outer && lanes + skew > 0;
  const int turns = reads ? full_turns + (origin + threadIdx.y < last_turn_rows ? 1 : 0) : 0;
  // Over a long column, warps would drift apart and so scatter their reads over the memory's pages.
  constexpr bool kInStep = kLoads == Loads::kSkewed;
  for (int first = 0; first < (kInStep ? full_turns + 1 : turns); first += kDepth) {
    if constexpr (kInStep) __syncthreads();
    Bits bits[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k, next += step) {
      const bool exists = first + k < turns;
      if constexpr (kLoads == Loads::kStraddling) {
        bits[k] = load_straddling<Bits>(next, 0, exists ? (1U << lanes) - 1 : 0);
      } else if constexpr (kWholeLines) {
        if (exists) bits[k] = load_with_line(next);
      } else if (exists) {
        bits[k] = *reinterpret_cast<const Bits*>(next);
      }
    }
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      if (first + k < turns) leaders.offer(bits[k], first + k);
    }
  }

  // While this block writes, the one that takes its place can have its first batch on the way. Only
  // unaligned packs gain, as fewer fit in flight (92% against 79% at 3 classes).
  if constexpr (kLoads == Loads::kStraddling) {
    const int64_t later = group + wave_blocks * blockDim.x;
    if (results.slices == 1 && later < problem.outer * groups) {
      next = first_element(later / groups, later % groups * kLanes);
#pragma unroll
      for (int k = 0; k < kDepth; ++k, next += step) {
        if (k < turns) prefetch_to_l2(next);
      }
    }
  }

  // Turning the block's results round in shared memory also makes their stores coalesce.
  T* const all_keys = dynamic_shared<T>();
  int* const all_places = reinterpret_cast<int*>(all_keys + blockDim.x * blockDim.y * kLanes);
  __shared__ int64_t all_columns[kBlockThreads];
  __shared__ int all_lanes[kBlockThreads];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  constexpr int kMostHeight = Reading::kMostThreads;
  const auto in_row_order = [](int turn, int) -> int { return turn * kMostHeight + threadIdx.y; };
  if constexpr (kLoads == Loads::kSkewed) {
    const bool starts_row = threadIdx.x == 0 || column == 0;
    share_skewed_leaders(leaders, all_keys, all_places, thread, skew, starts_row, in_row_order);
  } else {
    share_leaders(leaders, all_keys, all_places, thread, in_row_order);
  }
  if (threadIdx.y == 0) {
    all_columns[thread] = outer * problem.inner + column;
    all_lanes[thread] = threadIdx.x < block_groups ? max(lanes, 0) : 0;
  }
  const int width = blockDim.x * kLanes;
  fold_leaders(op, all_keys, all_places, blockDim.y, width, thread);
  for (unsigned i = thread; i < width; i += blockDim.x * blockDim.y) {
    if (i % kLanes >= all_lanes[i / kLanes]) continue;
    const unsigned place = all_places[i];
    const int64_t row = int64_t{place / kMostHeight} * turn_rows + (origin + place % kMostHeight);
    results.put(all_columns[i / kLanes] + i % kLanes, slice, {row, all_keys[i]});
  }
}

template <class S, class Reading, class T = MathOf<S>>
void reduce_columns(const Cuda& cuda, const ArgMaxProblem& problem, const ColumnLayout& layout) {
  constexpr bool kSkewed = Reading::kLoads == Loads::kSkewed;
  const auto [full_turns, last_turn_rows] =
      std::div(problem.length, int64_t{layout.slices} * layout.threads.y);
  const Results results(cuda, ArgMax<T>(problem), problem.outer * problem.inner, layout.slices);
  const size_t leaders = layout.threads.x * layout.threads.y * Reading::kLanes;
  Grid grid{block_count(layout.blocks(problem)), layout.threads,
            leaders * (sizeof(T) + sizeof(int))};
  // A single wave of long columns would crowd onto the multiprocessors that a call before it leaves
  // first (87% against 99%). A sliced call ends in a small kernel, and so leaves them all at once.
  const int blocks = grid.blocks.x;
  const bool is_one_wave = blocks > layout.wave_blocks / 2 && blocks <= layout.wave_blocks;
  grid.overlaps = !(kSkewed && is_one_wave && layout.slices == 1);
  // Of a few columns cut from a wide matrix, half a line is enough.
  constexpr int kLine = 128 / sizeof(S);
  const bool needs_lines = problem.inner > kLine / 2 || problem.length_stride < kLine;
  launch(cuda, needs_lines ? column_kernel<S, Reading, kSkewed> : column_kernel<S, Reading, false>,
         grid,
         {results, problem, layout.groups, layout.block_groups, layout.wave_blocks,
          static_cast<int>(full_turns), static_cast<int>(last_turn_rows)});
  finish(cuda, results);
}

}  // namespace apex::reduce
