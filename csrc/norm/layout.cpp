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
  const int64_t packs = packs_per_row(work);
  Layout layout = form_teams(work, gpu, {packs <= 8 ? 2 : packs <= 2048 ? 4 : 8, kMaxBlockThreads, 128});
  if (layout.team_threads > kWarp) { layout.teams_per_block = 1; layout.row_blocks = static_cast<int>(work.rows); }
  return layout;
}

int resident_row_blocks(const Workload& work, int teams_per_block, int64_t limit) {
  const int multiple = shift_period(work) / std::gcd(shift_period(work), teams_per_block);
  const int64_t allowed = std::max<int64_t>(limit / multiple, 1) * multiple;
  return static_cast<int>(std::min(allowed, ceil_div(work.rows, teams_per_block)));
}

bool is_narrow(const Workload& work) {
  return packs_per_row(work) <= 4 * backward_packs(work.element_bytes, false);
}

Layout backward_layout(const Workload& work, int packs, int staged_bytes, const Gpu& gpu) {
  // At the end the stages hold two sums per element, which kStages of two inputs have room for.
  const int bytes_per_thread = packs * lanes(work) * staged_bytes;
  const int affordable = (gpu.shared_bytes - kStaticSharedBytes) / bytes_per_thread / kWarp * kWarp;
  const int most = std::min(kMaxBlockThreads, affordable);
  Layout layout = form_teams(work, gpu, {packs, most, most});
  const int threads = layout.team_threads * layout.teams_per_block;
  layout.shared_bytes = threads * bytes_per_thread;
  // A multiprocessor has registers for kMaxBlockThreads of this kernel's threads.
  const int resident = gpu.multiprocessors * (most / threads);
  layout.row_blocks = resident_row_blocks(work, layout.teams_per_block, resident / layout.slices);
  return layout;
}

}  // namespace apex::norm
