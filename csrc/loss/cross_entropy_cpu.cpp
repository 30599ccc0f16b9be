#include "loss/cross_entropy.h"
#include "reduce/rows_cpu.h"

namespace apex::loss {

void run(const Cpu& cpu, const CrossEntropyForward& problem) {
  dispatch_number(problem.logits.dtype, [&]<class S, class T = MathOf<S>>(Type<S>) {
    reduce::reduce_rows<S>(cpu, RowLoss<T>{problem}, problem.logits);
    const TotalLoss<T> total{problem};
    if (problem.total != nullptr) reduce::reduce_rows<T>(cpu, total, total.rows());
  });
}

void run(const Cpu& cpu, const CrossEntropyBackward& problem) {
  dispatch_number(problem.logits.dtype, [&]<class S, class T = MathOf<S>>(Type<S>) {
    const reduce::Rows& rows = problem.logits;
    reduce::for_each_slice(cpu, rows, [&](int64_t row, int64_t, int64_t begin, int64_t end) {
      const S* in = rows.start<S>(row);
      S* out = static_cast<S*>(problem.dlogits) + row * rows.length;
      if (problem.ignores(row)) return std::fill(out + begin, out + end, S{});
      const auto gradient = RowGradient<T>(problem).times(problem.upstream_of<T>(row));
      const auto softmax = Softmax<T>::given(problem.log_sum_exp[row]);
      alignas(64) T buffer[reduce::kCpuRunLength];
      for (int64_t first = begin; first < end; first += reduce::kCpuRunLength) {
        const int64_t size = std::min(reduce::kCpuRunLength, end - first);
        const simd::Window<T> source(cpu.isa, in, kDTypeOf<S>, first, size, buffer);
        const simd::Window<T> target(cpu.isa, out, kDTypeOf<S>, first, size, buffer);
        simd::for_each(size, [=, logits = source.load(), results = target.values()](int64_t i) {
          results[i] = gradient(softmax(logits[i]), false);
        });
        target.store();
      }
      if (const int64_t label = problem.labels[row]; label >= begin && label < end) {
        out[label] = narrow<S>(gradient(softmax(widen(in[label])), true));
      }
    });
  });
}

}  // namespace apex::loss
