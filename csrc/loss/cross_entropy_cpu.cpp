#include "loss/cross_entropy.h"
#include "reduce/rows_cpu.h"

namespace apex::loss {
namespace {

constexpr int kFewClasses = 64;
constexpr int kTileRows = 16;

// A row to a lane, since with few classes the time would go to combining a row's own lanes.
template <class S, class T = MathOf<S>>
void reduce_tile(const RowLoss<T>& op, int64_t first_row) {
  const reduce::Rows& rows = op.logits;
  const int64_t count = std::min<int64_t>(kTileRows, rows.count - first_row);
  alignas(64) T columns[kFewClasses][kTileRows];
  for (int64_t lane = 0; lane < kTileRows; ++lane) {
    const S* row = rows.start<S>(first_row + std::min(lane, count - 1));
    for (int64_t i = 0; i < rows.length; ++i) columns[i][lane] = widen(row[i]);
  }
  const auto for_each_logit = [&](auto body) {
    for (int64_t i = 0; i < rows.length; ++i) {
#pragma omp simd
      for (int lane = 0; lane < kTileRows; ++lane) body(lane, columns[i][lane]);
    }
  };
  T peaks[kTileRows];
  T masses[kTileRows] = {};
  T sums[kTileRows] = {};
  std::ranges::fill(peaks, -kInfinity<T>);
  for_each_logit([&](int lane, T logit) {
    peaks[lane] = max_or_nan(peaks[lane], logit);
    sums[lane] += logit;
  });
  for_each_logit([&](int lane, T logit) {
    masses[lane] += softmax_exponential(logit - op.pivot(peaks[lane]));
  });
  for (int lane = 0; lane < count; ++lane)
    op.finish(first_row + lane, {peaks[lane], masses[lane], sums[lane]});
}

template <class S, class T = MathOf<S>>
void find_losses(const Cpu& cpu, const RowLoss<T>& op) {
  const reduce::Rows& rows = op.logits;
  if (rows.length > kFewClasses) return reduce::reduce_rows<S>(cpu, op, rows);
  const int64_t grain = reduce::kCpuSliceLength / (kTileRows * (rows.length + 1));
  cpu.parallel_for(ceil_div(rows.count, kTileRows), grain, [&](int64_t begin, int64_t end) {
    simd::run(cpu.isa, [&] {
      for (int64_t tile = begin; tile < end; ++tile) reduce_tile<S>(op, tile * kTileRows);
    });
  });
}

}  // namespace

void run(const Cpu& cpu, const CrossEntropyForward& problem) {
  dispatch_number(problem.logits.dtype, [&]<class S, class T = MathOf<S>>(Type<S>) {
    find_losses<S>(cpu, RowLoss<T>{problem});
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
      const auto gradient =
          RowGradient<T>(problem).times(problem.weight<T>() * problem.upstream_of<T>(row));
      const auto softmax = Softmax<T>::given(problem.log_sum_exp<T>(row));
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
