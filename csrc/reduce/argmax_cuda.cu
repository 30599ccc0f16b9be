// Along the last axis, argmax is a row reduction. Along any other, small and narrow matrices have
// kernels of their own, and the rest are read in the way that suits their columns.
#include "reduce/columns.cuh"
#include "reduce/narrow_columns.cuh"
#include "reduce/small_matrices.cuh"

namespace apex::reduce {
namespace {

template <class S>
void reduce_large_matrices(const Cuda& cuda, const ArgMaxProblem& problem, int multiprocessors) {
  using enum Loads;
  constexpr int kLanes = Slice<S>::kLanes;
  const int64_t steps = problem.inner | problem.outer_stride | problem.length_stride;
  const bool aligned =
      (reinterpret_cast<uintptr_t>(problem.data) | steps * sizeof(S)) % kPackBytes == 0;
  const int64_t length = problem.length;
  // From here on, reading by skewed packs repays its slower fold.
  const bool is_long = length >= (aligned ? 288 : 160);
  // Short rows that share cache lines do better as one stream, unless they are very many.
  const int64_t row_packs = problem.inner / kLanes;
  const bool share_lines = !aligned || (row_packs < 64 && row_packs % 8 != 0);
  const bool suits_stream = !is_long || problem.inner < (length < 8192 ? 64 : 32);
  if (are_narrow(problem) && share_lines && suits_stream)
    return reduce_narrow_columns<S>(cuda, problem, multiprocessors);

  const auto reduce_short = [&]<class Reading>(Reading) {
    reduce_columns<S, Reading>(cuda, problem,
                               short_column_layout<Reading>(problem, multiprocessors));
  };
  // So few columns would leave much of each pack idle.
  if constexpr (kLanes > 2) {
    if (!aligned && problem.inner < 8 && !is_long) return reduce_short(ColumnReading<1, 8, 1536>{});
  }
  if (is_long) {
    // A fifth load in flight makes long columns slower (a mean of 94% against 96%).
    using Reading = ColumnReading<kLanes, 4, 1152, kSkewed>;
    return reduce_columns<S, Reading>(cuda, problem,
                                      long_column_layout<Reading>(problem, multiprocessors));
  }
  // Short ones want a last batch that is nearly full (99% against 85% at 3 classes, on an H200).
  if (aligned && length <= 3) return reduce_short(ColumnReading<kLanes, 3, 1536>{});
  if (aligned) return reduce_short(ColumnReading<kLanes, 6, 1024>{});
  if (round_up(length, 6) <= round_up(length, 4))
    return reduce_short(ColumnReading<kLanes, 6, 768, kStraddling>{});
  reduce_short(ColumnReading<kLanes, 4, 1024, kStraddling>{});
}

}  // namespace

void run(const Cuda& cuda, const ArgMaxProblem& problem) {
  dispatch_number(problem.dtype, [&]<class S>(Type<S>) {
    if (problem.inner == 1) {
      const ArgMax<MathOf<S>> op(problem);
      const Rows rows = problem.rows();
      return are_short(rows) ? reduce_short_rows<S>(cuda, op, rows)
                             : reduce_long_rows<S>(cuda, op, rows);
    }
    const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
    if (are_small(problem)) return reduce_small_matrices<S>(cuda, problem, multiprocessors);
    reduce_large_matrices<S>(cuda, problem, multiprocessors);
  });
}

}  // namespace apex::reduce
