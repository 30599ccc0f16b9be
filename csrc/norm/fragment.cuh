// Which elements of a row a thread holds, and how it reads and writes them.
#pragma once

#include <algorithm>
#include <array>

#include "core/pack.cuh"
#include "norm/layout.h"
#include "norm/norm.h"

namespace apex::norm {

// dispatch(), without the types that a norm's operand cannot have beside one of kMaxBytes.
template <int kMaxBytes, class Body>
__device__ __forceinline__ void dispatch_operand(DType dtype, Body body) {
  dispatch<kMaxBytes>(dtype, [&]<class S>(Type<S> type) {
    if constexpr (!std::same_as<S, Bits16> && (sizeof(S) == 8) == (kMaxBytes == 8)) body(type);
  });
}

// A thread holds kPacks packs of kLanes elements, a team's width apart. Packs lie on memory's grid,
// not the row's: a row that starts inside a pack is shifted. Its two end packs are read whole,
// which cannot fault, and masked. So odd widths get the same 16-byte accesses as any other.
template <int kElementBytes, int kPackCount>
class Fragment {
 public:
  using T = std::conditional_t<kElementBytes == 8, double, float>;
  static constexpr int kPacks = kPackCount;
  static constexpr int kLanes = kPackBytes / kElementBytes;
  static constexpr int kSize = kPacks * kLanes;
  using Values = T[kSize];

  __device__ Fragment(const Problem& problem, const Layout& layout)
      : row_block(layout.slices == 1 ? blockIdx.x : blockIdx.x / layout.slices),
        slice(blockIdx.x - row_block * layout.slices),
        first_row(int64_t{row_block} * blockDim.y + threadIdx.y),
        width_(problem.width),
        column_(slice_begin(slice, first_row) + threadIdx.x * kLanes) {
    const auto remaining = static_cast<int>(min(width_ - column_, int64_t{span()}));
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const int filled = min(max(remaining - pack_offset(p), 0), kLanes);
      mask_ |= ((1U << filled) - 1) << p * kLanes;
    }
    if (column_ < 0) mask_ &= ~0U << -column_;
    if (first_row >= problem.rows) mask_ = 0;
  }

  // Positions in one slice.
  __device__ static int span() { return blockDim.x * kSize; }
  __device__ static int pack_offset(int p) { return p * blockDim.x * kLanes; }

  // The column at a slice's first position: negative where the row starts inside a pack.
  __device__ int64_t slice_begin(int of_slice, int64_t row) const {
    const auto shift = static_cast<uint32_t>(row) * static_cast<uint32_t>(width_) % kLanes;
    return int64_t{of_slice} * span() - shift;
  }

  __device__ int slice_size(int of_slice) const {
    const int64_t begin = slice_begin(of_slice, first_row);
    const int64_t size = min(begin + span(), width_) - max(begin, int64_t{0});
    return static_cast<int>(max(size, int64_t{0}));
  }

  __device__ bool touches_row(int p) const { return pack_mask(p) != 0; }

  // Makes this thread hold nothing from now on.
  __device__ void retire() { mask_ = 0; }

  template <class S>
  __device__ S* address(const Matrix& matrix, int64_t row) const {
    return static_cast<S*>(matrix.data) + (row * matrix.stride + column_);
  }

  // Zeroes what lies outside the row.
  __device__ void mask(Values& values) const {
    if (mask_ == kFullMask) return;
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = holds(i) ? values[i] : 0;
  }

  // Calls use(i, element) for this thread's columns of `vector`; outside the row, with anything.
  template <class Use>
  __device__ void read(const Vector& vector, Use use) const {
    dispatch_operand<sizeof(T)>(vector.dtype, [&]<class S>(Type<S>) {
      constexpr int kStep = std::min<int>(kLanes, kPackBytes / sizeof(S));
      const S* first = static_cast<const S*>(vector.data) + column_;
      const auto visit = [&](auto load) {
#pragma unroll
        for (int i = 0; i < kSize; i += kStep) {
          T values[kStep];
          unpack<S, kStep>(load(i, first + pack_offset(i / kLanes) + i % kLanes), values);
#pragma unroll
          for (int lane = 0; lane < kStep; ++lane) use(i + lane, values[lane]);
        }
      };
      using Bits = Word<kStep * sizeof(S)>;
      if (reinterpret_cast<uintptr_t>(first) % sizeof(Bits) == 0) {
        visit([&](int i, const S* at) {
          return lanes(i, kStep) != 0 ? *reinterpret_cast<const Bits*>(at) : Bits{};
        });
      } else {
        visit([&](int i, const S* at) { return load_straddling<Bits>(at, lanes(i, kStep)); });
      }
    });
  }

  template <class S>
  __device__ void write(const Matrix& matrix, int64_t row, const Values& values) const {
    S* first = address<S>(matrix, row);
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const auto bits = pack<S, kLanes>(&values[p * kLanes]);
      S* target = first + pack_offset(p);
      if (pack_mask(p) == (1U << kLanes) - 1) {
        *reinterpret_cast<Word<sizeof(bits)>*>(target) = bits;
      } else if (touches_row(p)) {
        const auto elements = bit_cast<std::array<S, kLanes>>(bits);
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane) {
          if (holds(p * kLanes + lane)) target[lane] = elements[lane];
        }
      }
    }
  }

  const int row_block;
  const int slice;
  const int64_t first_row;

 private:
  static constexpr uint32_t kFullMask = ~0U >> (32 - kSize);

  __device__ uint32_t lanes(int first, int count) const {
    return mask_ >> first & ((1U << count) - 1);
  }
  __device__ bool holds(int i) const { return lanes(i, 1) != 0; }
  __device__ uint32_t pack_mask(int p) const { return lanes(p * kLanes, kLanes); }

  const int64_t width_;
  const int64_t column_;  // of this thread's first element
  uint32_t mask_ = 0;     // a bit per element: does it lie in the row?
};

}  // namespace apex::norm
