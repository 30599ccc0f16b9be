// The forward pass: a row goes from memory to registers and back, in many small blocks.
#include "norm/fragment.cuh"
#include "norm/launcher.cuh"

namespace apex::norm {
namespace {

// A thread's part of an input row. Constructing it starts the loads; values() waits for them.
template <class F>
class Incoming {
 public:
  __device__ Incoming(const F& fragment, const Matrix& matrix) : dtype_(matrix.dtype) {
    if (kElementBytes == 4 && size_of(dtype_) == 2) {
      fetch<uint16_t>(fragment, matrix);
    } else {
      fetch<Word<kElementBytes>>(fragment, matrix);
    }
  }

  __device__ void values(typename F::Values& values) const {
    dispatch_operand<kElementBytes>(dtype_, [&]<class S>(Type<S>) {
#pragma unroll
      for (int p = 0; p < F::kPacks; ++p) unpack<S, F::kLanes>(bits_[p], &values[p * F::kLanes]);
    });
  }

 private:
  static constexpr int kElementBytes = kPackBytes / F::kLanes;

  template <class Element>
  __device__ void fetch(const F& fragment, const Matrix& matrix) {
    const Element* first = fragment.template address<Element>(matrix, fragment.first_row);
#pragma unroll
    for (int p = 0; p < F::kPacks; ++p) {
      if (fragment.touches_row(p)) {
        load_once<sizeof(Element) * F::kLanes>(first + F::pack_offset(p), bits_[p]);
      }
    }
  }

  const DType dtype_;
  uint4 bits_[F::kPacks] = {};
};

#ifndef FWD_BLOCKS
#define FWD_BLOCKS 2
#endif
template <int kElementBytes, int kPacks, bool kResidual>
__global__ void __launch_bounds__(kMaxBlockThreads, FWD_BLOCKS)
    forward_kernel(const __grid_constant__ Arguments<Forward> arguments) {
  using F = Fragment<kElementBytes, kPacks>;
  using T = typename F::T;
  const Forward& problem = arguments.problem;
  const Layout& layout = arguments.layout;
  const F fragment(problem, layout);
  const int64_t row = fragment.first_row;
  Team<T> team(layout, arguments.exchange, fragment.slice);

  await_prior_kernels();
  typename F::Values x;
  const Incoming input(fragment, problem.x);
  if constexpr (kResidual) {
    typename F::Values residual;
    Incoming(fragment, problem.residual).values(residual);
    input.values(x);
    dispatch_operand<kElementBytes>(problem.sum.dtype, [&]<class S>(Type<S>) {
#pragma unroll
      for (int i = 0; i < F::kSize; ++i) x[i] += residual[i];
      if (arguments.exchange.phase != Phase::kPublish) fragment.template write<S>(problem.sum, row, x);
#pragma unroll
      for (int i = 0; i < F::kSize; i += F::kLanes) {
        unpack<S, F::kLanes>(pack<S, F::kLanes>(&x[i]), &x[i]);
      }
    });
  } else {
    input.values(x);
  }
  fragment.mask(x);
  team.join();

  // Squares are taken about the mean, since raw squares lose the variance of offset data.
  T mean = 0;
  if (problem.centered) {
    const T count = layout.slices == 1 ? problem.width : max(fragment.slice_size(fragment.slice), 1);
    mean = team.sum(sum_of<F::kSize>([&](int i) { return x[i]; })) / count;
#pragma unroll
    for (T& value : x) value -= mean;
    fragment.mask(x);
  }
  T squares = team.sum(sum_of<F::kSize>([&](int i) { return x[i] * x[i]; }));

  const T per_column = arguments.per_column;
  T shift = 0;  // from this slice's mean to the row's
  if (layout.slices > 1) {
    if (!team.share(row, {mean, squares})) return;
    if (problem.centered) {
      shift = per_column * team.sum_slices(row, [&](int slice, Pair<T> other) {
        return fragment.slice_size(slice) * (other.first - mean);
      });
    }
    squares = team.sum_slices(row, [&](int slice, Pair<T> other) {
      const T distance = other.first - mean - shift;
      return other.second + fragment.slice_size(slice) * distance * distance;
    });
  }
  const T rstd = inverse_deviation(squares * per_column, static_cast<T>(problem.eps));
  if (threadIdx.x == 0 && fragment.slice == 0 && row < problem.rows) {
    static_cast<T*>(problem.rstd)[row] = rstd;
    if (problem.centered) static_cast<T*>(problem.mean)[row] = mean + shift;
  }

#pragma unroll
  for (T& value : x) value = value * rstd - shift * rstd;
  const T one = problem.zero_centered ? 1 : 0;
  fragment.read(problem.weight, [&](int i, T weight) { x[i] *= weight + one; });
  fragment.read(problem.bias, [&](int i, T bias) { x[i] += bias; });
  dispatch_operand<kElementBytes>(problem.y.dtype, [&]<class S>(Type<S>) {
    fragment.template write<S>(problem.y, row, x);
  });
}

template <int kElementBytes>
Kernel<Forward> choose_kernel(int packs, bool residual) {
  if (packs == 2) {
    return residual ? forward_kernel<kElementBytes, 2, true> : forward_kernel<kElementBytes, 2, false>;
  }
  return residual ? forward_kernel<kElementBytes, 4, true> : forward_kernel<kElementBytes, 4, false>;
}

}  // namespace

void run(const Cuda& cuda, const Forward& problem) {
  const int element_bytes =
      std::max({size_of(problem.x.dtype), size_of(problem.sum.dtype), size_of(problem.y.dtype)});
  const Gpu gpu = current_gpu();
  const Layout layout = forward_layout({problem.rows, problem.width, element_bytes}, gpu);
  const auto choose = element_bytes == 2   ? choose_kernel<2>
                      : element_bytes == 4 ? choose_kernel<4>
                                                : choose_kernel<8>;
  Launcher(cuda, gpu, choose(layout.packs, static_cast<bool>(problem.residual)), layout).run(problem);
}

}  // namespace apex::norm
