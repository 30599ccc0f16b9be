// argmax down the columns of dense matrices whose rows are a few packs, whole or not. A block reads
// its part of a matrix as one stream, in whole rows at a turn, so each lane keeps its column.
#pragma once

#include <numeric>
#include <utility>

#include "reduce/leaders.cuh"
#include "reduce/rows.cuh"

namespace apex::reduce {

inline constexpr int kNarrowBatch = 6;
inline constexpr int kNarrowResidentBlocks = 4;

// The fewest whole packs that are also whole rows.
inline int64_t period_packs(const ArgMaxProblem& problem) {
  return problem.inner / std::gcd(problem.inner, kPackBytes / size_of(problem.dtype));
}

// A small matrix would not pay for the block's reduction.
inline bool are_narrow(const ArgMaxProblem& problem) {
  const int64_t bytes = problem.length * problem.inner * size_of(problem.dtype);
  return problem.length_stride == problem.inner && period_packs(problem) <= kBlockThreads &&
         bytes >= kNarrowBatch * kBlockThreads * kPackBytes;
}

template <class T>
struct NarrowArguments {
  Results<ArgMax<T>> results;
  ArgMaxProblem problem;
  Split split;
  int turn_packs;
  int wave_blocks;
};

template <class S, class T = MathOf<S>>
__global__ void __launch_bounds__(kBlockThreads, kNarrowResidentBlocks)
    narrow_kernel(const __grid_constant__ NarrowArguments<T> arguments) {
  constexpr int kLanes = Slice<S>::kLanes;
  const auto& [results, problem, split, turn_packs, wave_blocks] = arguments;
  const ArgMax<T>& op = results.op;
  const int inner = problem.inner;
  const Place place(split, blockIdx.x);
  const S* matrix = static_cast<const S*>(problem.data) + place.row * problem.outer_stride;
  const Slice<S> slice(split, matrix, problem.length * inner, place.slice);
  const auto* packs = reinterpret_cast<const uint4*>(matrix + slice.column(0));
  const auto pack_at = [&](int turn) { return turn * arguments.turn_packs + place.member; };
  await_prior_kernels();

  Leaders<S, kLanes> leaders(op);
  const uint4 lowest = splat<S>(op.key(-kInfinity<T>));
  const auto trimmed = [&](uint4 bits, int pack) {
    return keep_lanes<S>(bits, slice.touches(pack) ? slice.lanes(pack) : 0, lowest);
  };
  if (place.member < turn_packs) {
    for (int turn = 0; slice.reaches(pack_at(turn)); turn += kNarrowBatch) {
      // While this block folds its leaders, the one that takes its place can have its first batch
      // on the way (97% against 92% at 1000 x 49).
      if (threadIdx.x == 0 && !slice.reaches(pack_at(turn + kNarrowBatch)) && split.slices == 1 &&
          place.row + wave_blocks < problem.outer) {
        prefetch_range(matrix + wave_blocks * problem.outer_stride,
                       kNarrowBatch * turn_packs * kPackBytes);
      }
      // Only a batch's first pack can be the one that the matrix starts in.
      uint4 bits[kNarrowBatch];
#pragma unroll
      for (int k = 0; k < kNarrowBatch; ++k) {
        const int pack = pack_at(turn + k);
        bits[k] = lowest;
        if (k == 0 ? slice.touches(pack) : slice.fills(pack)) bits[k] = packs[pack];
      }
      if (!slice.fills(pack_at(turn))) bits[0] = trimmed(bits[0], pack_at(turn));
#pragma unroll
      for (int k = 0; k < kNarrowBatch; ++k) leaders.offer(bits[k], turn + k);
    }
    if (const int pack = slice.end_pack(); pack % turn_packs == place.member && slice.touches(pack))
      leaders.offer(trimmed(packs[pack], pack), pack / turn_packs);
  }

  // The lanes of one turn are rows of `inner` columns.
  __shared__ __align__(kPackBytes) T keys[kBlockThreads * kLanes];
  __shared__ __align__(kPackBytes) int positions[kBlockThreads * kLanes];
  share_leaders(leaders, keys, positions, place.member,
                [&](int turn, int lane) { return pack_at(turn) * kLanes + lane; });
  fold_leaders(op, keys, positions, turn_packs * kLanes / inner, inner, place.member);
  for (int i = place.member; i < inner; i += kBlockThreads) {
    // A lane that found nothing may name a position before the matrix.
    const int64_t position = slice.column(0) + positions[i];
    const int64_t index = keys[i] == -kInfinity<T> ? 0 : position / inner;
    results.put(place.row * inner + (position % inner + inner) % inner, place.slice,
                {index, keys[i]});
  }
}

// Weighs how full the waves of blocks are against what each slice spends on its partial results.
inline int64_t slices_that_fill(int64_t matrices, int64_t matrix_packs, int wave_blocks) {
  constexpr int kMostWaves = 6;
  constexpr double kPacksPerFold = 1024;
  std::pair best(kInfinity<double>, int64_t{1});
  for (int waves = 1; waves <= kMostWaves; ++waves) {
    const int64_t slices = waves * wave_blocks / matrices;
    const double empty = 1 - static_cast<double>(slices * matrices) / (waves * wave_blocks);
    if (slices > 0) best = std::min(best, {empty + slices * kPacksPerFold / matrix_packs, slices});
  }
  return best.second;
}

template <class S, class T = MathOf<S>>
void reduce_narrow_columns(const Cuda& cuda, const ArgMaxProblem& problem, int multiprocessors) {
  const int wave_blocks = multiprocessors * kNarrowResidentBlocks;
  const int period = period_packs(problem);
  const int turn_packs = kBlockThreads / period * period;
  Split split{kBlockShift};
  const int64_t packs = split.packs({problem.data, problem.dtype, problem.outer,
                                     problem.length * problem.inner, problem.outer_stride});
  const int64_t wanted = slices_that_fill(problem.outer, packs, wave_blocks);
  const int64_t turns = ceil_div(packs, wanted * turn_packs);
  split.slice_packs = turn_packs * std::min<int64_t>(round_up(turns, kNarrowBatch),
                                                     kMaxTurns / kNarrowBatch * kNarrowBatch);
  split.slices = ceil_div(packs, split.slice_packs);
  const Results results(cuda, ArgMax<T>(problem), problem.outer * problem.inner, split.slices);
  launch(cuda, narrow_kernel<S>, split.grid(problem.outer),
         {results, problem, split, turn_packs, wave_blocks});
  finish(cuda, results);
}

}  // namespace apex::reduce
