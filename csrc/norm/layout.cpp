#include "norm/layout.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/portable.h"

namespace apex::norm {
namespace {

constexpr int kWarp = 32;

int lanes(const Workload& work) { return 16 / work.element_bytes; }

// Rows this far apart start at the same offset within a pack.
int shift_period(const Workload& work) {
  return lanes(work) / static_cast<int>(std::gcd(work.width, lanes(work)));
}

int64_t packs_per_row(const Workload& work) {
  const int largest_shift = lanes(work) - lanes(work) / shift_period(work);
  return ceil_div(work.width + largest_shift, lanes(work));
}

struct Preference {
  int packs;
  int slice_threads;  // the most in one slice
  int block_threads;  // to fill with teams
};

Layout form_teams(const Workload& work, const Gpu& gpu, Preference preference) {
#ifdef APEX_TUNE
  if (tune.slice_threads) { preference.slice_threads = tune.slice_threads; preference.block_threads = tune.block_threads; if (tune.packs) preference.packs = tune.packs; }
#endif
  Layout layout{};
  layout.packs = preference.packs;
  const int64_t row_threads = ceil_div(packs_per_row(work), layout.packs);
  layout.slices = static_cast<int>(ceil_div(row_threads, preference.slice_threads));
  layout.clustered = layout.slices > 1 && layout.slices <= kMaxClusterSize && gpu.has_clusters;
  const auto threads = static_cast<unsigned>(ceil_div(row_threads, layout.slices));
  layout.team_threads =
      static_cast<int>(threads <= kWarp ? std::bit_ceil(threads) : round_up(threads, kWarp));

  // With few rows, smaller blocks reach more multiprocessors.
  const int teams_per_warp = ceil_div(kWarp, layout.team_threads);
  const int64_t spread = round_up(ceil_div(work.rows, gpu.multiprocessors), teams_per_warp);
  const int64_t fitting = layout.slices > 1 ? 1 : preference.block_threads / layout.team_threads;
  layout.teams_per_block = static_cast<int>(std::clamp<int64_t>(fitting, 1, spread));
  layout.row_blocks = static_cast<int>(ceil_div(work.rows, layout.teams_per_block));
  return layout;
}

}  // namespace

Layout forward_layout(const Workload& work, const Gpu& gpu) {
  const bool narrow = packs_per_row(work) <= 16;
  return form_teams(work, gpu, {narrow ? 2 : 4, kMaxBlockThreads, 128});
}

int resident_row_blocks(const Workload& work, int teams_per_block, int64_t limit) {
  const int multiple = shift_period(work) / std::gcd(shift_period(work), teams_per_block);
  const int64_t allowed = std::max<int64_t>(limit / multiple, 1) * multiple;
  return static_cast<int>(std::min(allowed, ceil_div(work.rows, teams_per_block)));
}

Layout backward_layout(const Workload& work, int input_bytes, const Gpu& gpu) {
  Layout layout =
      form_teams(work, gpu, {backward_packs(work.element_bytes), kMaxBlockThreads, kMaxBlockThreads});
  const int threads = layout.team_threads * layout.teams_per_block;
  // A multiprocessor has registers for kMaxBlockThreads of this kernel's threads.
  const int blocks_per_multiprocessor = kMaxBlockThreads / threads;
  const int one_row_each = layout.row_blocks;
  layout.row_blocks = resident_row_blocks(
      work, layout.teams_per_block, gpu.multiprocessors * blocks_per_multiprocessor / layout.slices);

  const int elements = threads * layout.packs * lanes(work);
  const int stage_bytes = elements * input_bytes;
  const int budget = gpu.shared_bytes / blocks_per_multiprocessor - kStaticSharedBytes;
  const int useful = ceil_div(one_row_each, layout.row_blocks);
  layout.stages = std::clamp(std::min(budget / stage_bytes, useful), 1, kMaxStages);
#ifdef APEX_TUNE
  if (tune.stages) layout.stages = std::min(layout.stages, tune.stages);
#endif
  // In the end the same memory adds up the teams' sums, which are at least fp32.
  layout.shared_bytes =
      std::max(layout.stages * stage_bytes, elements * std::max(work.element_bytes, 4));
  return layout;
}

}  // namespace apex::norm
