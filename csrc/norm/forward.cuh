// The forward pass: a row goes from memory to registers and back, in many small blocks. It stays
// packed in between, since what limits a block is how many bytes fit in flight in its registers.
#pragma once

#include "norm/cuda.h"
#include "norm/fragment.cuh"
#include "norm/launcher.cuh"

namespace apex::norm {

// A thread's part of a row, stored as X.
template <class X, class F>
struct Row {
  using T = typename F::T;

  // Starts the loads; settle() waits for them.
  __device__ Row(const F& fragment, const Matrix& matrix) {
    const auto fetch = [&]<class S>(Type<S>) {
      const S* first = fragment.template address<S>(matrix, fragment.first_row);
#pragma unroll
      for (int p = 0; p < F::kPacks; ++p)
        packs[p] = extend(fragment.fetch(p, first + F::pack_offset(p)));
    };
    if constexpr (std::same_as<X, float>) {
      if (size_of(matrix.dtype) == 2) {
        fetch(Type<Half>{});
        return;
      }
    }
    fetch(Type<X>{});
  }

  __device__ void settle(const F& fragment, const Matrix& matrix) {
    dispatch_matrix<X>(matrix, [&]<class S>(Type<S>) {
#pragma unroll
      for (int p = 0; p < F::kPacks; ++p) {
        packs[p] = fragment.template trim<X>(p, convert<S, X>(packs[p]));
      }
    });
  }

  __device__ void values(int p, typename F::Lanes& lanes) const {
    unpack<X, F::kLanes>(packs[p], lanes);
  }

  template <class From, class To, class Bits>
  __device__ static auto convert(const Bits& bits) {
    if constexpr (std::same_as<From, To>) {
      return bits;
    } else {
      typename F::Lanes lanes;
      unpack<From, F::kLanes>(bits, lanes);
      return pack<To, F::kLanes>(lanes);
    }
  }

  __device__ static uint4 extend(const uint4& bits) { return bits; }
  __device__ static uint4 extend(uint64_t bits) {
    return {static_cast<uint32_t>(bits), static_cast<uint32_t>(bits >> 32), 0, 0};
  }

  uint4 packs[F::kPacks];
};

template <class X, class F>
__device__ void add_residual(const F& fragment, const Row<X, F>& residual, const Matrix& sum,
                             bool stores, Row<X, F>& x) {
  dispatch_matrix<X>(sum, [&]<class S>(Type<S>) {
    S* first = fragment.template address<S>(sum, fragment.first_row);
    fragment.for_each_held([&](int p) {
      typename F::Lanes a, b;
      x.values(p, a);
      residual.values(p, b);
#pragma unroll
      for (int i = 0; i < F::kLanes; ++i) a[i] += b[i];
      const auto rounded = pack<S, F::kLanes>(a);
      if (stores) fragment.write(first, p, rounded);
      x.packs[p] = x.template convert<S, X>(rounded);
    });
  });
}

// The team's sums of x - pivot and of its square.
template <bool kHasPivot, class X, class F, class T>
__device__ Pair<T> power_sums(const F& fragment, Team<T>& team, const Row<X, F>& x, T pivot) {
  Pair<T> sums{};
  fragment.for_each_held([&](int p) {
    typename F::Lanes lanes;
    x.values(p, lanes);
#pragma unroll
    for (int i = 0; i < F::kLanes; ++i) {
      T value = lanes[i];
      if constexpr (kHasPivot) value = fragment.in_row(p, i) ? value - pivot : 0;
      sums = {sums.first + value, sums.second + value * value};
    }
  });
  return team.sum(sums);
}

template <class F, class T>
__device__ Pair<T> merge_slices(const F& fragment, Team<T>& team, T per_column) {
  const int64_t row = fragment.first_row;
  // About the first slice's mean, so that the sum stays small and is the same in every block.
  const T pivot = team.shared_by(row, 0).first;
  const T mean = pivot + per_column * team.sum_slices(row, [&](int slice, Pair<T> other) {
    return fragment.slice_size(slice) * (other.first - pivot);
  });
  return {mean, team.sum_slices(row, [&](int slice, Pair<T> other) {
            return other.second +
                   fragment.slice_size(slice) * (other.first - mean) * (other.first - mean);
          })};
}

template <class W, bool kHasBias, class X, class F, class T>
__device__ void write_output(const F& fragment, const Forward& problem, const Row<X, F>& x, T mean,
                             T rstd) {
  const T one = problem.scale_offset();
  // Out here, or each pack's branch would work them out again.
  const W* weights = fragment.template address<W>(problem.weight);
  const W* biases = fragment.template address<W>(problem.bias);
  const int64_t offset = fragment.offset(fragment.first_row, problem.y.stride);
  fragment.for_each_held([&](int p) {
    typename F::Lanes y, weight = {}, bias;
    if (kHasBias || problem.weight) unpack<W, F::kLanes>(fragment.read(weights, p), weight);
    if (kHasBias) unpack<W, F::kLanes>(fragment.read(biases, p), bias);
    x.values(p, y);
#pragma unroll
    for (int i = 0; i < F::kLanes; ++i) {
      const T normalized = (y[i] - mean) * rstd;
      y[i] = kHasBias ? normalized * weight[i] + bias[i] : normalized * (weight[i] + one);
    }
    dispatch_matrix<X>(problem.y, [&]<class S>(Type<S>) {
      fragment.write(static_cast<S*>(problem.y.data) + offset, p, pack<S, F::kLanes>(y));
    });
  });
}

template <class F>
__device__ void prefetch_ahead(const F& fragment, const Forward& problem, int lead_rows) {
  const int64_t row = fragment.first_row + lead_rows;
  if (row >= problem.rows) return;
  const int64_t column = max(fragment.slice_begin(fragment.slice, fragment.first_row), int64_t{0});
  const int bytes = size_of(problem.x.dtype);
  prefetch_range(
      static_cast<const char*>(problem.x.data) + (row * problem.x.stride + column) * bytes,
      fragment.slice_size(fragment.slice) * bytes);
}

// Left alone, the compiler keeps the whole row unpacked, and fewer blocks fit.
constexpr int register_limit(int packs, bool heavy) {
  return packs == 8 ? 64 : 32 + 4 * packs + (heavy ? 8 : 0);
}

template <class X, int kPacks, bool kRagged, bool kResidual>
__global__ void __maxnreg__(register_limit(kPacks*(kResidual ? 2 : 1), kRagged || sizeof(X) == 8))
    forward_kernel(const __grid_constant__ Arguments<Forward> arguments) {
  using F = Fragment<X, kPacks, kRagged>;
  using T = typename F::T;
  const Forward& problem = arguments.problem;
  const Layout& layout = arguments.layout;
  const F fragment(problem, layout, Order::kAscending);
  const int64_t row = fragment.first_row;
  Team<T> team(layout, arguments.exchange, fragment.slice);

  // The first blocks would otherwise wait for memory once per pack, with nothing else to run.
  if (fragment.row_block == 0) {
    fragment.prefetch(problem.weight);
    fragment.prefetch(problem.bias);
  }
  await_prior_kernels();
  Row<X, F> x(fragment, problem.x);
  if (!kResidual && layout.lead_rows > 0 && threadIdx.x == 0)
    prefetch_ahead(fragment, problem, layout.lead_rows);
  if constexpr (kResidual) {
    Row<X, F> residual(fragment, problem.residual);
    x.settle(fragment, problem.x);
    residual.settle(fragment, problem.residual);
    add_residual(fragment, residual, problem.sum, arguments.exchange.phase != Phase::kPublish, x);
  } else {
    x.settle(fragment, problem.x);
  }
  team.join();

  const T per_column = arguments.template per_column<T>();
  const bool sliced = layout.slices > 1;
  Pair<T> moments = find_moments(
      problem.centered, sliced ? T{1} / max(fragment.slice_size(fragment.slice), 1) : per_column,
      [&](auto has_pivot, T pivot) { return power_sums<has_pivot>(fragment, team, x, pivot); });
  if (sliced) {
    if (!team.share(row, moments)) return;
    moments = merge_slices(fragment, team, per_column);
  }
  const T mean = moments.first;
  const T rstd = inverse_deviation(moments.second * per_column, static_cast<T>(problem.eps));
  if (threadIdx.x == 0 && fragment.slice == 0 && row < problem.rows)
    problem.record(row, mean, rstd);

  dispatch_operand<T>(problem.weight ? problem.weight.dtype : kDTypeOf<X>, [&]<class W>(Type<W>) {
    problem.bias ? write_output<W, true>(fragment, problem, x, mean, rstd)
                 : write_output<W, false>(fragment, problem, x, mean, rstd);
  });
}

template <class X, int kPacks>
Kernel<Forward> choose_kernel(const Forward& problem) {
  const bool ragged = is_ragged(problem, kPackBytes / sizeof(X));
  if constexpr (kPacks <= 4) {
    if (problem.residual) {
      return ragged ? forward_kernel<X, kPacks, true, true>
                    : forward_kernel<X, kPacks, false, true>;
    }
  }
  return ragged ? forward_kernel<X, kPacks, true, false> : forward_kernel<X, kPacks, false, false>;
}

template <class X>
void run_forward(const Cuda& cuda, const Gpu& gpu, const Forward& problem) {
  const Layout layout = forward_layout({problem.rows, problem.width, sizeof(X)},
                                       static_cast<bool>(problem.residual), gpu);
  const auto kernel = layout.packs == 2   ? choose_kernel<X, 2>(problem)
                      : layout.packs == 4 ? choose_kernel<X, 4>(problem)
                      : layout.packs == 5 ? choose_kernel<X, 5>(problem)
                                          : choose_kernel<X, 8>(problem);
  Launcher(cuda, gpu, kernel, layout).run(problem);
}

}  // namespace apex::norm
