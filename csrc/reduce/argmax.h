// The position of the greatest or least element along an axis. Ties give the first; NaN wins.
#pragma once

#include "reduce/rows.h"

namespace apex::reduce {

// The input seen as [outer][length][inner], whose last axis of more than one element is dense.
struct ArgMaxProblem {
  const void* data;
  DType dtype;
  int64_t outer;
  int64_t length;
  int64_t inner;
  int64_t outer_stride;
  int64_t length_stride;
  bool least;
  int64_t* indices;  // [outer][inner]

  [[nodiscard]] Rows rows() const { return {data, dtype, outer, length, outer_stride}; }
};

// No size may be zero.
void run(const Cpu& cpu, const ArgMaxProblem& problem);
void run(const Cuda& cuda, const ArgMaxProblem& problem);

template <class T>
APEX_HD bool beats(T challenger, T holder) {
  return !(challenger <= holder) & (holder == holder);
}

template <class T>
struct ArgMax {
  // Nothing beats its way to -inf, so a row that holds nothing else gives index 0.
  struct State {
    int64_t index = 0;
    T key = -kInfinity<T>;
  };

  explicit ArgMax(const ArgMaxProblem& problem)
      : sign(problem.least ? -1 : 1), indices(problem.indices) {}

  [[nodiscard]] APEX_HD T key(T value) const { return sign * value; }
  [[nodiscard]] APEX_HD static bool skips(int64_t /*row*/) { return false; }

  APEX_CALLS_BACK
  template <class Run>
  APEX_HD void add(State& state, const Run& elements) const {
    const Run run = elements.padded(key(-kInfinity<T>));
    const T peak = peak_key(*this, run);
    if (beats(peak, state.key)) state = {run.first + first_lane_at(*this, run, peak), peak};
  }

  APEX_HD State operator()(const State& a, const State& b) const {
    return (a.index < b.index ? beats(b.key, a.key) : !beats(a.key, b.key)) ? b : a;
  }

  APEX_HD void finish(int64_t row, const State& state) const { indices[row] = state.index; }

  T sign;
  int64_t* indices;
};

// The two folds over a padded run. paired_keys.cuh has faster ones for packs of 16-bit elements.
APEX_CALLS_BACK
template <class T, class Run>
APEX_HD T peak_key(const ArgMax<T>& op, const Run& run) {
  return run.fold(-kInfinity<T>, Max{}, [op](T value, int) { return op.key(value); });
}

APEX_CALLS_BACK
template <class T, class Run>
APEX_HD int first_lane_at(const ArgMax<T>& op, const Run& run, T peak) {
  constexpr int kNowhere = std::numeric_limits<int>::max();
  return run.fold(kNowhere, Min{}, [wanted = op.key(peak)](T value, int i) {
    return ((value == wanted) | (value != value)) ? i : kNowhere;
  });
}

}  // namespace apex::reduce
