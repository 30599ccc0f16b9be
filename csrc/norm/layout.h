// How the GPU's threads are laid over the rows: a plain function of the problem and the device.
//
// A team of threads holds one row in registers. A row too wide for one block is cut into slices,
// a block each. Forward, every row has its own team. Backward, a resident team takes every n-th
// row, so that a thread meets the same columns each time and can sum their gradients in registers.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "core/portable.h"

namespace apex::norm {

inline constexpr int kMaxBlockThreads = 512;
inline constexpr int kPortableClusterSize = 8;
inline constexpr int kMaxClusterSize = 16;
inline constexpr int kRegisters = 65536;         // of a multiprocessor
inline constexpr int kStages = 2;                // rows that a backward team has in flight
inline constexpr int kStaticSharedBytes = 2048;  // for the teams' sums and the driver

// A backward thread holds two or three shares of a row. A share is 8 values in fp32, at five
// registers each, so the more it holds, the fewer threads a multiprocessor has room for.
constexpr int packs_per_share(int element_bytes) { return element_bytes == 2 ? 1 : 2; }
constexpr int backward_threads(int shares) { return shares == 2 ? 512 : 384; }

// A team that takes a row of a tile, and the most columns that each of its threads has.
struct TileShape {
  int team_threads;
  int columns;

  [[nodiscard]] constexpr int capacity() const { return team_threads * columns; }

  // fp32 has the time to spare for idle columns.
  [[nodiscard]] constexpr bool serves(int element_bytes) const {
    return element_bytes == 2 || (element_bytes == 4 && columns == 16);
  }

  // Eight rows or more, so that a tile is whole packs.
  [[nodiscard]] constexpr int rows() const { return team_threads < 16 ? 128 / team_threads : 8; }

  // Neighbouring teams take rows `spacing` apart.
  [[nodiscard]] constexpr int row_of(int team, int spacing) const {
    return team * spacing % rows() + team * spacing / rows();
  }
};

inline constexpr int kMinTiledWidth = 9;
inline constexpr auto kTileShapes = std::to_array<TileShape>(
    {{1, 16}, {2, 16}, {4, 12}, {4, 16}, {8, 12}, {8, 16}, {16, 12}, {16, 16}, {32, 12}, {32, 16}});

constexpr int tile_registers(bool backward, int element_bytes, int columns) {
  if (element_bytes == 4) return backward ? 168 : 128;
  return backward ? (columns == 12 ? 96 : 128) : (columns == 12 ? 64 : 80);
}

// Copies into shared memory that is off the cache lines' grid fetch their sectors twice.
APEX_HD constexpr int tile_bytes(int rows, int row_bytes) {
  return (rows * row_bytes + 127) & -128;
}

struct Workload {
  int64_t rows;
  int64_t width;
  int element_bytes;  // of the widest matrix
};

struct Gpu {
  int multiprocessors;
  int shared_bytes;  // the most that one block can have
  bool has_clusters;
};

// Rows this many apart form a class. Each of the first `whole` classes has a row block to itself,
// and each of the others is dealt out among `parts` blocks.
struct RowClasses {
  int period;
  int whole;
  int parts;

  [[nodiscard]] constexpr int blocks() const { return whole + (period - whole) * parts; }

  [[nodiscard]] APEX_HD int first_row(int block) const {
    return block < whole ? block : block + (block - whole) / (period - whole) * whole;
  }
  [[nodiscard]] APEX_HD int row_step(int block) const {
    return block < whole ? period : period * parts;
  }
};

struct Layout {
  int packs;         // of 16 bytes of the widest matrix, per thread
  int team_threads;  // per block: a power of two up to 32, or a multiple of 32
  int teams_per_block;
  int slices;
  bool clustered;  // the slices meet in a cluster; otherwise in memory, between two launches
  int row_blocks;
  RowClasses classes;  // of a backward pass in slices
  int shared_bytes;
  int lead_rows;    // how far ahead of its own row a forward team prefetches, if at all
  int row_spacing;  // in a tile
};

Layout forward_layout(const Workload& work, bool has_residual, const Gpu& gpu);

// `staged_bytes` is the shared memory that an element needs, over all inputs and stages.
Layout backward_layout(const Workload& work, int most_shares, int staged_bytes, const Gpu& gpu);

// Nothing unless the rows are short, and better off in tiles. There a pack is one element.
std::optional<Layout> tiled_layout(const Workload& work, bool backward, int staged_bytes,
                                   const Gpu& gpu);

// Sets the row blocks and classes of a backward pass, for a GPU with room for `resident` blocks.
void deal_rows(Layout& layout, const Workload& work, int resident);

}  // namespace apex::norm
