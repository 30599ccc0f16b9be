// Rows that a block has copied to shared memory, and the ways in which its threads read one.
#pragma once

#include "core/async_copy.cuh"
#include "reduce/pack_run.cuh"

namespace apex::reduce {

// Shorter ragged rows would spend more on their two end packs than packs save.
inline constexpr int kLeastBytesByPacks = 64;

// A block's rows in shared memory. Where neighbouring threads would start in the same banks, the
// packs of each cache line trade places.
struct Staged {
  static constexpr int kShuffle = 128 / kPackBytes - 1;  // the mask, if not 0

  template <class Unit>
  [[nodiscard]] APEX_HD static int place_of(int index, int shuffle_mask) {
    constexpr int kPerPack = kPackBytes / sizeof(Unit);
    return index ^ (index >> 3 & shuffle_mask * kPerPack);
  }

  template <class Unit>
  [[nodiscard]] __device__ Unit& at(int index) const {
    return reinterpret_cast<Unit*>(packs)[place_of<Unit>(index, shuffle_mask)];
  }

  // Calls body(pack, the same in `array`) on this thread's share of the first `count`.
  template <class Pack, class Body>
  __device__ void for_own_packs(Pack* array, int count, Body body) const {
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += blockDim.x) body(at<uint4>(i), array[i]);
  }

  // Returns how many elements into its pack the first one lands.
  template <class S>
  __device__ int start_copies(const S* start, int elements) const {
    const int skew = skew_of(start);
    for_own_packs(reinterpret_cast<const uint4*>(start - skew),
                  ceil_div<unsigned>(skew + elements, Slice<S>::kLanes),
                  [](uint4& pack, const uint4& source) { copy_async<kPackBytes>(&pack, &source); });
    commit_copies();
    return skew;
  }

  uint4* packs;
  int shuffle_mask;
};

// A staged row that one thread reads by elements, and so is a run of rows.h. With a kCapacity, it
// has from kLeast to so many and keeps them in registers, for ops that pass over it several times:
// loops of a length that the compiler does not know would cost as much as their work.
template <class S, int kLeast = 0, int kCapacity = 0>
class ElementRow {
 public:
  using T = MathOf<S>;
  static constexpr int first = 0;
  static constexpr bool kInRegisters = kCapacity > 0;

  __device__ ElementRow(const Staged& staged, int origin, int length)
      : elements_(reinterpret_cast<S*>(staged.packs) + origin), length_(length) {
    if constexpr (kInRegisters) for_each_column([&](int i) { registers_[i] = (*this)[i]; });
  }

  [[nodiscard]] __device__ ElementRow padded(T /*filler*/) const { return *this; }
  __device__ T operator[](int column) const { return widen(elements_[column]); }
  __device__ void set(int column, T value) const { elements_[column] = narrow<S>(value); }

  template <class Result, class Combine, class Term>
  __device__ Result fold(Result total, Combine combine, Term term) const {
    for_each_column([&](int i) { total = combine(total, term(value(i), i)); });
    return total;
  }

  template <class Map>
  __device__ void transform(Map map) const {
    for_each_column([&](int i) { set(i, map(value(i))); });
  }

  template <class Op>
  __device__ auto reduce(const Op& op, int /*team_shift*/) const {
    typename Op::State state;
    op.add(state, *this);
    return state;
  }

 private:
  __device__ T value(int column) const {
    return kInRegisters ? registers_[column] : (*this)[column];
  }

  template <class Body>
  __device__ void for_each_column(Body body) const {
    if constexpr (kInRegisters) {
#pragma unroll
      for (int i = 0; i < kCapacity; ++i) {
        if (i < kLeast || i < length_) body(i);
      }
    } else {
#pragma unroll 4
      for (int i = 0; i < length_; ++i) body(i);
    }
  }

  S* elements_;
  int length_;
  T registers_[std::max(kCapacity, 1)] = {};
};

// Calls body(Type<Row>) with the smallest capacity that holds a row, which is under
// kLeastBytesByPacks.
template <class S, int kLeast = 1, int kCapacity = 4, class Body>
void dispatch_register_row(int length, Body body) {
  if constexpr (kCapacity * sizeof(S) < kLeastBytesByPacks) {
    constexpr int kNext = std::min(2 * kCapacity, kCapacity + 8);
    if (length > kCapacity) return dispatch_register_row<S, kCapacity + 1, kNext>(length, body);
  }
  body(Type<ElementRow<S, kLeast, kCapacity>>{});
}

// Where a member's share begins, of the row that starts `origin` elements into the packs.
template <unsigned kLanes>
__host__ __device__ int first_pack(unsigned origin, int length, int member, int team_shift) {
  const unsigned packs = (origin % kLanes + length + kLanes - 1) / kLanes;
  return origin / kLanes + (member * packs >> team_shift);
}

// A staged row that a team reads by packs.
template <class S>
struct PackRow {
  static constexpr unsigned kLanes = Slice<S>::kLanes;

  __device__ MathOf<S> operator[](int column) const { return widen(staged.at<S>(origin + column)); }

  template <class Op>
  __device__ auto reduce(const Op& op, int team_shift) const {
    typename Op::State state;
    const auto add = [&](int pack, uint32_t lanes) {
      op.add(state, PackRun<S>{staged.at<uint4>(pack), pack * int{kLanes} - origin, lanes});
    };
    const auto add_edge = [&](int pack) {
      add(pack, lanes_between<S>(origin - pack * kLanes, origin + length - pack * kLanes));
    };
    const int member = threadIdx.x & ((1 << team_shift) - 1);
    const int first = first_pack<kLanes>(origin, length, member, team_shift);
    const int last = first_pack<kLanes>(origin, length, member + 1, team_shift) - 1;
    add_edge(first);
#pragma unroll 1
    for (int pack = first + 1; pack < last; ++pack) add(pack, Slice<S>::kAllLanes);
    if (last > first) add_edge(last);
    return reduce_lanes(1 << team_shift, state, op);
  }

  Staged staged;
  int origin;
  int length;
};

}  // namespace apex::reduce
