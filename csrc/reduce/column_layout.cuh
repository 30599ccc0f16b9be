// How blocks share out the columns of matrices, in groups of as many as a thread reads at once.
#pragma once

#include <numeric>

#include "reduce/leaders.cuh"

namespace apex::reduce {

enum class Loads {
  kAligned,
  kStraddling,  // a thread pieces its columns together from halves of packs
  kSkewed,      // whole packs, wherever rows start; the lanes find their columns at the end
};

// How a thread reads its columns: kLanes side by side, with kDepth elements of each in flight.
// kResidentBlocks of such threads fill a multiprocessor's registers.
template <int lanes, int depth, int resident_blocks, Loads loads = Loads::kAligned>
struct ColumnReading {
  static constexpr int kLanes = lanes, kDepth = depth, kResidentBlocks = resident_blocks;
  static constexpr Loads kLoads = loads;
};

struct ColumnLayout {
  int64_t groups;    // of one matrix; the last may have fewer columns, or if skewed none
  int block_groups;  // threads.x, but for one that reads the rest of the last skewed group
  dim3 threads;      // along y they share a column
  int slices;        // and so do so many blocks

  [[nodiscard]] int64_t blocks(const ArgMaxProblem& problem) const {
    return ceil_div(problem.outer * groups, block_groups) * slices;
  }
};

inline constexpr int kLeastLongColumn = 288;

// Threads share a short column only to fill the GPU, or so that the last wave weighs less.
template <class Reading>
ColumnLayout short_column_layout(const ArgMaxProblem& problem) {
  constexpr int kWantedWaves = 8;
  constexpr int kLeastTurns = 64;  // that repay a thread's share of the block's results
  const int64_t groups = ceil_div(problem.inner, Reading::kLanes);
  const int64_t across = problem.outer * groups;
  const int64_t wave = kMultiprocessors * Reading::kResidentBlocks * kBlockThreads;
  const int64_t needed =
      std::clamp<int64_t>(wave / across, 1, ceil_div(problem.length, 2 * Reading::kDepth));
  const int64_t wanted = std::min(kWantedWaves * wave / across, problem.length / kLeastTurns);
  const int x_shift = std::max(kBlockShift - ceil_log2(std::max(needed, wanted)),
                               std::min(ceil_log2(across), kWarpShift));
  // Blocks of equal width, or the last could be mostly idle.
  const int width = ceil_div(across, ceil_div(across, 1 << x_shift));
  const int height = kBlockThreads / width;
  return {groups, width, dim3(width, height), static_cast<int>(ceil_div(needed, height))};
}

// How far into their packs the rows start.
struct Skews {
  Skews(const ArgMaxProblem& problem, int lanes)
      : period(lanes / std::gcd(problem.length_stride, lanes)) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(problem.data) / size_of(problem.dtype);
    const int apart = std::gcd(problem.outer > 1 ? problem.outer_stride : 0, lanes / period);
    greatest = lanes - apart + start % apart;
  }

  int period;  // in rows
  int greatest;
};

// A rough time, in which reading the input at full speed is 1.
inline double estimated_time(const ArgMaxProblem& problem, const ColumnLayout& layout,
                             int64_t resident) {
  // A last wave of fewer blocks leaves the memory idle, for about half of the time that it lacks.
  constexpr double kSaturatingShare = 0.65;
  const double waves = static_cast<double>(layout.blocks(problem)) / resident;
  const double last_wave = waves + 1 - std::ceil(waves);
  const double idle = std::max(kSaturatingShare - last_wave, 0.0) / 2 / waves;
  // In rows of the input: folding a block's threads, and writing and reading partial results.
  constexpr int kPartialBytes = 2 * sizeof(ArgMax<double>::State);
  const int partials = layout.slices > 1 ? kPartialBytes / size_of(problem.dtype) : 0;
  return 1 + idle +
         (layout.threads.y + partials) * static_cast<double>(layout.slices) / problem.length;
}

// Blocks on long columns live long, so a last wave that is nearly empty would cost up to 20%.
// Slices fill one wave at most, and of a few shapes of block the one that fits best is taken.
template <class Reading>
ColumnLayout long_column_layout(const ArgMaxProblem& problem, int64_t resident) {
  const Skews skews(problem, Reading::kLoads == Loads::kSkewed ? Reading::kLanes : 1);
  const int64_t groups = ceil_div(skews.greatest + problem.inner, Reading::kLanes);
  const int64_t across = problem.outer * groups;
  const auto with_height = [&](int height) -> ColumnLayout {
    const int widest = kBlockThreads / height;
    const int spare = skews.greatest > 0 && across > widest ? 1 : 0;
    const int64_t blocks_across = ceil_div(across, widest - spare);
    const int width = ceil_div(across, blocks_across);
    // All of a thread's rows must start equally far into a pack.
    const int unit = skews.period / std::gcd(skews.period, height);
    const int64_t wanted =
        std::min(resident / blocks_across, problem.length / (2 * Reading::kDepth * height));
    const int64_t least = ceil_div(problem.length, int64_t{kMaxTurns} * height);
    const int slices = std::max(wanted / unit * unit, round_up(least, unit));
    return {groups, width, dim3(width + spare, height), slices};
  };
  // Short rows do better whole than shared between blocks (96% against 92% at 301 wide).
  if (across <= kBlockThreads / 4) return with_height(kBlockThreads / across);
  // A height of 12 would cut through cache lines that the others leave whole (91% against 99%).
  const bool whole_lines = problem.length_stride * size_of(problem.dtype) % 128 == 0;
  return std::ranges::min(
      {with_height(16), with_height(whole_lines ? 8 : 12), with_height(8)}, {},
      [&](const auto& layout) { return estimated_time(problem, layout, resident); });
}

}  // namespace apex::reduce
