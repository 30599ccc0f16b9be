// The norms on the CPU. A row is read from memory once; its later passes run from the cache.
#include <vector>

#include "core/reduce.h"
#include "core/simd.h"
#include "norm/norm.h"

namespace apex::norm {
namespace {

constexpr int64_t kMinElementsPerThread = 32768;
// Weight gradients are summed in blocks of rows whose number does not depend on the thread count.
constexpr int64_t kMaxRowBlocks = 64;
constexpr int64_t kMinRowsPerBlock = 8;

// Row-sized arrays of T, one of which stands in for each operand that is stored as something else.
template <class T>
class RowBuffers {
 public:
  RowBuffers(Isa isa, int64_t width, int count)
      : isa_(isa), width_(width), memory_(width * count) {}

  T* operator[](int slot) const { return memory_.data() + slot * width_; }

  [[nodiscard]] simd::Window<T> window(int slot, const Matrix& matrix, int64_t row) const {
    return {isa_, matrix.data, matrix.dtype, row * matrix.stride, width_, (*this)[slot]};
  }

 private:
  Isa isa_;
  int64_t width_;
  mutable std::vector<T> memory_;
};

template <class T>
struct Affine {
  Affine(Isa isa, const Problem& problem) : buffers(isa, problem.width, 2) {
    simd::run(isa, [&] {
      const T* weight = buffers.window(0, {problem.weight}, 0).load();
      const T offset = problem.zero_centered || !problem.weight ? 1 : 0;
      simd::for_each(problem.width,
                     [&, out = buffers[0]](int64_t i) { out[i] = weight[i] + offset; });
      scale = buffers[0];
      bias = buffers.window(1, {problem.bias}, 0).load();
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
    for (int offset = 0; offset < simd::kFoldLanes * bytes_; offset += simd::kCacheLineBytes) {
      __builtin_prefetch(start_ + first * bytes_ + offset);
    }
  }

 private:
  int bytes_;
  const char* start_;
};

template <class T, class Term>
T mean_of(int64_t width, Term term, std::same_as<Upcoming> auto... upcoming) {
  constexpr int64_t kRun = 8192;  // bounds the rounding error of very wide rows
  double total = 0;
  for (int64_t first = 0; first < width; first += kRun) {
    total += simd::fold<T>(
        std::min(kRun, width - first), Sum{}, [=](int64_t i) { return term(first + i); }, -T{0},
        [=]([[maybe_unused]] int64_t i) { (upcoming.fetch(first + i), ...); });
  }
  return static_cast<T>(total / static_cast<double>(width));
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

  const auto offset_from = [=](T pivot) {
    return mean_of<T>(width, [=](int64_t i) { return x[i] - pivot; }, Upcoming(problem.y, row));
  };
  const auto spread_about = [=](T pivot) {
    return mean_of<T>(
        width, [=](int64_t i) { return (x[i] - pivot) * (x[i] - pivot); },
        Upcoming(problem.x, row + 1));
  };
  T mean = problem.centered ? offset_from(0) : 0;
  T variance = spread_about(mean);
  if (mean * mean > variance) {  // the mean's rounding error would show beside so small a spread
    mean += offset_from(mean);
    variance = spread_about(mean);
  }
  const T rstd = inverse_deviation(variance, static_cast<T>(problem.eps));
  static_cast<T*>(problem.rstd)[row] = rstd;
  if (problem.centered) static_cast<T*>(problem.mean)[row] = mean;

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
  const T rstd = static_cast<const T*>(problem.rstd)[row];

  T* normalized = buffers[0];
  if (problem.from_output) {
    simd::for_each(width, [=, bias = affine.bias, unscale = Unscale<T>(problem)](int64_t i) {
      normalized[i] = unscale(saved[i] - bias[i], scale[i]);
    });
  } else {
    const T mean = problem.centered ? static_cast<const T*>(problem.mean)[row] : 0;
    simd::for_each(width, [=](int64_t i) { normalized[i] = (saved[i] - mean) * rstd; });
  }
  if (problem.dweight) simd::for_each(width, [=](int64_t i) { sums[i] += dy[i] * normalized[i]; });
  if (problem.dbias) simd::for_each(width, [=](int64_t i) { sums[width + i] += dy[i]; });
  if (!problem.dx && !problem.dx_narrow) return;

  const auto h = [=](int64_t i) { return dy[i] * scale[i]; };
  const InputGradient<T> gradient(
      problem.centered, rstd,
      problem.centered ? mean_of<T>(width, h, Upcoming(problem.dx, row)) : 0,
      mean_of<T>(
          width, [=](int64_t i) { return h(i) * normalized[i]; }, Upcoming(problem.saved, row + 1),
          Upcoming(problem.dy, row + 1)));
  const auto dx = buffers.window(0, problem.dx, row);
  T* out = dx.values();
  simd::for_each(width, [=](int64_t i) { out[i] = gradient(h(i), normalized[i]); });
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
    const Affine<T> affine(cpu.isa, problem);
    const int64_t grain = ceil_div(kMinElementsPerThread, problem.width);
    cpu.parallel_for(problem.rows, grain, [&](int64_t begin, int64_t end) {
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
    const Affine<T> affine(cpu.isa, problem);
    const int64_t block_rows = std::max({ceil_div(problem.rows, kMaxRowBlocks), kMinRowsPerBlock,
                                         ceil_div(kMinElementsPerThread, width)});
    const int64_t blocks = ceil_div(problem.rows, block_rows);
    T* partials = cpu.scratch.allocate<T>(blocks * 2 * width);
    cpu.parallel_for(blocks, 1, [&](int64_t begin, int64_t end) {
      const RowBuffers<T> buffers(cpu.isa, width, 2);
      std::fill(partials + begin * 2 * width, partials + end * 2 * width, T{0});
      simd::run(cpu.isa, [&] {
        for (int64_t row = begin * block_rows; row < std::min(end * block_rows, problem.rows);
             ++row) {
          backward_row(problem, affine, buffers, row, partials + row / block_rows * 2 * width);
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
