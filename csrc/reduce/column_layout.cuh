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
// kResidentThreads of them fill a multiprocessor's registers.
template <int lanes, int depth, int resident_threads, Loads loads = Loads::kAligned>
struct ColumnReading {
  static constexpr int kLanes = lanes, kDepth = depth, kResidentThreads = resident_threads;
  static constexpr Loads kLoads = loads;
  static constexpr int kMostThreads =
      loads == Loads::kSkewed ? resident_threads / 2 : kBlockThreads;
};

struct ColumnLayout {
  int64_t groups;    // of one matrix; the last may have fewer columns, or if skewed none
  int block_groups;  // threads.x, but for one that reads the rest of the last skewed group
  dim3 threads;      // along y they share a column
  int slices;        // and so do so many blocks
  int wave_blocks;   // that the GPU holds at once

  [[nodiscard]] int64_t blocks(const ArgMaxProblem& problem) const {
    return ceil_div(problem.outer * groups, block_groups) * slices;
  }
};

// Threads share a short column only to fill the GPU, or so that the last wave weighs less.
template <class Reading>
ColumnLayout short_column_layout(const ArgMaxProblem& problem, int multiprocessors) {
  constexpr int kWantedWaves = 16;
  constexpr int kLeastTurns = 16;  // that repay a thread's share of the block's results
  const int64_t groups = ceil_div(problem.inner, Reading::kLanes);
  const int64_t across = problem.outer * groups;
  const int wave = multiprocessors * Reading::kResidentThreads;
  const int64_t needed =
      std::clamp<int64_t>(wave / across, 1, ceil_div(problem.length, 2 * Reading::kDepth));
  const int64_t wanted = std::min(kWantedWaves * wave / across, problem.length / kLeastTurns);
  const int x_shift = std::max(kBlockShift - ceil_log2(std::max(needed, wanted)),
                               std::min(ceil_log2(across), kWarpShift));
  // Blocks of equal width, or the last could be mostly idle.
  const int width = ceil_div(across, ceil_div(across, 1 << x_shift));
  const int height = kBlockThreads / width;
  const int slices = std::max<int64_t>(needed / height, 1);
  return {groups, width, dim3(width, height), slices, wave / kBlockThreads};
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

// A rough time, in which reading the input at full speed is 1. Fitted to an H100.
inline double estimated_time(const ArgMaxProblem& problem, const ColumnLayout& layout,
                             int wave_threads) {
  const int threads = layout.threads.x * layout.threads.y;
  const double waves = static_cast<double>(layout.blocks(problem)) / layout.wave_blocks;
  // The memory idles in a last wave of fewer blocks, and always if too few threads read.
  const double last_wave = waves > 1 ? 0.15 * (std::ceil(waves) - waves) / waves : 0;
  const double readers = std::min(waves, 1.0) * layout.wave_blocks * threads / wave_threads;
  const double idle = last_wave + std::max(0.625 - readers, 0.0) / 2;
  // Folding a block's threads, and writing and reading partial results, in rows of the input.
  constexpr int kPartialCost = 4 * sizeof(ArgMax<double>::State);
  const bool is_sliced = layout.slices > 1;
  const double folding = static_cast<double>(layout.threads.y) * threads / kBlockThreads;
  const int partials = is_sliced ? kPartialCost / size_of(problem.dtype) : 0;
  const double merging = (folding + partials) * layout.slices / problem.length;
  // What the memory loses on each piece of a row that a block reads, in packs.
  const bool cuts_rows = layout.block_groups % layout.groups != 0;
  const double cutting = cuts_rows ? (is_sliced ? 1.5 : 0.25) : 0;
  return 1 + idle + merging + cutting / layout.block_groups;
}

// Blocks on long columns live long, so a last wave that is nearly empty would cost up to 20%.
// Slices fill one wave at most, and of several shapes of block the one that fits best is taken.
template <class Reading>
ColumnLayout long_column_layout(const ArgMaxProblem& problem, int multiprocessors) {
  const Skews skews(problem, Reading::kLanes);
  const int64_t groups = ceil_div(skews.greatest + problem.inner, Reading::kLanes);
  const int64_t across = problem.outer * groups;
  const auto sliced = [&](int width, dim3 threads) -> ColumnLayout {
    const int height = threads.y;
    const int wave_blocks = multiprocessors * (Reading::kResidentThreads /
                                               round_up<int>(threads.x * height, kWarpSize));
    // All of a thread's rows must start equally far into a pack.
    const int unit = skews.period / std::gcd(skews.period, height);
    const int64_t wanted = std::min(wave_blocks / ceil_div(across, width),
                                    problem.length / (2 * Reading::kDepth * height));
    const int64_t least = ceil_div(problem.length, int64_t{kMaxTurns} * height);
    const int slices = std::max(wanted / unit * unit, round_up(least, unit));
    return {groups, width, threads, slices, wave_blocks};
  };
  // Blocks of equal width, which end anywhere in a row.
  const auto filled = [&](int threads, int least_height) {
    const int height = std::max<int64_t>(least_height, threads / across);
    const int widest = threads / height;
    const int spare = skews.greatest > 0 && across > widest ? 1 : 0;
    const int width = ceil_div(across, ceil_div(across, widest - spare));
    return sliced(width, dim3(width + spare, height));
  };
  const auto time = [&](const ColumnLayout& layout) {
    return estimated_time(problem, layout, multiprocessors * Reading::kResidentThreads);
  };
  // Large blocks read longer pieces of each row, but take a microsecond more to fold their results.
  constexpr int64_t kLeastLargeBytes = 64 << 20;
  const bool is_large = across * problem.length * kPackBytes >= kLeastLargeBytes;
  const int threads = is_large ? Reading::kResidentThreads / 3 : kBlockThreads;
  const int most_threads = is_large ? Reading::kMostThreads : kBlockThreads;
  ColumnLayout best = filled(kBlockThreads / 2, 8);
  for (const int height : {8, 12, 16, 24, 32}) {
    best = std::ranges::min(best, filled(threads, height), {}, time);
    // Or as wide as a matrix.
    if (groups * height > 2 * kWarpSize && groups * height <= most_threads)
      best = std::ranges::min(best, sliced(groups, dim3(groups, height)), {}, time);
  }
  return best;
}

}  // namespace apex::reduce
