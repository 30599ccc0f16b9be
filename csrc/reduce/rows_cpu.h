// The CPU traversal of rows.h. How a row is cut depends on its length alone, not on the threads.
#pragma once

#include "core/simd.h"
#include "reduce/rows.h"

namespace apex::reduce {

inline constexpr int64_t kCpuRunLength = 2048;  // stays in the L1 cache between an op's folds
inline constexpr int64_t kCpuSliceLength = 16 * kCpuRunLength;
inline constexpr int kShortestVectorRun = 16;

template <class T>
struct CacheRun {
  const T* values;
  int size;
  int64_t first;

  [[nodiscard]] CacheRun padded(T /*filler*/) const { return *this; }

  template <class Result, class Combine, class Term>
  [[nodiscard]] Result fold(Result identity, Combine combine, Term term) const {
    const auto at = [term, data = values](int64_t i) { return term(data[i], static_cast<int>(i)); };
    if (size >= kShortestVectorRun) return simd::fold(size, combine, at, identity);
    for (int i = 0; i < size; ++i) identity = combine(identity, at(i));
    return identity;
  }
};

inline int64_t cpu_slices(const Rows& rows) {
  return std::max<int64_t>(ceil_div(rows.length, kCpuSliceLength), 1);
}

// Calls body(row, slice, begin, end) for each slice of each row, in parallel and vectorised.
template <class Body>
void for_each_slice(const Cpu& cpu, const Rows& rows, Body body) {
  const int64_t slices = cpu_slices(rows);
  const int64_t grain = kCpuSliceLength / (rows.length + 1) + 1;
  cpu.parallel_for(rows.count * slices, grain, [&](int64_t first, int64_t last) {
    simd::run(cpu.isa, [&] {
      int64_t row = first / slices;
      int64_t slice = first % slices;
      for (int64_t item = first; item < last; ++item) {
        const int64_t begin = slice * kCpuSliceLength;
        body(row, slice, begin, std::min(begin + kCpuSliceLength, rows.length));
        if (++slice == slices) slice = 0, ++row;
      }
    });
  });
}

template <class S, class Op>
void reduce_rows(const Cpu& cpu, const Op& op, const Rows& rows) {
  using T = MathOf<S>;
  using State = typename Op::State;
  const int64_t slices = cpu_slices(rows);
  State* partials = slices > 1 ? cpu.scratch.allocate<State>(rows.count * slices) : nullptr;
  for_each_slice(cpu, rows, [&](int64_t row, int64_t slice, int64_t begin, int64_t end) {
    alignas(64) T buffer[kCpuRunLength];
    State state;
    for (int64_t first = begin; first < end && !op.skips(row); first += kCpuRunLength) {
      const int size = static_cast<int>(std::min(kCpuRunLength, end - first));
      const simd::Window<T> window(cpu.isa, rows.start<S>(row), kDTypeOf<S>, first, size, buffer);
      op.add(state, CacheRun<T>{window.load(), size, first});
    }
    if (partials == nullptr) return op.finish(row, state);
    partials[row * slices + slice] = state;
  });
  for (int64_t row = 0; partials != nullptr && row < rows.count; ++row) {
    State state;
    for (int64_t i = 0; i < slices; ++i) state = op(state, partials[row * slices + i]);
    op.finish(row, state);
  }
}

}  // namespace apex::reduce
