// A staged row of a few elements in one thread's registers, for ops that pass over it several
// times. Loops of a length that the compiler does not know would cost as much as their work.
#pragma once

#include "reduce/short_rows.cuh"

namespace apex::reduce {

// The row has from kLeast to kCapacity elements.
template <class S, int kLeast, int kCapacity>
class RegisterRow {
 public:
  using T = MathOf<S>;
  static constexpr int first = 0;

  __device__ RegisterRow(const Staged& staged, int origin, int length)
      : stored_(staged, origin, length) {
    for_each_column([&](int i) { values_[i] = stored_[i]; });
  }

  [[nodiscard]] __device__ RegisterRow padded(T /*filler*/) const { return *this; }
  __device__ T operator[](int column) const { return stored_[column]; }
  __device__ void set(int column, T value) const { stored_.set(column, value); }

  template <class Result, class Combine, class Term>
  __device__ Result fold(Result total, Combine combine, Term term) const {
    for_each_column([&](int i) { total = combine(total, term(values_[i], i)); });
    return total;
  }

  template <class Map>
  __device__ void transform(Map map) const {
    for_each_column([&](int i) { set(i, map(values_[i])); });
  }

  template <class Op>
  __device__ auto reduce(const Op& op, int /*team_shift*/) const {
    typename Op::State state;
    op.add(state, *this);
    return state;
  }

 private:
  template <class Body>
  __device__ void for_each_column(Body body) const {
#pragma unroll
    for (int i = 0; i < kCapacity; ++i) {
      if (i < kLeast || i < stored_.length) body(i);
    }
  }

  ElementRow<S> stored_;
  T values_[kCapacity] = {};
};

// Calls body(Type<Row>) with the smallest that holds a row, which is under kLeastBytesByPacks.
template <class S, int kLeast = 1, int kCapacity = 4, class Body>
void dispatch_register_row(int length, Body body) {
  if constexpr (kCapacity * sizeof(S) < kLeastBytesByPacks) {
    constexpr int kNext = std::min(2 * kCapacity, kCapacity + 8);
    if (length > kCapacity) return dispatch_register_row<S, kCapacity + 1, kNext>(length, body);
  }
  body(Type<RegisterRow<S, kLeast, kCapacity>>{});
}

}  // namespace apex::reduce
