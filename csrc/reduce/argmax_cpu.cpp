#include "reduce/argmax.h"
#include "reduce/rows_cpu.h"

namespace apex::reduce {
namespace {

constexpr int64_t kTileColumns = 1024;

// Scans `width` neighbouring columns side by side.
template <class S, class T = MathOf<S>>
void scan_tile(const ArgMaxProblem& problem, int64_t outer, int64_t first, int64_t width) {
  const ArgMax<T> op(problem);
  const S* tile = static_cast<const S*>(problem.data) + outer * problem.outer_stride + first;
  int64_t* indices = problem.indices + outer * problem.inner + first;
  alignas(64) T keys[kTileColumns];
  std::fill_n(keys, width, -kInfinity<T>);
  std::fill_n(indices, width, 0);
  for (int64_t index = 0; index < problem.length; ++index) {
    simd::for_each(width, [&, values = tile + index * problem.length_stride](int64_t i) {
      const T key = op.key(widen(values[i]));
      const bool wins = beats(key, keys[i]);
      keys[i] = wins ? key : keys[i];
      indices[i] = wins ? index : indices[i];
    });
  }
}

}  // namespace

void run(const Cpu& cpu, const ArgMaxProblem& problem) {
  dispatch_number(problem.dtype, [&]<class S>(Type<S>) {
    if (problem.inner == 1) return reduce_rows<S>(cpu, ArgMax<MathOf<S>>(problem), problem.rows());
    const int64_t tiles = ceil_div(problem.inner, kTileColumns);
    const int64_t grain =
        ceil_div(kCpuSliceLength, problem.length * std::min(problem.inner, kTileColumns));
    cpu.parallel_for(problem.outer * tiles, grain, [&](int64_t begin, int64_t end) {
      simd::run(cpu.isa, [&] {
        for (int64_t item = begin; item < end; ++item) {
          const int64_t first = item % tiles * kTileColumns;
          scan_tile<S>(problem, item / tiles, first, std::min(kTileColumns, problem.inner - first));
        }
      });
    });
  });
}

}  // namespace apex::reduce
