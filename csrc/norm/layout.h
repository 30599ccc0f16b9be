// How the GPU's threads are laid over the rows: a plain function of the problem and the device.
//
// A team of threads holds one row in registers. A row too wide for one block is cut into slices,
// a block each. Forward, every row has its own team. Backward, a resident team takes every n-th
// row, so that a thread meets the same columns each time and can sum their gradients in registers.
#pragma once

#include <cstdint>

namespace apex::norm {

inline constexpr int kMaxBlockThreads = 512;
inline constexpr int kMaxClusterSize = 16;
inline constexpr int kStages = 2;                // rows that a backward team has in flight
inline constexpr int kStaticSharedBytes = 2048;  // for the teams' sums and the driver

// A backward thread holds two or three shares of a row. A share is 8 values in fp32, at five
// registers each, so the more it holds, the fewer threads a multiprocessor has room for.
constexpr int packs_per_share(int element_bytes) { return element_bytes == 2 ? 1 : 2; }
constexpr int backward_threads(int shares) { return shares == 2 ? 512 : 384; }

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

struct Layout {
  int packs;         // of 16 bytes of the widest matrix, per thread
  int team_threads;  // per block: a power of two up to 32, or a multiple of 32
  int teams_per_block;
  int slices;
  bool clustered;  // the slices meet in a cluster; otherwise in memory, between two launches
  int row_blocks;
  int shared_bytes;
  int lead_rows;  // how far ahead of its own row a forward team prefetches, if at all
};

Layout forward_layout(const Workload& work, bool has_residual, const Gpu& gpu);

// `staged_bytes` is the shared memory that an element needs, over all inputs and stages.
Layout backward_layout(const Workload& work, int most_shares, int staged_bytes, const Gpu& gpu);

// The most row blocks up to `limit` with which all of a team's rows start alike within a pack.
int resident_row_blocks(const Workload& work, int teams_per_block, int64_t limit);

}  // namespace apex::norm
