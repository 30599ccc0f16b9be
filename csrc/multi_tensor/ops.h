// The ops behind gradient scaling and clipping.
#pragma once

#include "core/scalar.h"
#include "multi_tensor/apply.h"

namespace apex::multi_tensor {

// Raises `flag`, if there is one, when `pick` gives a non-finite value for any element.
template <class Tile, class Pick>
APEX_HD void flag_non_finite(Tile& tile, int32_t* flag, Pick pick) {
  if (flag == nullptr) return;
  // Zero times a finite number is zero; times anything else it is NaN.
  if (tile.fold(Sum{}, [pick](auto... values) { return pick(values...) * 0; }) != 0) {
    raise_flag(flag);
  }
}

// out = in * factor
struct Scale : Elementwise<kRead, kWrite> {
  static constexpr int kElements = 8;
  static constexpr bool kSinglePass = true;
  using FastTypes = Casts<>;

  Scalar factor;
  int32_t* overflow = nullptr;  // raised by a non-finite input

  template <class Tile, class T = typename Tile::Value>
  APEX_HD void operator()(Tile& tile) const {
    flag_non_finite(tile, overflow, [](T in, T /*out*/) { return in; });
    tile.each([by = factor.get<T>()](T in, T& out) { out = in * by; });
  }
};

// out = a * x + b * y
struct Axpby : Elementwise<kRead, kRead, kWrite> {
  static constexpr int kElements = 8;
  static constexpr bool kSinglePass = true;
  using FastTypes = Signatures<signature(kF32), signature(kF16), signature(kBF16),
                               signature(kF16, kF16, kF16), signature(kBF16, kBF16, kBF16)>;

  double a;
  double b;
  int32_t* x_overflow;
  int32_t* y_overflow;

  template <class Tile, class T = typename Tile::Value>
  APEX_HD void operator()(Tile& tile) const {
    flag_non_finite(tile, x_overflow, [](T x, T /*y*/, T /*out*/) { return x; });
    flag_non_finite(tile, y_overflow, [](T /*x*/, T y, T /*out*/) { return y; });
    tile.each(
        [a = static_cast<T>(a), b = static_cast<T>(b)](T x, T y, T& out) { out = a * x + b * y; });
  }
};

// The norm of x * factor.
template <class NormType>
struct Measure : Elementwise<kRead> {
  using Norm = NormType;
  static constexpr int kTerms = 1;
  static constexpr int kElements = 32;
  // Ends where the next pass starts, which then finds its first megabytes in the L2 cache.
  static constexpr bool kBackwards = true;

  Scalar factor = 1.0;

  template <class Tile, class T = typename Tile::Value>
  APEX_HD Terms<T, 1> operator()(Tile& tile) const {
    return {tile.fold(typename Norm::Combine{},
                      [by = factor.get<T>()](T x) { return Norm::term(x * by); })};
  }
};

template <class Norm, class Backend>
void measure(const Backend& backend, std::span<const Row<1>> rows, const Scalar& factor,
             const NormOutputs& outputs) {
  apply(backend, Measure<Norm>{{}, factor}, rows, {backend, rows, outputs});
}

// The factor of torch.nn.utils.clip_grad_norm_. A NaN norm gives NaN.
template <class T>
APEX_HD T clip_factor(T norm, T max_norm) {
  const T ratio = max_norm / (norm + static_cast<T>(1e-6));
  return ratio > 1 ? 1 : ratio;
}

// Scales x so that a list whose norm was `norm` has at most `max_norm`.
struct Clip : Elementwise<kUpdate> {
  static constexpr int kElements = 8;
  static constexpr bool kSinglePass = true;

  Scalar norm;
  Scalar max_norm;

  template <class T>
  [[nodiscard]] APEX_HD T factor() const {
    return clip_factor(norm.get<T>(), max_norm.get<T>());
  }

  template <class T>
  [[nodiscard]] APEX_HD bool skips(int /*row*/) const {
    return factor<T>() == 1;
  }

  template <class Tile, class T = typename Tile::Value>
  APEX_HD void operator()(Tile& tile) const {
    tile.each([by = factor<T>()](T& x) { x *= by; });
  }
};

}  // namespace apex::multi_tensor
