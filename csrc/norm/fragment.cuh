// Which elements of a row a thread holds, and how it reads and writes them.
#pragma once

#include <algorithm>

#include "core/launch.cuh"
#include "core/partial_pack.cuh"
#include "norm/layout.h"
#include "norm/norm.h"

namespace apex::norm {

// dispatch(), without the types that a norm's operand cannot have when its maths is in T.
template <class T, class Body>
__device__ __forceinline__ void dispatch_operand(DType dtype, Body body) {
  if constexpr (std::same_as<T, double>) {
    body(Type<double>{});
  } else {
    dispatch<sizeof(T)>(dtype, [&]<class S>(Type<S> type) {
      if constexpr (!std::same_as<S, Bits16>) body(type);
    });
  }
}

// Beside 16-bit X every matrix is X. Beside fp32, any may be narrower.
template <class X, class Body>
__device__ __forceinline__ void dispatch_matrix(const Matrix& matrix, Body body) {
  if constexpr (std::same_as<X, float>) {
    dispatch_operand<X>(matrix.dtype, body);
  } else {
    body(Type<X>{});
  }
}

enum class Order { kAscending, kDescending };

// A thread holds kPacks packs of 16 bytes of X, a team's width apart.
//
// Packs lie on memory's grid, not the row's. Where the width is kRagged, a row may start and end
// inside a pack; those two are read whole, which cannot fault, and masked. So odd widths get the
// same 16-byte accesses as any other. The regular form also counts on aligned weights.
template <class X, int kPackCount, bool kIsRagged>
class Fragment {
 public:
  static constexpr bool kRagged = kIsRagged;
  using T = decltype(widen(X{}));
  static constexpr int kPacks = kPackCount;
  static constexpr int kLanes = kPackBytes / sizeof(X);
  static constexpr int kSize = kPacks * kLanes;
  using Lanes = T[kLanes];
  template <class S>
  using Bits = Word<sizeof(S) * kLanes>;

  __device__ Fragment(const Problem& problem, const Layout& layout, Order order,
                      bool by_classes = false)
      : row_block(layout.slices == 1 ? blockIdx.x : blockIdx.x / layout.slices),
        slice(blockIdx.x - row_block * layout.slices),
        first_team(by_classes ? layout.classes.first_row(row_block)
                              : int64_t{row_block} * blockDim.y),
        first_row(order == Order::kAscending ? team_index() : problem.rows - 1 - team_index()),
        member(order == Order::kAscending ? threadIdx.x : on_cache_lines(problem.width)),
        width_(problem.width),
        column_(slice_begin(slice, first_row) + member * kLanes),
        remaining_(team_index() < problem.rows ? min(width_ - column_, int64_t{span()}) : 0) {}

  // Positions in one slice.
  __device__ static int span() { return blockDim.x * kSize; }
  __device__ static int pack_offset(int p) { return p * blockDim.x * kLanes; }

  // How far into a pack a row starts.
  __device__ int shift(int64_t row) const {
    return kRagged ? static_cast<uint32_t>(row) * static_cast<uint32_t>(width_) % kLanes : 0;
  }

  // The column at a slice's first position, which may be negative.
  __device__ int64_t slice_begin(int of_slice, int64_t row) const {
    return int64_t{of_slice} * span() - shift(row);
  }

  __device__ int slice_size(int of_slice) const {
    const int64_t begin = slice_begin(of_slice, first_row);
    const int64_t size = min(begin + span(), width_) - max(begin, int64_t{0});
    return static_cast<int>(max(size, int64_t{0}));
  }

  __device__ bool holds(int p) const { return pack_offset(p) < remaining_; }

  // Makes this thread hold nothing from now on.
  __device__ void retire() { remaining_ = 0; }

  // A bit for each lane of a held pack that lies in the row.
  __device__ uint32_t lane_mask(int p) const {
    if constexpr (!kRagged) return kAllLanes;
    const uint32_t before_end =
        (1U << min(static_cast<uint32_t>(remaining_ - pack_offset(p)), uint32_t{kLanes})) - 1;
    return p == 0 && column_ < 0 ? before_end & kAllLanes << -static_cast<int>(column_)
                                 : before_end;
  }

  __device__ int64_t offset(int64_t row, int64_t stride) const { return row * stride + column_; }

  template <class S>
  __device__ S* address(const Matrix& matrix, int64_t row) const {
    return static_cast<S*>(matrix.data) + offset(row, matrix.stride);
  }

  template <class S>
  __device__ const S* address(const Vector& vector) const {
    return static_cast<const S*>(vector.data) + column_;
  }

  // Pack p from `source`, in any memory space, or zeros if this thread does not hold it.
  template <class S>
  __device__ Bits<S> fetch(int p, const S* source) const {
    return holds(p) ? *reinterpret_cast<const Bits<S>*>(source) : Bits<S>{};
  }

  // Zeroes the lanes of a fetched pack that belong to another row.
  template <class S>
  __device__ Bits<S> trim(int p, const Bits<S>& bits) const {
    if (!kRagged || !holds(p) || lane_mask(p) == kAllLanes) return bits;
    return keep_lanes<S>(bits, lane_mask(p), {});
  }

  __device__ bool in_row(int p, int lane) const {
    return !kRagged || (lane_mask(p) >> lane & 1) != 0;
  }

  // A vector's elements for one pack. They take two accesses where S is wider than X.
  template <class S>
  struct Columns {
    using Part = Word<(sizeof(S) > sizeof(X) ? kPackBytes : sizeof(S) * kLanes)>;
    Part parts[sizeof(S) * kLanes / sizeof(Part)];
  };

  // Those at the columns of held pack p, where `first` is this thread's address in the vector.
  // Lanes outside the row get any value.
  template <class S>
  __device__ Columns<S> read(const S* first, int p) const {
    using Part = typename Columns<S>::Part;
    constexpr int kStep = sizeof(Part) / sizeof(S);
    Columns<S> columns;
#pragma unroll
    for (int i = 0; i < kLanes; i += kStep) {
      const int part = p * blockDim.x * (kLanes / kStep) + i / kStep;
      columns.parts[i / kStep] =
          kRagged ? load_straddling<Part>(first, part, (lane_mask(p) >> i) % (1U << kStep))
                  : reinterpret_cast<const Part*>(first)[part];
    }
    return columns;
  }

  __device__ void prefetch(const Vector& vector) const {
    if (!vector) return;
    for_each_held([&](int p) {
      const int64_t column = max(column_ + pack_offset(p), int64_t{0});
      prefetch_to_l2(static_cast<const char*>(vector.data) + column * size_of(vector.dtype));
    });
  }

  // Writes held pack p, where `first` is this thread's address in the row.
  template <class S>
  __device__ void write(S* first, int p, const Bits<S>& bits) const {
    S* target = first + pack_offset(p);
    if constexpr (kRagged) {
      store_lanes(target, bits, lane_mask(p));
    } else {
      *reinterpret_cast<Bits<S>*>(target) = bits;
    }
  }

  template <class Body>
  __device__ void for_each_held(Body body) const {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      if (holds(p)) body(p);
    }
  }

  const int row_block;
  const int slice;
  const int64_t first_team;  // the block's, counted over the grid
  const int64_t first_row;
  const unsigned member;  // which of the team's packs is this thread's first

 private:
  static constexpr uint32_t kAllLanes = (1U << kLanes) - 1;

  __device__ int64_t team_index() const { return first_team + threadIdx.y; }

  // Turns the team round until its warps start on cache lines, wherever the row does.
  __device__ unsigned on_cache_lines(int64_t width) const {
    constexpr unsigned kLinePacks = 128 / kPackBytes;
    const unsigned first_pack = static_cast<unsigned>(first_row * width) / kLanes;
    const unsigned turned = threadIdx.x + (blockDim.x < kWarpSize ? 0 : -first_pack % kLinePacks);
    return turned < blockDim.x ? turned : turned - blockDim.x;
  }

  const int64_t width_;
  const int64_t column_;  // of this thread's first element
  int remaining_;         // elements from there to the end of the row or slice
};

// Whether a problem needs the ragged form, in packs of `lanes`.
inline bool is_ragged(const Problem& problem, int lanes) {
  const auto addresses = reinterpret_cast<uintptr_t>(problem.weight.data) |
                         reinterpret_cast<uintptr_t>(problem.bias.data);
  return problem.width % lanes != 0 || addresses % kPackBytes != 0;
}

}  // namespace apex::norm
