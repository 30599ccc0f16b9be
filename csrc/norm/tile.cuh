// Rows so short that most of their packs would straddle two. A block moves neighbouring rows
// between memory and shared memory as one tile, in whole packs. There a team reads a row element by
// element, so that each thread meets the same columns in every row, wherever that starts.
#pragma once

#include "norm/prefetch.cuh"

namespace apex::norm {

// A thread's columns, which lie a team's width apart.
template <TileShape kShape, int kSure>
struct Columns {
  static constexpr int kTeam = kShape.team_threads;
  static constexpr int kCount = kShape.columns;
  static constexpr int kRows = kShape.rows();
  static constexpr int kThreads = kRows * kTeam;
  using Values = float[kCount];

  __device__ Columns(const Problem& problem, const Layout& layout)
      : width(problem.width), row(kShape.row_of(threadIdx.y, layout.row_spacing)) {}

  __device__ static int thread() { return threadIdx.y * kTeam + threadIdx.x; }

  // A row that did not reach the first kSure would have a smaller shape.
  __device__ bool holds(int k) const {
    return k < kSure || k * kTeam < width - static_cast<int>(threadIdx.x);
  }

  // Zero outside the row.
  template <class S>
  __device__ void read(const S* start, Values& values) const {
#pragma unroll
    for (int k = 0; k < kCount; ++k)
      values[k] = holds(k) ? widen((start + threadIdx.x)[k * kTeam]) : 0;
  }

  // Gives vector + offset.
  __device__ void read(const Vector& vector, float offset, Values& values) const {
    for (float& value : values) value = 0;
    dispatch_operand<float>(
        vector.dtype, [&]<class S>(Type<S>) { read(static_cast<const S*>(vector.data), values); });
    for (float& value : values) value += offset;
  }

  // Leaves the values rounded as they were stored.
  template <class S>
  __device__ void write(S* start, Values& values) const {
#pragma unroll
    for (int k = 0; k < kCount; k += 2) {
      const auto pair = bit_cast<std::array<S, 2>>(pack<S, 2>(&values[k]));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (holds(k + i)) (start + threadIdx.x)[(k + i) * kTeam] = pair[i];
        values[k + i] = holds(k + i) ? widen(pair[i]) : 0;
      }
    }
  }

  int width;
  int row;  // the team's, in every tile
};

// Which rows a tile holds. A block takes every gridDim.x-th one.
template <int kRows>
class TilePlace {
 public:
  __device__ TilePlace(int64_t rows, Order order)
      : last_((rows - 1) / kRows),
        rows_in_last_((rows - 1) % kRows + 1),
        step_(order == Order::kAscending ? gridDim.x : -gridDim.x),
        index_(order == Order::kAscending ? blockIdx.x : last_ - blockIdx.x) {}

  __device__ TilePlace after(int tiles) const {
    TilePlace place = *this;
    place.index_ += tiles * step_;
    return place;
  }

  __device__ bool exists() const { return index_ <= last_; }
  __device__ int rows() const { return index_ == last_ ? rows_in_last_ : kRows; }
  __device__ uint64_t offset(unsigned per_row) const {
    return uint64_t{index_} * (kRows * per_row);
  }

  __device__ bool has(int row) const { return exists() && row < rows(); }
  __device__ int64_t in_matrix(int row) const { return offset(1) + row; }

 private:
  unsigned last_;
  int rows_in_last_;
  unsigned step_;
  unsigned index_;
};

// Room for `stages` tiles of a contiguous matrix, which X can hold.
template <class X, class C>
class Tile {
 public:
  using Place = TilePlace<C::kRows>;
  using Values = typename C::Values;

  // Takes its memory at `shared_offset`, and advances that.
  __device__ Tile(const C& columns, const Matrix& matrix, int stages, int& shared_offset)
      : columns_(columns), matrix_(matrix), start_(shared_offset) {
    if (matrix) shared_offset += stages * stage_bytes();
  }

  // Starts to copy. A last pack is read whole, which cannot fault.
  __device__ void fetch(const Place& place, int stage) const {
    for_each_pack(place.rows() * row_bytes(), [&](int byte) {
      copy_async<kPackBytes>(shared(stage) + byte, global(place) + byte);
    });
  }

  __device__ void prefetch(const Place& place) const {
    prefetch_range(global(place), place.rows() * row_bytes());
  }

  __device__ void read(int stage, Values& values) const {
    dispatch_matrix<X>(matrix_, [&]<class S>(Type<S>) { columns_.read(row<S>(stage), values); });
  }

  __device__ void write(Values& values) const {
    dispatch_matrix<X>(matrix_, [&]<class S>(Type<S>) { columns_.write(row<S>(0), values); });
  }

  // Copies what was written to memory.
  __device__ void flush(const Place& place) const {
    const auto copy = [&]<class Unit>(Type<Unit>, int byte) {
      *reinterpret_cast<Unit*>(global(place) + byte) = *reinterpret_cast<Unit*>(shared(0) + byte);
    };
    const int bytes = place.rows() * row_bytes();
    const int in_packs = bytes & -kPackBytes;
    for_each_pack(in_packs, [&](int byte) { copy(Type<uint4>{}, byte); });
    if (const int byte = in_packs + 2 * C::thread(); byte < bytes) [[unlikely]] {
      copy(Type<uint16_t>{}, byte);
    }
  }

 private:
  template <class Body>
  __device__ static void for_each_pack(int bytes, Body body) {
#pragma unroll
    for (int k = 0; k < ceil_div<int>(C::kCount * sizeof(X), kPackBytes); ++k) {
      const int byte = (C::thread() + k * C::kThreads) * kPackBytes;
      if (byte < bytes) body(byte);
    }
  }

  __device__ int row_bytes() const {
    return columns_.width * (sizeof(X) == 2 ? 2 : size_of(matrix_.dtype));
  }
  __device__ int stage_bytes() const { return tile_bytes(C::kRows, row_bytes()); }
  __device__ char* shared(int stage) const {
    return dynamic_shared<char>() + start_ + stage * stage_bytes();
  }
  __device__ char* global(const Place& place) const {
    return static_cast<char*>(matrix_.data) + place.offset(row_bytes());
  }

  template <class S>
  __device__ S* row(int stage) const {
    return reinterpret_cast<S*>(shared(stage)) + columns_.row * columns_.width;
  }

  const C& columns_;
  const Matrix& matrix_;
  const int start_;
};

// Runs a block's tiles through kStages buffers. for_inputs(f) and for_outputs(f) call f(tile), and
// compute(place, stage) reads the former and writes the latter. kPrefetches brings one more tile as
// far as the L2 cache.
template <bool kPrefetches, class Place, class ForInputs, class Compute, class ForOutputs>
__device__ void stream_tiles(Place place, ForInputs for_inputs, Compute compute,
                             ForOutputs for_outputs) {
  const auto refill = [&](const Place& next, int stage) {
    if (next.exists()) for_inputs([&](const auto& tile) { tile.fetch(next, stage); });
    commit_copies();
    if (kPrefetches && thread_in_block() == 0 && next.after(1).exists())
      for_inputs([&](const auto& tile) { tile.prefetch(next.after(1)); });
  };
  for (int stage = 0; stage < kStages; ++stage) refill(place.after(stage), stage);
  for (unsigned stage = 0; place.exists(); place = place.after(1), stage = (stage + 1) % kStages) {
    await_copies<kStages - 1>();
    __syncthreads();
    compute(place, stage);
    __syncthreads();
    refill(place.after(kStages), stage);
    for_outputs([&](const auto& tile) { tile.flush(place); });
  }
}

}  // namespace apex::norm
