// argmax down the columns of small, dense matrices, whatever their width. A block copies
// neighbouring matrices to shared memory as one, and then a thread or a few take a column.
#pragma once

#include "core/divisor.h"
#include "reduce/leaders.cuh"
#include "reduce/short_rows.cuh"

namespace apex::reduce {

// Within the shared memory that a block gets by default.
inline constexpr int kMaxSmallMatrixBytes = 47 << 10;
// Wider ones have few rows, and a block would spend most of its life on writing results.
inline constexpr int kMaxSmallMatrixWidth = 2048;

inline bool are_small(const ArgMaxProblem& problem) {
  const int64_t elements = problem.length * problem.inner;
  return problem.length_stride == problem.inner && problem.inner <= kMaxSmallMatrixWidth &&
         (problem.outer == 1 || problem.outer_stride == elements) &&
         elements * size_of(problem.dtype) <= kMaxSmallMatrixBytes;
}

template <class T>
struct SmallMatrixArguments {
  ArgMax<T> op;
  ArgMaxProblem problem;
  Divisor columns_per_matrix;
  int block_matrices;
  int lead_matrices;
  int team_shift;
};

template <class S, bool kShuffled, class T = MathOf<S>>
__global__ void __launch_bounds__(kBlockThreads)
    small_matrix_kernel(const __grid_constant__ SmallMatrixArguments<T> arguments) {
  const auto& [op, problem, columns_per_matrix, block_matrices, lead_matrices, team_shift] =
      arguments;
  const int length = problem.length;
  const int inner = problem.inner;
  const int elements = length * inner;
  const int64_t first = int64_t{blockIdx.x} * block_matrices;
  const int matrices = min(problem.outer - first, int64_t{block_matrices});
  const S* start = static_cast<const S*>(problem.data) + first * elements;
  await_prior_kernels();
  const Staged staged{dynamic_shared<uint4>(), kShuffled ? Staged::kShuffle : 0};
  const int skew = staged.start_copies(start, matrices * elements);
  if (threadIdx.x == 0 && first + lead_matrices + block_matrices <= problem.outer)
    prefetch_range(start + lead_matrices * elements, block_matrices * elements * sizeof(S));
  await_copies<0>();
  __syncthreads();

  // A warp's threads stay together for the shuffles; those past the last column repeat it.
  const int team = 1 << team_shift;
  const int member = threadIdx.x & (team - 1);
  const int threads = matrices * inner << team_shift;
  for (int thread = threadIdx.x; (thread & -kWarpSize) < threads; thread += blockDim.x) {
    const int column = min(thread, threads - 1) >> team_shift;
    int next =
        skew + columns_per_matrix.quotient(column) * (elements - inner) + column + member * inner;
    Leaders<S, 1> leader(op);
#pragma unroll 4
    for (int row = member; row < length; row += team, next += team * inner)
      leader.offer(bit_cast<Word<sizeof(S)>>(staged.at<S>(next)), row);
    const auto best =
        reduce_lanes(team, typename ArgMax<T>::State{leader.turn(0), leader.key(0)}, op);
    if (thread == column << team_shift) op.finish(first * inner + column, best);
  }
}

// Of the first warp's first reads.
template <class S>
int column_conflicts(const ArgMaxProblem& problem, int team_shift, bool shuffled) {
  const int inner = problem.inner;
  std::array<int, kWarpSize> places;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const int column = lane >> team_shift;
    const int row = column / inner * problem.length + lane - (column << team_shift);
    places[lane] =
        Staged::place_of<S>(row * inner + column % inner, shuffled ? Staged::kShuffle : 0);
  }
  std::ranges::sort(places);  // lanes of different teams can share a word
  return bank_conflicts([&](int i) { return places[i] * int{sizeof(S)}; });
}

template <class S, class T = MathOf<S>>
void reduce_small_matrices(const Cuda& cuda, const ArgMaxProblem& problem, int multiprocessors) {
  constexpr int kWantedBytes = 20 << 10;  // so that a block moves 10 KB or more
  const int bytes = problem.length * problem.inner * sizeof(S);
  const int64_t spread = ceil_div(problem.outer, multiprocessors);
  const int result_bytes = problem.inner * sizeof(int64_t);
  const int matrices = std::clamp<int64_t>(kWantedBytes / (bytes + result_bytes), 1, spread);
  // Shuffling costs more than so many (98% against 89% at 272 x 4).
  constexpr int kBearableConflicts = 4;
  int team_shift = std::min(
      ceil_log2(ceil_div<int64_t>(kReducingThreads, matrices * problem.inner)), kWarpShift);
  const bool shuffled = column_conflicts<S>(problem, team_shift, false) > kBearableConflicts;
  // It is not enough for sizes such as 128 x 2; with larger teams, a warp has fewer matrices.
  while (shuffled && team_shift < kWarpShift &&
         column_conflicts<S>(problem, team_shift, true) > kBearableConflicts)
    ++team_shift;
  launch(cuda, shuffled ? small_matrix_kernel<S, true> : small_matrix_kernel<S, false>,
         {block_count(ceil_div(problem.outer, matrices)), kBlockThreads,
          round_up<size_t>(matrices * bytes + kPackBytes, 128)},
         {ArgMax<T>(problem), problem, Divisor(problem.inner), matrices, kLeadBytes / bytes,
          team_shift});
}

}  // namespace apex::reduce
