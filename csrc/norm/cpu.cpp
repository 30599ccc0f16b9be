// The norms on the CPU. A row is read from memory once; its later passes run from the cache.
#include <memory>

#include "core/reduce.h"
#include "core/simd.h"
#include "norm/row_sums.h"

namespace apex::norm {
namespace {

constexpr int64_t kMinElementsPerThread = 32768;
// Weight gradients are summed in blocks of rows whose number does not depend on the thread count.
constexpr int64_t kMaxRowBlocks = 64;
constexpr int64_t kMinRowsPerBlock = 8;
constexpr int kSumLanes = simd::kFoldLanes / 2;  // for each of two sums

// Row-sized arrays of T, one of which stands in for each operand that is stored as something else.
template <class T>
class RowBuffers {
 public:
  RowBuffers(Isa isa, int64_t width, int count)
      : isa_(isa), width_(width), memory_(std::make_unique_for_overwrite<T[]>(width * count)) {}

  T* operator[](int slot) const { return memory_.get() + slot * width_; }

  [[nodiscard]] simd::Window<T> window(int slot, const Matrix& matrix, int64_t row) const {
    return {isa_, matrix.data, matrix.dtype, row * matrix.stride, width_, (*this)[slot]};
  }

 private:
  Isa isa_;
  int64_t width_;
  std::unique_ptr<T[]> memory_;
};

// The analyser takes it that an operand may be wider than T, and leave its buffer unwritten.
// NOLINTBEGIN(clang-analyzer-core.UndefinedBinaryOperatorResult,clang-analyzer-core.CallAndMessage)

// Each thread widens its own, which is quicker than fetching them from another core's cache.
template <class T>
struct Affine {
  Affine(Isa isa, const Problem& problem) : buffers(isa, problem.width, 2) {
    simd::run(isa, [&] {
      scale = buffers.window(0, {problem.weight}, 0).load();
      bias = buffers.window(1, {problem.bias}, 0).load();
      const T offset = problem.scale_offset();
      if (offset == 0) return;
      simd::for_each(problem.width, [offset, weight = scale, out = buffers[0]](int64_t i) {
        out[i] = weight[i] + offset;
      });
      scale = buffers[0];
    });
  }

  RowBuffers<T> buffers;
  const T* scale = nullptr;
  const T* bias = nullptr;
};

// A row that will soon be read or written. Sums fetch it, as they would leave the memory idle.
class Upcoming {
 public:
  Upcoming(const Matrix& matrix, int64_t row)
      : bytes_(size_of(matrix.dtype)),
        start_(static_cast<const char*>(matrix.data) + row * matrix.stride * bytes_) {}

  void fetch(int64_t first) const {
    for (int offset = 0; offset < kSumLanes * bytes_; offset += simd::kCacheLineBytes) {
      __builtin_prefetch(start_ + first * bytes_ + offset);
    }
  }

 private:
  int bytes_;
  const char* start_;
};

// The sum of the pairs term(0) ... term(width - 1), in an order that depends on `width` alone.
template <class T, class Term>
Pair<T> sum_pairs(int64_t width, Term term, std::same_as<Upcoming> auto... upcoming) {
  constexpr int64_t kRun = int64_t{128} * kSumLanes;  // bounds the rounding error of very wide rows
  Pair<double> total{};
  for (int64_t first = 0; first < width;) {
    const int64_t end = std::min(first + kRun, width);
    T firsts[kSumLanes];
    T seconds[kSumLanes];
    simd::for_each(kSumLanes, [&](int64_t i) { firsts[i] = seconds[i] = -T{0}; });
    const auto accumulate = [&](int64_t i) {
      const Pair<T> terms = term(first + i);
      firsts[i] += terms.first;
      seconds[i] += terms.second;
    };
    for (; first + kSumLanes <= end; first += kSumLanes) {
      (upcoming.fetch(first), ...);
      simd::for_each(kSumLanes, accumulate);
    }
    simd::for_each(end - first, accumulate);
    first = end;
    total = total + Pair<double>{simd::fold_lanes(firsts, Sum{}), simd::fold_lanes(seconds, Sum{})};
  }
  return {static_cast<T>(total.first), static_cast<T>(total.second)};
}

template <class T>
void forward_row(const Forward& problem, const Affine<T>& affine, const RowBuffers<T>& buffers,
                 int64_t row) {
  const int64_t width = problem.width;
  const T* x = buffers.window(0, problem.x, row).load();
  if (problem.residual) {
    const T* residual = buffers.window(1, problem.residual, row).load();
    const auto sum = buffers.window(1, problem.sum, row);
    simd::for_each(width, [=, out = sum.values()](int64_t i) { out[i] = x[i] + residual[i]; });
    sum.store();
    x = sum.load();
  }

  const T per_column = 1 / static_cast<T>(width);
  const Pair<T> moments = find_moments(problem.centered, per_column, [&](auto has_pivot, T pivot) {
    const auto powers = [=](int64_t i) {
      const T value = has_pivot ? x[i] - pivot : x[i];
      return Pair<T>{value, value * value};
    };
    return sum_pairs<T>(width, powers, Upcoming(problem.y, row), Upcoming(problem.x, row + 1));
  });
  const T mean = moments.first;
  const T rstd = inverse_deviation(moments.second * per_column, static_cast<T>(problem.eps));
  problem.record(row, mean, rstd);

  const auto y = buffers.window(0, problem.y, row);
  simd::for_each(width, [=, out = y.values(), scale = affine.scale, bias = affine.bias](int64_t i) {
    out[i] = (x[i] - mean) * rstd * scale[i] + bias[i];
  });
  y.store();
}

// Adds this row's share of the weight and bias gradients to sums[0 ... 2 * width).
template <class T>
void backward_row(const Backward& problem, const Affine<T>& affine, const RowBuffers<T>& buffers,
                  int64_t row, T* sums) {
  const int64_t width = problem.width;
  const T* scale = affine.scale;
  const T* saved = buffers.window(0, problem.saved, row).load();
  const T* dy = buffers.window(1, problem.dy, row).load();
  const auto dx = buffers.window(0, problem.dx, row);
  T* out = dx.values();
  const Pair<T> statistics = statistics_of<T>(problem, row);
  const T mean = statistics.first;
  const T rstd = statistics.second;
  const bool needs_dx = problem.dx || problem.dx_narrow;

  const auto backward = [&](auto normalize) {
    const Pair<T> row_sums = sum_pairs<T>(
        width,
        [=](int64_t i) {
          T h = dy[i];
          return take_gradient(normalize(i), scale[i], h, sums[i], sums[width + i]);
        },
        Upcoming(problem.dx, row), Upcoming(problem.saved, row + 1), Upcoming(problem.dy, row + 1));
    if (!needs_dx) return;
    const T per_column = 1 / static_cast<T>(width);
    const InputGradient<T> gradient(problem.centered, rstd, row_sums.first * per_column,
                                    row_sums.second * per_column);
    simd::for_each(width, [=](int64_t i) { out[i] = gradient(dy[i] * scale[i], normalize(i)); });
  };
  if (problem.from_output) {
    T* normalized = buffers[0];
    simd::for_each(width, [=, bias = affine.bias, unscale = Unscale<T>(problem)](int64_t i) {
      normalized[i] = unscale(saved[i] - bias[i], scale[i]);
    });
    backward([=](int64_t i) { return normalized[i]; });
  } else {
    backward([=](int64_t i) { return (saved[i] - mean) * rstd; });
  }
  if (!needs_dx) return;
  if (problem.dsum) {
    const T* dsum = buffers.window(1, problem.dsum, row).load();
    simd::for_each(width, [=](int64_t i) { out[i] += dsum[i]; });
  }
  dx.store();
  if (problem.dx_narrow) {
    const auto copy = buffers.window(1, problem.dx_narrow, row);
    std::copy_n(out, width, copy.values());
    copy.store();
  }
}
// NOLINTEND(clang-analyzer-core.UndefinedBinaryOperatorResult,clang-analyzer-core.CallAndMessage)

template <class T>
void store_column_sums(Isa isa, const T* partials, int64_t blocks, int64_t width,
                       const Vector& result) {
  if (!result) return;
  const RowBuffers<T> buffers(isa, width, 1);
  const auto total = buffers.window(0, {result}, 0);
  T* out = total.values();
  std::copy_n(partials, width, out);
  for (int64_t block = 1; block < blocks; ++block) {
    simd::for_each(width, [=](int64_t i) { out[i] += partials[block * 2 * width + i]; });
  }
  total.store();
}

}  // namespace

void run(const Cpu& cpu, const Forward& problem) {
  dispatch_math(problem.x.dtype, [&]<class T>(Type<T>) {
    const int64_t grain = ceil_div(kMinElementsPerThread, problem.width);
    cpu.parallel_for(problem.rows, grain, [&](int64_t begin, int64_t end) {
      const Affine<T> affine(cpu.isa, problem);
      const RowBuffers<T> buffers(cpu.isa, problem.width, 2);
      simd::run(cpu.isa, [&] {
        for (int64_t row = begin; row < end; ++row) forward_row(problem, affine, buffers, row);
      });
    });
  });
}

void run(const Cpu& cpu, const Backward& problem) {
  dispatch_math(problem.dy.dtype, [&]<class T>(Type<T>) {
    const int64_t width = problem.width;
    const int64_t most_rows = std::max({ceil_div(problem.rows, kMaxRowBlocks), kMinRowsPerBlock,
                                        ceil_div(kMinElementsPerThread, width)});
    const int64_t blocks = ceil_div(problem.rows, most_rows);
    const auto first_row = [&](int64_t block) { return problem.rows * block / blocks; };
    T* partials = cpu.scratch.allocate<T>(blocks * 2 * width);
    cpu.parallel_for(blocks, 1, [&](int64_t begin, int64_t end) {
      const Affine<T> affine(cpu.isa, problem);
      const RowBuffers<T> buffers(cpu.isa, width, 2);
      std::fill(partials + begin * 2 * width, partials + end * 2 * width, T{0});
      simd::run(cpu.isa, [&] {
        for (int64_t block = begin; block < end; ++block) {
          for (int64_t row = first_row(block), last = first_row(block + 1); row < last; ++row)
            backward_row(problem, affine, buffers, row, partials + block * 2 * width);
        }
      });
    });
    simd::run(cpu.isa, [&] {
      store_column_sums(cpu.isa, partials, blocks, width, problem.dweight);
      store_column_sums(cpu.isa, partials + width, blocks, width, problem.dbias);
    });
  });
}

}  // namespace apex::norm
