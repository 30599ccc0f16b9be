// Completes symmetric matrices of which a matrix product has left the upper part.
#pragma once

#include "core/backend.h"
#include "type_shim.h"

namespace apex::optim {

// Matrices are stored with whole tiles, whose padding may hold anything.
inline constexpr int kSymmetricTile = 64;

// fp16 on the GPU, and fp32 on the CPU.
struct Symmetrize {
  void* matrices;
  int64_t count;
  int tiles;        // along a side
  int strip_tiles;  // rows are valid from the start of their strip's diagonal block on

  // If `base` is given the matrices are its square, and become a + b base + c base^2.
  const void* base = nullptr;
  float a = 0;
  float b = 0;
  float c = 1;

  [[nodiscard]] APEX_HD float polynomial(float square, float linear, bool on_diagonal) const {
    return c * square + b * linear + (on_diagonal ? a : 0);
  }

  // One for each tile. Those that work are on or above the diagonal, and write their mirror image.
  struct Job {
    bool works;
    bool on_diagonal;
    int64_t pitch;
    int64_t own;  // the first element of the tile
    int64_t mirrored;
  };

  [[nodiscard]] int64_t jobs() const { return count * tiles * tiles; }

  [[nodiscard]] APEX_HD Job job(unsigned index) const {
    const int column = index % tiles;
    const int row = index / tiles % tiles;
    const int64_t pitch = int64_t{tiles} * kSymmetricTile;
    const int64_t first = index / tiles / tiles * pitch * pitch;
    return {.works = base != nullptr ? row <= column : row / strip_tiles < column / strip_tiles,
            .on_diagonal = row == column,
            .pitch = pitch,
            .own = first + (row * pitch + column) * kSymmetricTile,
            .mirrored = first + (column * pitch + row) * kSymmetricTile};
  }
};

void run(const Cpu& cpu, const Symmetrize& problem);
void run(const Cuda& cuda, const Symmetrize& problem);

}  // namespace apex::optim
