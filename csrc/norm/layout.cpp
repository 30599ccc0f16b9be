// The figures in the comments are shares of copy bandwidth on an H100.
#include "norm/layout.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/backend.h"
#include "core/banks.h"
#include "core/portable.h"

namespace apex::norm {
namespace {

constexpr int kWarp = 32;
constexpr int kDriverSharedBytes = 1024;
constexpr int kLargestGroup = 18;  // of the multiprocessors that a cluster can span

int lanes(const Workload& work) { return 16 / work.element_bytes; }

// Rows this far apart start at the same offset within a pack.
int shift_period(const Workload& work) {
  return lanes(work) / static_cast<int>(std::gcd(work.width, lanes(work)));
}

int64_t packs_per_row(const Workload& work) {
  const int largest_shift = lanes(work) - lanes(work) / shift_period(work);
  return ceil_div(work.width + largest_shift, lanes(work));
}

// Leaves one team in each block.
Layout form_team(const Workload& work, const Gpu& gpu, int packs, int most_threads) {
  Layout layout{};
  layout.packs = packs;
  const int64_t row_threads = ceil_div(packs_per_row(work), packs);
  layout.slices = static_cast<int>(ceil_div(row_threads, most_threads));
  layout.clustered = layout.slices > 1 && layout.slices <= kMaxClusterSize && gpu.has_clusters;
  const auto threads = static_cast<unsigned>(ceil_div(row_threads, layout.slices));
  layout.team_threads =
      static_cast<int>(threads <= kWarp ? std::bit_ceil(threads) : round_up(threads, kWarp));
  layout.teams_per_block = 1;
  return layout;
}

// With few rows, smaller blocks than `block_threads` reach more multiprocessors.
int teams_that_fill(int block_threads, const Layout& layout, const Workload& work, const Gpu& gpu) {
  const int teams_per_warp = ceil_div(kWarp, layout.team_threads);
  const int64_t spread = round_up(ceil_div(work.rows, gpu.multiprocessors), teams_per_warp);
  return static_cast<int>(std::clamp<int64_t>(block_threads / layout.team_threads, 1, spread));
}

int forward_packs(const Workload& work, bool has_residual, const Gpu& gpu) {
  const int64_t row_packs = packs_per_row(work);
  const bool ragged = shift_period(work) > 1;
  const auto threads = [&](int packs) -> int64_t {
    return form_team(work, gpu, packs, kMaxBlockThreads).team_threads;
  };
  // Two keep a short row's accesses together (95% against 89% at width 64). Rows that start inside
  // a sector need that for longer (93% against 80% at 104), if the team is two thirds full.
  if (row_packs <= (ragged ? 16 : 8)) return 2;
  const bool splits_sectors = !ragged && row_packs % 2 != 0;
  if (splits_sectors && row_packs <= 32 && 3 * row_packs > 4 * threads(2)) return 2;
  // Beside a residual, four already fill the registers.
  if (has_residual) return 4;
  // Eight put off the cluster (96% against 91% at 32768).
  if (row_packs > int64_t{4} * kMaxBlockThreads) return 8;
  // A ragged row that leaves part of a warp idle does better in half of one (67% against 53% at
  // 700, on an H200).
  if (ragged && row_packs > 5 * kWarp / 2 && row_packs <= 7 * kWarp / 2) return 8;
  // Five can spare a team that would be half idle (87% against 64% at 1030), but a small team
  // loses more by split sectors (91% against 94% at 280).
  const int least_threads = splits_sectors ? 16 : 8;
  const bool may_take_five = threads(5) >= least_threads && (ragged || threads(5) <= kWarp);
  return may_take_five && threads(5) < threads(4) ? 5 : 4;
}

struct Candidate {
  Layout layout;  // but for its row_blocks
  int resident_row_blocks;
  bool saturates;  // more rows in flight would gain nothing

  [[nodiscard]] int resident_rows() const { return resident_row_blocks * layout.teams_per_block; }
};

// With blocks of which a multiprocessor has room for `parts` or more.
Candidate backward_candidate(const Workload& work, int shares, int parts, int staged_bytes,
                             const Gpu& gpu) {
  const int packs = shares * packs_per_share(work.element_bytes);
  // At the end the stages hold two sums per element, which kStages of two inputs have room for.
  const int bytes_per_thread = packs * lanes(work) * staged_bytes;
  const int affordable = (gpu.shared_bytes - 2 * kStaticSharedBytes) / bytes_per_thread;
  const int warps = std::min(backward_threads(shares), affordable) / kWarp;
  Layout layout = form_team(work, gpu, packs, std::max(warps / parts, 2) * kWarp);
  // A group of multiprocessors has room for only one cluster of this size, which may as well fill
  // it (77% against 72% at width 100000).
  if (layout.clustered && 2 * layout.slices > kLargestGroup) {
    const int64_t slice_threads = ceil_div(packs_per_row(work), int64_t{packs} * kMaxClusterSize);
    layout = form_team(work, gpu, packs, static_cast<int>(round_up(slice_threads, kWarp)));
  }
  // Two blocks that do not wait for each other's barriers beat one (76% against 70% at width 1001).
  if (layout.slices == 1)
    layout.teams_per_block = teams_that_fill(warps / 2 * kWarp, layout, work, gpu);
  const int threads = layout.team_threads * layout.teams_per_block;
  layout.shared_bytes = threads * bytes_per_thread;
  const int blocks = warps * kWarp / threads;
  // Rows that each have a whole block need only fill five eighths of the registers (97% against 91%
  // for three shares at width 3072, on an H200).
  const bool saturates = layout.slices == 1 && layout.teams_per_block == 1 &&
                         8 * packs_per_row(work) * blocks >= int64_t{5} * warps * kWarp * packs;
  return {layout, gpu.multiprocessors * blocks / layout.slices, saturates};
}

bool pays_to_cut_finer(const Candidate& finer, const Workload& work) {
  // Each row in flight leaves partial sums, which aligned rows take several rounds to repay.
  constexpr int64_t kLeastRounds = 8;
  if (shift_period(work) == 1 && work.rows < kLeastRounds * finer.resident_rows()) return false;
  // Larger clusters only just fit side by side.
  return finer.layout.clustered && finer.layout.slices <= kPortableClusterSize;
}

// Rows of whole packs gain only if they are very short, and every other one starts inside a sector.
bool gains_by_tiles(const Workload& work) {
  const int64_t row_bytes = work.width * work.element_bytes;
  return work.width >= kMinTiledWidth &&
         (shift_period(work) > 1 || (row_bytes % 32 != 0 && row_bytes < 192));
}

int tile_conflicts(const TileShape& shape, int spacing, const Workload& work) {
  // Every call pays for this, so a row is found once for its team and not for each lane.
  std::array<int64_t, kWarp> elements{};
  for (int team = 0, lane = 0; lane < kWarp; ++team, lane += shape.team_threads) {
    auto* const first = &elements[lane];
    std::iota(first, first + shape.team_threads, shape.row_of(team, spacing) * work.width);
  }
  return bank_conflicts([&](int lane) { return elements[lane] * work.element_bytes; });
}

}  // namespace

Layout forward_layout(const Workload& work, bool has_residual, const Gpu& gpu) {
  const int packs = forward_packs(work, has_residual, gpu);
  Layout layout = form_team(work, gpu, packs, kMaxBlockThreads);
  if (packs == 8 && layout.slices > 1) {
    // A cluster waits for its slowest block, so more, smaller ones should share a multiprocessor.
    const Layout finer = form_team(work, gpu, packs, kMaxBlockThreads / 2);
    if (finer.clustered) layout = finer;
  }
  // Teams that need barriers must not share them: one may take a second pass that another does not.
  // A ragged row's warp has more to do, and does better in a block of its own too (by 1%).
  const int most_in_shared_block = shift_period(work) == 1 ? kWarp : kWarp / 2;
  if (layout.team_threads <= most_in_shared_block) {
    layout.teams_per_block = teams_that_fill(128, layout, work, gpu);
  }
  layout.row_blocks = static_cast<int>(ceil_div(work.rows, layout.teams_per_block));
  // 97% against 93% at 32768 under autocast, but narrow rows lose by it.
  const int64_t row_bytes = work.width * work.element_bytes;
  if (row_bytes >= 8192) layout.lead_rows = static_cast<int>(kLeadBytes / row_bytes);
  return layout;
}

std::optional<Layout> tiled_layout(const Workload& work, bool backward, int staged_bytes,
                                   const Gpu& gpu) {
  const auto* const shape = std::ranges::find_if(kTileShapes, [&](const TileShape& candidate) {
    return candidate.serves(work.element_bytes) && candidate.capacity() >= work.width;
  });
  if (shape == kTileShapes.end() || !gains_by_tiles(work)) return std::nullopt;
  Layout layout{};
  layout.slices = 1;
  layout.team_threads = shape->team_threads;
  layout.packs = shape->columns;
  layout.teams_per_block = shape->rows();
  layout.row_spacing = std::ranges::min(
      {1, 2, 4}, {}, [&](int spacing) { return tile_conflicts(*shape, spacing, work); });

  const auto room_for = [&](int element_bytes) {
    return tile_bytes(shape->rows(), element_bytes * static_cast<int>(work.width));
  };
  // At the end, backward keeps two sums for each element there.
  layout.shared_bytes = std::max(room_for(2) * staged_bytes / 2, backward ? 2 * room_for(4) : 0);
  if (layout.shared_bytes > gpu.shared_bytes - kStaticSharedBytes) return std::nullopt;

  const int registers = tile_registers(backward, work.element_bytes, shape->columns) *
                        shape->team_threads * shape->rows();
  const int64_t resident = int64_t{gpu.multiprocessors} *
                           std::min(kRegisters / registers,
                                    gpu.shared_bytes / (layout.shared_bytes + kDriverSharedBytes));
  // Forward has no sums to write, so it can have many blocks, which end more evenly (93% against
  // 91% at width 72). Ragged rows have less time for a block's start (89% against 83% at 65).
  const int tiles_per_block = shift_period(work) == 1 ? 3 : 6;
  const int64_t tiles = ceil_div(work.rows, shape->rows());
  layout.row_blocks = static_cast<int>(
      std::min(tiles, backward ? resident : std::max(resident, tiles / tiles_per_block)));
  return layout;
}

// All of a team's rows must start alike within a pack, so ragged rows need their classes in
// multiples. Where that would leave much room empty, the classes left over come in a second wave.
void deal_rows(Layout& layout, const Workload& work, int resident) {
  constexpr int kRowsToSetUp = 6;  // what a block's start and its partial sums cost
  resident = std::max(resident, 1);
  const int multiple = shift_period(work) / std::gcd(shift_period(work), layout.teams_per_block);
  const int64_t needed = ceil_div(work.rows, layout.teams_per_block);
  const auto cost = [&](int row_step) { return ceil_div(needed, row_step) + kRowsToSetUp; };
  const int allowed = std::max(resident / multiple, 1) * multiple;
  const int whole = static_cast<int>(std::min<int64_t>(allowed, needed));
  layout.classes = {whole, whole, 0};
  if (const int period = round_up(resident, multiple); layout.slices > 1 && period > resident) {
    const int parts =
        static_cast<int>(std::min<int64_t>(resident / (period - resident), needed / period));
    if (parts > 1 && cost(period) + cost(period * parts) < ceil_div(whole, resident) * cost(whole))
      layout.classes = {period, resident, parts};
  }
  layout.row_blocks = layout.classes.blocks();
}

Layout backward_layout(const Workload& work, int most_shares, int staged_bytes, const Gpu& gpu) {
  // Whole rows in two shares are fastest, unless they leave much of a multiprocessor idle. Then
  // three shares or smaller blocks can put more rows in flight (97% against 60% at width 8200, and
  // 90% against 81% at 12288, on an H200), which pays from a tenth more.
  constexpr int kMostParts = 4;
  Candidate best = backward_candidate(work, 2, 1, staged_bytes, gpu);
  const auto wants_more = [&] { return !best.saturates && work.rows > best.resident_rows(); };
  for (int shares = 2; shares <= most_shares; ++shares) {
    for (int parts = shares == 2 ? 2 : 1; parts <= kMostParts && wants_more(); ++parts) {
      const Candidate next = backward_candidate(work, shares, parts, staged_bytes, gpu);
      // Teams of under four threads would write parts of sectors.
      const bool sound = parts == 1 ? next.layout.team_threads >= 4 : pays_to_cut_finer(next, work);
      if (sound && 10 * next.resident_rows() > 11 * best.resident_rows()) best = next;
    }
  }
  deal_rows(best.layout, work, best.resident_row_blocks);
  return best.layout;
}

}  // namespace apex::norm
